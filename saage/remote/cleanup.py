"""`saage remote ps` and `cleanup`: finds orphans on the boxes, and deletes fetched runs there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from saage.errors import UsageError
from saage.remote.protocol import Discard, Placement, RunState, Say, Secrets, StartEngine
from saage.remote.remote_run import QUICK_SECONDS, RemoteRun, in_parallel
from saage.remote.ssh import connect
from saage.remote.targets import Target, all_targets
from saage.values import listed

if TYPE_CHECKING:
    from saage.remote.lambda_cloud import Instance


class PsRow(NamedTuple):
    target: str
    run_id: str
    status: str
    note: str
    is_orphan: bool = False


def rented() -> list[Instance] | None:
    """The account's Lambda instances, or None without a key."""
    from saage.remote.lambda_cloud import Lambda, saved_key

    return Lambda().instances() if saved_key() else None


def ps_rows(say: Say) -> Iterator[PsRow]:
    targets, runs = list(all_targets().values()), RemoteRun.all()
    replies = in_parallel(lambda target: _runs_on(target, say), targets)
    for target, found in zip(targets, replies, strict=True):
        if isinstance(found, UsageError):
            yield PsRow(target.name, "-", "unreachable", str(found).partition("\n")[0])
        else:
            yield from _on_box(target, found, runs)
    try:
        yield from _strays(targets)
    except UsageError as error:
        say(f"warning: {error}")


def _runs_on(target: Target, say: Say) -> list[RunState] | UsageError:
    try:
        with connect(target, say, patience=2 * QUICK_SECONDS) as connection:
            return connection.list_runs()
    except UsageError as error:
        return error


def _on_box(target: Target, states: list[RunState], runs: list[RemoteRun]) -> Iterator[PsRow]:
    ours, ids = {run.placement.placement_id for run in runs}, {run.id for run in runs}
    for state in states:
        note, info = state.problem, state.info
        is_orphan = state.placement_id not in ours or state.status == "not started"
        if state.placement_id not in ours:
            whose = "has moved to another machine" if state.run_id in ids else "is not known here"
            note = f"orphan: the run {whose}"
        elif info and info.commands_running:
            note, is_orphan = f"orphan: {', '.join(info.commands_running)} was left running", True
        position = info.position if info else ""
        yield PsRow(target.name, state.run_id, state.status, note or position, is_orphan)
    there = {state.placement_id for state in states}
    for run in runs:
        is_missing = run.handoff.target == target.name and run.placement.placement_id not in there
        if is_missing and run.folder.is_live():
            run.mark_live(False)
            yield PsRow(target.name, run.id, "lost", "the machine no longer has it", True)
    if not any(state.is_busy for state in states):
        billing = f"billing ${target.hourly_usd:.2f} an hour" if target.hourly_usd else ""
        yield PsRow(target.name, "-", "idle", billing)


def _strays(targets: list[Target]) -> Iterator[PsRow]:
    from saage.remote.instances import NAME_PREFIX

    known = {target.instance for target in targets}
    for one in rented() or ():
        if one.id not in known and not one.is_gone and (one.name or "").startswith(NAME_PREFIX):
            price = f" ${one.instance_type.hourly_usd:.2f} an hour" if one.instance_type else ""
            note = f"orphan: billing{price} with no target; saage remote terminate {one.id}"
            yield PsRow(one.name or one.id, "-", one.status, note, True)


def stop_orphan(target: Target, run_id: str, say: Say) -> RunState:
    """Cancel a run that this machine has no record of on that box."""
    with connect(target, say) as connection:
        for state in (s for s in connection.list_runs() if s.run_id == run_id):
            placement = Placement(run_id, state.placement_id, "", None)
            connection.call(StartEngine(placement, "cancel", Secrets()))
            return next(s for s in connection.list_runs() if s.run_id == run_id)
    raise UsageError(f"{target.name} has no run '{run_id}'; `saage remote ps` lists them")


def clean_up(targets: list[Target], dry_run: bool, say: Say) -> Iterator[str]:
    """Yields what is removed, which is never anything that a resume or a fetch still needs."""
    from saage.remote.instances import has_ended

    instances = rented() if any(target.instance for target in targets) else None
    runs = {run.id: run for run in RemoteRun.all()}
    for target in targets:
        try:
            if target.instance and instances is not None and has_ended(target, instances):
                if not dry_run:
                    target.forget()
                yield f"target {target.name}, whose machine is terminated"
                continue
            with connect(target, say, patience=10) as connection:
                found = connection.list_runs()
                done = tuple(s.run_id for s in found if _is_removable(s, runs.get(s.run_id), say))
                if not dry_run:
                    connection.call(Discard(done, installs=True))
        except UsageError as error:
            say(f"warning: {error}")
        else:
            yield from (f"run {run_id} on {target.name}" for run_id in done)


def _is_removable(state: RunState, run: RemoteRun | None, say: Say) -> bool:
    if state.is_live or state.is_busy:
        return False
    if state.info is None:
        return True
    if run is None:
        return state.is_safe and state.status == "completed"
    if run.placement.placement_id != state.placement_id:
        return True
    with run.mirror() as mirror:
        here = mirror.manifest()
    if here is None or here.placement_id != state.placement_id:
        return False
    is_over = state.status in ("completed", "cancelled")
    is_fetched = is_over and here.latest.ledger_size == state.ledger_size
    if is_fetched and here.latest.unsaved:
        say(
            f"run {run.id} is kept: only the remote machine has {listed(here.latest.unsaved, 5)}; "
            f"download that with: saage remote fetch {run.id} --all"
        )
    return is_fetched and not here.latest.unsaved
