"""Finds what no run accounts for, and clears away what is no longer needed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from saage.errors import UsageError
from saage.remote.connection import Say
from saage.remote.protocol import Discard, Job, Order, Secrets, Standing, Survey
from saage.remote.remote_run import RemoteRun
from saage.remote.ssh import connect
from saage.remote.status import at_once, survey
from saage.remote.targets import Target, all_targets
from saage.runs.narration import listed

if TYPE_CHECKING:
    from saage.remote.lambda_cloud import Instance


class Sighting(NamedTuple):
    target: str
    run_id: str
    status: str
    note: str
    is_orphan: bool = False


def rented() -> list[Instance] | None:
    """None without a key."""
    from saage.remote.lambda_cloud import Lambda, saved_key

    return Lambda().instances() if saved_key() else None


def sightings(say: Say) -> Iterator[Sighting]:
    targets, runs = list(all_targets().values()), RemoteRun.all()
    for target, found in zip(targets, at_once(lambda t: survey(t, say), targets), strict=True):
        if isinstance(found, UsageError):
            yield Sighting(target.name, "-", "unreachable", str(found).partition("\n")[0])
        else:
            yield from _on_box(target, found, runs)
    try:
        yield from _strays(targets)
    except UsageError as error:
        say(f"warning: {error}")


def _on_box(target: Target, standings: list[Standing], runs: list[RemoteRun]) -> Iterator[Sighting]:
    ours, ids = {run.job.stint for run in runs}, {run.id for run in runs}
    for standing in standings:
        note, info = standing.problem, standing.info
        is_orphan = standing.stint not in ours or standing.status == "not started"
        if standing.stint not in ours:
            whose = "has moved to another box" if standing.run_id in ids else "is not known here"
            note = f"orphan: the run {whose}"
        elif info and info.commands_running:
            note, is_orphan = f"orphan: {', '.join(info.commands_running)} has no engine", True
        position = info.position if info else ""
        yield Sighting(target.name, standing.run_id, standing.status, note or position, is_orphan)
    there = {standing.stint for standing in standings}
    for run in runs:
        if (
            run.handoff.target == target.name
            and run.job.stint not in there
            and run.folder.is_live()
        ):
            run.mark_live(False)
            yield Sighting(target.name, run.id, "lost", "the box no longer has it", True)
    if not any(standing.is_busy for standing in standings):
        billing = f"billing ${target.hourly_usd:.2f} an hour" if target.hourly_usd else ""
        yield Sighting(target.name, "-", "idle", billing)


def _strays(targets: list[Target]) -> Iterator[Sighting]:
    from saage.remote.instances import NAME_PREFIX

    known = {target.instance for target in targets}
    for one in rented() or ():
        if one.id not in known and not one.is_gone and (one.name or "").startswith(NAME_PREFIX):
            price = f" ${one.instance_type.hourly_usd:.2f} an hour" if one.instance_type else ""
            note = f"orphan: billing{price} with no target; saage remote terminate {one.id}"
            yield Sighting(one.name or one.id, "-", one.status, note, True)


def stop_orphan(target: Target, run_id: str, say: Say) -> Standing:
    """Cancel a run that this machine has no record of on that box."""
    with connect(target, say) as wire:
        wire.send(Survey())
        for standing in (s for s in wire.receive(list[Standing]) if s.run_id == run_id):
            wire.send(Order(Job(run_id, standing.stint, "", None), "cancel", Secrets()))
            wire.receive(object)
            wire.send(Survey())
            return next(s for s in wire.receive(list[Standing]) if s.run_id == run_id)
    raise UsageError(f"{target.name} has no run '{run_id}'; `saage remote ps` lists them")


def clean_up(targets: list[Target], dry_run: bool, say: Say) -> Iterator[str]:
    """Yields what goes. Nothing goes that a resume or a fetch could still want."""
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
            with connect(target, say, patience=10) as wire:
                wire.send(Survey())
                found = wire.receive(list[Standing])
                spent = tuple(s.run_id for s in found if _is_spent(s, runs.get(s.run_id), say))
                if not dry_run:
                    wire.send(Discard(spent, installs=True))
                    wire.receive(object)
        except UsageError as error:
            say(f"warning: {error}")
        else:
            yield from (f"run {run_id} on {target.name}" for run_id in spent)


def _is_spent(standing: Standing, run: RemoteRun | None, say: Say) -> bool:
    if standing.is_live or standing.is_busy:
        return False
    if standing.info is None:
        return True
    if run is None:
        return standing.is_safe and standing.status == "completed"
    if run.job.stint != standing.stint:
        return True
    with run.mirror() as mirror:
        here = mirror.manifest()
    if here is None or here.stint != standing.stint:
        return False
    is_over = standing.status in ("completed", "cancelled")
    is_fetched = is_over and here.latest.ledger_size == standing.ledger_size
    if is_fetched and here.latest.unsaved:
        say(
            f"run {run.id} stays, since only the box has {listed(here.latest.unsaved, 5)}; "
            f"bring that here with: saage remote fetch {run.id} --all"
        )
    return is_fetched and not here.latest.unsaved
