"""Starts an engine on a box: to resume a run, answer its gate, cancel it, or move it there."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from msgspec.structs import replace

from saage.config import ProviderSpec, load_config
from saage.engine.options import ResumeOptions, resume_of
from saage.errors import UsageError
from saage.remote.connection import Gone, Say, Unreachable, Wire
from saage.remote.fetch import pull
from saage.remote.mirror import Manifest, Mirror
from saage.remote.protocol import OVER, Action, Order, Reserve, Restore, Standing, Wait
from saage.remote.remote_run import Handoff, RemoteRun
from saage.remote.s3 import storage_settings
from saage.remote.secrets import Needs
from saage.remote.shutdown import ended_if_refused, outlook, start_watchdog, with_shutdown
from saage.remote.ssh import connect
from saage.remote.targets import Target, all_targets, find_target
from saage.runs.narration import duration, listed
from saage.runs.run_info import read_info

_RECONNECT_PAUSES = (0.2, 1, 2, 5, 10, 15, 30, 30, 30)


def order_for(handoff: Handoff, action: Action, options: Mapping[str, Any]) -> Order:
    """A missing secret never keeps a run from being cancelled."""
    secrets = handoff.needs.gather(insist=action != "cancel")
    with suppress(*((UsageError,) if action == "cancel" else ())):
        secrets = replace(secrets, storage=storage_settings())
    return Order(handoff.job, action, secrets, dict(options))


def send_order(wire: Wire, run: RemoteRun, order: Order) -> Standing:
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


def cancel(run: RemoteRun, say: Say) -> Standing:
    with run.connect(say) as wire:
        standing = run.look(wire)
        if standing.status in OVER and not standing.is_busy:
            return standing
        order = order_for(run.handoff, "cancel", {})
        if not (standing.shutdown and standing.shutdown.is_automatic):
            with suppress(UsageError):  # such as for want of the Lambda key
                start_watchdog(wire, run.target(), order)
        return send_order(wire, run, order)


def answer(run: RemoteRun, options: Mapping[str, Any], say: Say) -> bool:
    """`options` are `answer_gate`'s. Returns whether a live engine took the answer."""
    needs, options = _with_options(run.handoff.needs, options)
    handoff = replace(run.handoff, needs=needs)
    order = order_for(handoff, "answer", options)
    with _or_move(run, "\nThen answer its gate again."), run.connect(say) as wire:
        was_live = run.look(wire).status == "running"
        start_watchdog(wire, run.target(), order)
        send_order(wire, run, order)
    if not was_live:  # a live engine keeps the settings that it has
        run.save(handoff)
    return was_live


def wait(run: RemoteRun, say: Say, stop: threading.Event, *, or_gate: bool) -> None:
    """Keep the copy of the ledger up to date until the run has stopped, or `stop` is set."""
    pauses: list[float] = []  # a box that has never answered is not waited for
    while not stop.is_set():
        try:
            with run.connect(say) as wire:
                is_over = False
                while not (is_over or stop.is_set()):
                    wire.send(Wait(run.job, or_gate))
                    is_over, pauses = wire.receive(bool), list(_RECONNECT_PAUSES)
                    run.look(wire, with_logs=is_over)
            return
        except Unreachable as error:
            with run.mirror() as mirror:  # the box may have terminated itself
                run.recover(mirror, say, whole=False)
            if (info := read_info(run.folder)) and info.status in (*OVER, "waiting"):
                return
            if isinstance(error, Gone) or not pauses:
                raise
        stop.wait(pauses.pop(0))


def resume(
    run: RemoteRun,
    say: Say,
    *,
    target: str | None = None,
    env: tuple[str, ...] = (),
    ws_setup: str | None = None,
    need_gpu: bool = False,
    terminate: bool = False,
    idle: float | None = None,
    **options: Any,
) -> Standing:
    """In place, or on `target` from the run's last checkpoint. `options` are `resume_run`'s."""
    needs, options = _with_options(run.handoff.needs.with_env(env), options)
    job, earlier = run.job, run.handoff.target
    job = replace(job, setup=job.setup if ws_setup is None else ws_setup)
    with _or_move(run):
        box = find_target(target) if target else run.target()
    terminate = terminate or bool(job.ends_instance and box.instance)
    job = with_shutdown(replace(job, hourly_usd=box.hourly_usd), box, terminate, idle, say)
    handoff = replace(run.handoff, job=job, needs=needs, target=box.name)
    order = order_for(handoff, "resume", options)
    if target is not None and not _is_on(run, box, say):
        with ended_if_refused(box, job, say):
            standing = _move(run, handoff, order, box, need_gpu, say)
        if box.name != earlier:
            say_billing(earlier, say, may_be_gone=True)
        return standing
    with _or_move(run), connect(box, say, need_gpu=need_gpu) as wire:
        standing = run.look(wire)
        if standing.status == "preparing" or standing.info is None:
            advice = "it is being set up" if standing.is_live else "hand the flow off again"
            raise UsageError(f"run {run.id} has not begun; {advice}")
        start_watchdog(wire, box, order)
        standing = send_order(wire, run, replace(order, sets_up_again=bool(ws_setup)))
        run.save(handoff)
        return standing


def _with_options(needs: Needs, given: Mapping[str, Any]) -> tuple[Needs, dict[str, Any]]:
    """Check a resume's options. Returns what the run then needs, and the options for the box."""
    options = dict(given)
    if options.get("script") is not None:
        raise UsageError("--script: a remote run keeps the script that it was handed off with")
    if (config := options.pop("config", None)) is not None:
        needs = replace(needs, config=os.path.abspath(os.path.expanduser(config)))
    spec = resume_of(cast(ResumeOptions, options))[0].provider
    if provider := options.get("provider"):
        saved = load_config().provider
        base = saved if saved and saved.type == spec.type else ProviderSpec()
        names = ["type"] if isinstance(provider, str) else provider
        needs = needs.with_providers([replace(base, **{n: getattr(spec, n) for n in names})])
    return needs, options


def say_billing(
    target: str, say: Say, standing: Standing | None = None, *, may_be_gone: bool = False
) -> None:
    """Remind the user of a rented box that goes on billing."""
    if (box := all_targets().get(target)) is None or box.instance is None:
        return
    from saage.remote.instances import forget_if_ended

    if may_be_gone and forget_if_ended(box):
        say(f"{target} is terminated, and no longer bills")
        return
    say(f"{target} still bills ${box.hourly_usd:.2f} an hour: saage remote terminate {target}")
    if standing and standing.shutdown:
        say(outlook(standing.shutdown, standing.run_id))


@contextmanager
def _or_move(run: RemoteRun, then: str = "") -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        advice = f"If the box is gone for good: saage remote resume {run.id} --target OTHER"
        raise Unreachable(f"{error}\n{advice}{then}") from None


def _is_on(run: RemoteRun, box: Target, say: Say) -> bool:
    """False for a box that was rebuilt under the same name."""
    if box.name != run.handoff.target:
        return False
    with connect(box, say) as wire, suppress(Gone):
        run.look(wire)
        return True
    return False


def _move(
    run: RemoteRun, handoff: Handoff, order: Order, box: Target, need_gpu: bool, say: Say
) -> Standing:
    handoff = replace(handoff, job=replace(handoff.job, stint=os.urandom(4).hex()))
    with run.mirror() as mirror:
        manifest = _last_checkpoint(run, mirror, say)
        checkpoint = manifest.checkpoint
        say(f"going on from the checkpoint of {duration(max(time.time() - checkpoint.at, 0))} ago")
        if checkpoint.left_out:
            say(f"not in it, so --ws-setup must make them again: {listed(checkpoint.left_out)}")
        with connect(box, say, need_gpu=need_gpu) as wire:
            order = replace(order, job=handoff.job)
            start_watchdog(wire, box, order)
            wire.send(Restore(handoff.job))
            wire.send(replace(manifest, later=None))
            mirror.serve(wire)
            run.save(handoff)
            return send_order(wire, run, order)


def _last_checkpoint(run: RemoteRun, mirror: Mirror, say: Say) -> Manifest:
    try:
        with run.connect(say, patience=10) as wire:
            standing = run.look(wire)
            if standing.is_busy:
                raise UsageError(
                    f"run {run.id} is still at work on {run.handoff.target}; "
                    f"stop it first with `saage remote kill {run.id}`"
                )
            if standing.checkpoint_at is not None:
                wire.send(Reserve())
                wire.receive(bool)
                # A box that is to be terminated will not keep the large files that the run made.
                whole = standing.shutdown is not None
                return pull(run, wire, mirror, whole=whole, catch_up=True)
    except Unreachable as error:
        say(f"{error}\ntaking {run.handoff.target} for gone")
    if (manifest := run.recover(mirror, say, whole=True)) is None:
        raise UsageError(
            f"run {run.id} has no checkpoint here or in [storage], so it cannot be moved"
        )
    return manifest
