"""Resumes, answers, cancels, waits for or moves a remote run."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from msgspec.structs import replace

from saage.config import ProviderSpec, load_config
from saage.errors import UsageError
from saage.remote.auto_terminate import ended_if_refused, say_billing, start_watchdog, with_shutdown
from saage.remote.checkpoint_mirror import Manifest, Mirror
from saage.remote.fetch import pull
from saage.remote.protocol import (
    OVER,
    Action,
    Connection,
    Gone,
    Reserve,
    Restore,
    RunState,
    Say,
    StartEngine,
    Unreachable,
    Wait,
)
from saage.remote.remote_run import Handoff, RemoteRun
from saage.remote.s3 import storage_settings
from saage.remote.secrets import Needs
from saage.remote.ssh import connect
from saage.remote.targets import Target, find_target
from saage.runs.run_list import read_info
from saage.values import duration, listed

RECONNECT_PAUSES = (0.2, 1, 2, 5, 10, 15, 30, 30, 30)


def engine_request(handoff: Handoff, action: Action, options: Mapping[str, Any]) -> StartEngine:
    """A missing secret never keeps a run from being cancelled."""
    secrets = handoff.needs.gather(insist=action != "cancel")
    try:
        secrets = replace(secrets, storage=storage_settings())
    except UsageError:
        if action != "cancel":
            raise
    return StartEngine(handoff.placement, action, secrets, dict(options))


def start_engine(connection: Connection, run: RemoteRun, request: StartEngine) -> RunState:
    run.mark_live(True)
    try:
        connection.call(request)
    except Unreachable as error:
        unknown = f"The request may have arrived; check with `saage remote status {run.id}`."
        raise Unreachable(f"{error}\n{unknown}") from None
    except UsageError:
        run.sync(connection)
        raise
    with suppress(Unreachable):  # a short run may have terminated its box already
        return run.sync(connection)
    return RunState(run.id, run.placement.placement_id, None, True, False, 0)


def cancel(run: RemoteRun, say: Say) -> RunState:
    with run.connect(say) as connection:
        state = run.sync(connection)
        if state.status in OVER and not state.is_busy:
            return state
        request = engine_request(run.handoff, "cancel", {})
        if not (state.shutdown and state.shutdown.is_automatic):
            with suppress(UsageError):  # such as for want of the Lambda key
                start_watchdog(connection, run.target(), request)
        return start_engine(connection, run, request)


def tell(
    run: RemoteRun, action: Action, words: Mapping[str, Any], options: Mapping[str, Any], say: Say
) -> bool:
    """Send an answer, a message or a finish. `options` are `resume_run`'s.

    Returns whether the run was running.
    """
    needs, options = _with_options(run.handoff.needs, options)
    handoff = replace(run.handoff, needs=needs)
    request = engine_request(handoff, action, {**options, **words})
    again = {"say": "say it", "finish": "tell it to finish"}.get(action, "answer its gate")
    with _or_move(run, f"\nThen {again} again."), run.connect(say) as connection:
        was_live = run.sync(connection).status == "running"
        start_watchdog(connection, run.target(), request)
        start_engine(connection, run, request)
    if not was_live:  # a live engine keeps the settings that it has
        run.save(handoff)
    return was_live


def wait(run: RemoteRun, say: Say, stop: threading.Event, *, or_gate: bool, after: int = 0) -> None:
    """Keep the copy of the ledger up to date until the run has stopped, or `stop` is set.

    `after` is the ledger's size before a resume, whose outcome is not the end recorded there.
    """
    pauses: list[float] = []  # a box that has never answered is not waited for
    while not stop.is_set():
        try:
            with run.connect(say) as connection:
                is_over = False
                while not (is_over or stop.is_set()):
                    is_over = connection.ask(Wait(run.placement, or_gate), bool)
                    pauses = list(RECONNECT_PAUSES)
                    run.sync(connection, with_logs=is_over)
            return
        except Unreachable as error:
            with run.mirror() as mirror:  # the box may have terminated itself
                run.recover(mirror, say)
            info = read_info(run.folder)
            if info and info.status in (*OVER, "waiting") and run.ledger_size() > after:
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
) -> RunState:
    """In place, or on `target` from the run's last checkpoint. `options` are `resume_run`'s."""
    needs, options = _with_options(run.handoff.needs.with_env(env), options)
    placement, earlier = run.placement, run.handoff.target
    placement = replace(placement, setup=placement.setup if ws_setup is None else ws_setup)
    with _or_move(run):
        box = find_target(target) if target else run.target()
    terminate = terminate or bool(placement.ends_instance and box.instance)
    placement = with_shutdown(
        replace(placement, hourly_usd=box.hourly_usd), box, terminate, idle, say
    )
    handoff = replace(run.handoff, placement=placement, needs=needs, target=box.name)
    request = engine_request(handoff, "resume", options)
    if target is not None and not _is_on(run, box, say):
        with ended_if_refused(box, placement, say):
            state = _move(run, handoff, request, box, need_gpu, say)
        if box.name != earlier:
            say_billing(earlier, say, may_be_gone=True)
        return state
    with _or_move(run), connect(box, say, need_gpu=need_gpu) as connection:
        state = run.sync(connection)
        if state.status == "preparing" or state.info is None:
            advice = "it is being set up" if state.is_live else "hand the flow off again"
            raise UsageError(f"run {run.id} has not begun; {advice}")
        start_watchdog(connection, box, request)
        state = start_engine(connection, run, replace(request, sets_up_again=bool(ws_setup)))
        run.save(handoff)
        return state


def _with_options(needs: Needs, given: Mapping[str, Any]) -> tuple[Needs, dict[str, Any]]:
    """Check a resume's options. Returns what the run then needs, and the options for the box."""
    from saage.engine.options import ResumeOptions, resume_of
    from saage.spec.knobs import with_file_read

    options = dict(given)
    options["sets"] = list(map(with_file_read, options.get("sets", ())))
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
    if spec.model:  # without a type, it is of one that the run already uses
        types = [spec.type] if spec.type else {name.split()[0] for name in needs.prices}
        needs = needs.with_prices(replace(spec, type=each) for each in types)
    return needs, options


@contextmanager
def _or_move(run: RemoteRun, then: str = "") -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        advice = f"If the machine is gone for good: saage remote resume {run.id} --target OTHER"
        raise Unreachable(f"{error}\n{advice}{then}") from None


def _is_on(run: RemoteRun, box: Target, say: Say) -> bool:
    """False for a box that was rebuilt under the same name."""
    if box.name != run.handoff.target:
        return False
    with connect(box, say) as connection, suppress(Gone):
        run.sync(connection)
        return True
    return False


def _move(
    run: RemoteRun, handoff: Handoff, request: StartEngine, box: Target, need_gpu: bool, say: Say
) -> RunState:
    handoff = replace(
        handoff, placement=replace(handoff.placement, placement_id=os.urandom(4).hex())
    )
    with run.mirror() as mirror:
        manifest = _last_checkpoint(run, mirror, say)
        checkpoint = manifest.checkpoint
        say(f"resuming from the checkpoint of {duration(max(time.time() - checkpoint.at, 0))} ago")
        if checkpoint.left_out:
            say(f"not in it, so --ws-setup must make them again: {listed(checkpoint.left_out)}")
        with connect(box, say, need_gpu=need_gpu) as connection:
            request = replace(request, placement=handoff.placement)
            start_watchdog(connection, box, request)
            connection.send(Restore(handoff.placement, request.secrets.environment))
            connection.send(replace(manifest, later=None))
            mirror.serve(connection)
            run.save(handoff)
            return start_engine(connection, run, request)


def _last_checkpoint(run: RemoteRun, mirror: Mirror, say: Say) -> Manifest:
    try:
        with run.connect(say, patience=10) as connection:
            state = run.sync(connection)
            if state.is_busy:
                raise UsageError(
                    f"run {run.id} is still running on {run.handoff.target}; "
                    f"stop it first with `saage remote kill {run.id}`"
                )
            if state.checkpoint_at is not None:
                connection.call(Reserve())
                # A box that is to be terminated will not keep the large files that the run made.
                whole = state.shutdown is not None
                return pull(run, connection, mirror, whole=whole, catch_up=True)
    except Unreachable as error:
        say(f"{error}\nassuming that {run.handoff.target} is gone")
    if (manifest := run.recover(mirror, say, only=None)) is None:
        raise UsageError(
            f"run {run.id} has no checkpoint here or in [storage], so it cannot be moved"
        )
    return manifest
