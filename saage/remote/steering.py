"""Starts an engine on a box: to resume a run, answer its gate, cancel it, or move it there."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from saage.config import ProviderSpec, load_config
from saage.errors import UsageError
from saage.remote.bucket import storage_settings
from saage.remote.fetching import pull
from saage.remote.handed import HandedRun, Handoff
from saage.remote.messages import OVER, Action, Order, Restore, Standing
from saage.remote.mirror import Manifest, Mirror
from saage.remote.ssh import connect
from saage.remote.targets import Target, find_target
from saage.remote.wire import Gone, Say, Unreachable, Wire
from saage.runs.budget import parse_budget
from saage.runs.narration import duration, listed


def instance_to_end(target: Target, say: Say) -> str:
    """For `--terminate`. The key is tried now, and not at the end of the night."""
    from saage.remote.lambda_cloud import Lambda

    if target.instance is None:
        raise UsageError(f"--terminate: {target.name} was not made by `saage remote spawn`")
    Lambda().instances()
    if not storage_settings():
        say(
            f"warning: with no [storage], results are safe only once they are here, so "
            f"{target.name} bills until a `saage remote fetch` after the run has ended"
        )
    return target.instance


def order_for(handoff: Handoff, action: Action, options: Mapping[str, Any]) -> Order:
    """A missing secret never keeps a run from being cancelled."""
    secrets = handoff.needs.gather(insist=action != "cancel")
    with suppress(*((UsageError,) if action == "cancel" else ())):
        secrets = replace(secrets, storage=storage_settings())
    if handoff.job.ends_instance and secrets.storage and action != "cancel":
        from saage.remote.lambda_cloud import Lambda

        cloud = Lambda()
        secrets = replace(secrets, cloud_key=cloud.key, cloud_url=cloud.url)
    return Order(handoff.job, action, secrets, dict(options))


def send_order(wire: Wire, run: HandedRun, order: Order) -> Standing:
    run.mark_live(True)
    try:
        wire.send(order)
        wire.receive(object)
    except Unreachable as error:
        unknown = f"The box may have got the request; `saage remote status {run.id}` tells."
        raise Unreachable(f"{error}\n{unknown}") from None
    except UsageError:
        run.look(wire)
        raise
    with suppress(Unreachable):  # a short run may have terminated its box already
        return run.look(wire)
    return Standing(run.id, run.job.stint, None, True, False, 0)


def cancel(run: HandedRun, say: Say) -> Standing:
    with run.connect(say) as wire:
        standing = run.look(wire)
        if standing.status in OVER and not standing.is_busy:
            return standing
        return send_order(wire, run, order_for(run.handoff, "cancel", {}))


def answer(run: HandedRun, options: Mapping[str, Any], say: Say) -> Standing:
    order = order_for(run.handoff, "answer", options)
    with _or_move(run), run.connect(say) as wire:
        run.look(wire)
        return send_order(wire, run, order)


def resume(
    run: HandedRun,
    say: Say,
    *,
    target: str | None = None,
    env: tuple[str, ...] = (),
    ws_setup: str | None = None,
    need_gpu: bool = False,
    terminate: bool = False,
    config: str | None = None,
    **options: Any,
) -> Standing:
    """In place, or on `target` from the run's last checkpoint. `options` are `resume_run`'s."""
    parse_budget(f"{key}={limit}" for key, limit in options.get("budget", {}).items())
    needs, job = run.handoff.needs.with_env(env), run.job
    if config is not None:
        needs = replace(needs, config=os.path.abspath(os.path.expanduser(config)))
    if options.get("provider"):
        saved = load_config().provider
        is_saved = saved is not None and saved.type == options["provider"]
        spec = saved if saved and is_saved else ProviderSpec(type=options["provider"])
        needs = needs.with_providers([spec])
    job = replace(job, setup=job.setup if ws_setup is None else ws_setup)
    with _or_move(run):
        box = find_target(target) if target else run.target()
    ends = instance_to_end(box, say) if terminate or (job.ends_instance and box.instance) else None
    job = replace(job, hourly_usd=box.hourly_usd, ends_instance=ends)
    handoff = replace(run.handoff, job=job, needs=needs, target=box.name)
    order = order_for(handoff, "resume", options)
    if target is not None and not _is_on(run, box, say):
        return _move(run, handoff, order, box, need_gpu, say)
    with _or_move(run), connect(box, say, need_gpu=need_gpu) as wire:
        standing = run.look(wire)
        if standing.status == "preparing" or standing.info is None:
            advice = "it is being set up" if standing.is_live else "hand the flow off again"
            raise UsageError(f"run {run.id} has not begun; {advice}")
        standing = send_order(wire, run, replace(order, sets_up_again=bool(ws_setup)))
        run.save(handoff)
        return standing


@contextmanager
def _or_move(run: HandedRun) -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        advice = f"If the box is gone for good: saage remote resume {run.id} --target OTHER"
        raise Unreachable(f"{error}\n{advice}") from None


def _is_on(run: HandedRun, box: Target, say: Say) -> bool:
    """False for a box that was rebuilt under the same name."""
    if box.name != run.handoff.target:
        return False
    with connect(box, say) as wire, suppress(Gone):
        run.look(wire)
        return True
    return False


def _move(
    run: HandedRun, handoff: Handoff, order: Order, box: Target, need_gpu: bool, say: Say
) -> Standing:
    handoff = replace(handoff, job=replace(handoff.job, stint=os.urandom(4).hex()))
    with run.mirror() as mirror:
        manifest = _last_checkpoint(run, mirror, say)
        checkpoint = manifest.checkpoint
        say(f"going on from the checkpoint of {duration(max(time.time() - checkpoint.at, 0))} ago")
        if checkpoint.left_out:
            say(f"not in it, so --ws-setup must make them again: {listed(checkpoint.left_out)}")
        with connect(box, say, need_gpu=need_gpu) as wire:
            wire.send(Restore(handoff.job))
            wire.send(replace(manifest, later=None))
            mirror.serve(wire)
            run.save(handoff)
            return send_order(wire, run, replace(order, job=handoff.job))


def _last_checkpoint(run: HandedRun, mirror: Mirror, say: Say) -> Manifest:
    try:
        with run.connect(say, patience=10) as wire:
            standing = run.look(wire)
            if standing.is_busy:
                raise UsageError(
                    f"run {run.id} is still at work on {run.handoff.target}; "
                    f"stop it first with `saage remote kill {run.id}`"
                )
            if standing.checkpoint_at is not None:
                return pull(run, wire, mirror)
    except Unreachable as error:
        say(f"{error}\ntaking {run.handoff.target} for gone")
    if (manifest := run.recover(mirror, say, whole=True)) is None:
        raise UsageError(
            f"run {run.id} has no checkpoint here or in [storage], so it cannot be moved"
        )
    return manifest
