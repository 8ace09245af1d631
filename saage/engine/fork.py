"""Creates a fork: a run that starts with another run's ledger and files as of some step."""

from __future__ import annotations

import os
import shlex
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from saage import __version__
from saage.engine.open_run import DICT_FLOW, Opened, load_again, resumed
from saage.engine.options import Resume
from saage.engine.run_context import Hooks, RunContext
from saage.engine.worktrees.whole_run import create_worktree, creating_run
from saage.errors import UsageError
from saage.files import current_folder, write_whole
from saage.runs import paths
from saage.runs.folder import RunFolder, sync_folder
from saage.runs.fork_point import ForkPoint
from saage.runs.messages import Usage
from saage.runs.records import Fork, RunCreated
from saage.threads import to_its_end
from saage.values import listed
from saage.workspace.run_worktree import ForkState
from saage.workspace.scan import IGNORED, Entries
from saage.workspace.snapshots import Snapshot, Snapshots, changed_files, edits_in, overall
from saage.workspace.tracker import snapshots_of
from saage.workspace.walk import folders_above


class _Draft(RunFolder):
    """The ledger gets its real name last, so a kill cannot leave a half-made run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.ledger = path / "ledger.draft"

    def publish(self) -> None:
        self.ledger = self.ledger.replace(RunFolder(self.path).ledger)
        sync_folder(self.path)


@asynccontextmanager
async def forked(
    first: RunFolder, place: str, run_id: str | None, resume: Resume, hooks: Hooks
) -> AsyncIterator[RunContext]:
    """Create and lock the fork. If it is refused, nothing is left behind."""
    point = ForkPoint(first, place)
    if not os.path.isdir(workspace := point.before.opened.settings.workspace):
        raise UsageError(f"the run's workspace is missing: {workspace}. Restore it first.")
    load_again(first, point.before, resume, hooks)  # report errors before copying anything
    theirs = snapshots_of(first, point.before)
    taken = _inherited(point, theirs)
    new = RunFolder.create(run_id)
    with (folder := _Draft(new.path)).owned():
        if new.ledger.exists():
            raise UsageError(f"run {new.id} already exists. Choose another --run-id.")
        async with AsyncExitStack() as stack:
            with creating_run(folder):
                warnings = await to_its_end(_build, folder, point, theirs, taken)
                run = await stack.enter_async_context(resumed(Opened(folder), resume, hooks))
                folder.publish()
            earlier, now = point.before.opened, run.recorder.history.opened
            is_changed = (earlier.definition, earlier.given) != (now.definition, now.given)
            if is_changed and point.place != point.step:
                warnings.append(
                    f"{point.step} continues with its original prompt. "
                    f"To give it a new one: {point.advice(point.step)}"
                )
            for warning in warnings:
                run.recorder.warn(warning)
            yield run


def _has_snapshots_at(point: ForkPoint, theirs: Snapshots) -> bool:
    """Whether the run had snapshots at the fork point. A later resume may have turned them on."""
    is_late = theirs.all and theirs.all[0].line > point.lines and theirs.all[0].by == (paths.ROOT,)
    return theirs.folder.exists() and not is_late


def _inherited(point: ForkPoint, theirs: Snapshots) -> list[Snapshot]:
    """The snapshots that reproduce the files at the fork point."""
    run_id = point.first.id
    if theirs.too_large or (not _has_snapshots_at(point, theirs) and point.acts_later):
        lack = "is too large for snapshots" if theirs.too_large else "has no snapshots"
        raise UsageError(
            f"run {run_id} {lack}, so its earlier files cannot be restored. Give the flow "
            "`snapshots: true` and run it again, or redo that part on the current files",
            cli=f": saage resume {run_id} --from {shlex.quote(point.step)} --keep-files",
            web=".",
        )
    if not _has_snapshots_at(point, theirs):
        return []
    taken: list[Snapshot] = []
    redone: dict[str, str] = {}  # by file: the work that changed it, and that the fork repeats
    pause = point.next_pause
    for snapshot in theirs.all:
        if snapshot.line > point.lines:
            # The user's edits are only noticed when the next work starts. Those with no `by` were
            # found after the engine died.
            if snapshot.cause != "user" or not snapshot.by or snapshot.line >= pause:
                break
            if redone.keys().isdisjoint(snapshot.edits):
                taken.append(snapshot)
            continue
        by = snapshot.by if snapshot.cause == "run" else ()
        again = [work for work in by if point.is_done_again(work, snapshot.line)]
        if again and len(again) == len(by):
            redone |= dict.fromkeys(changed_files(snapshot.edits), again[0])
        elif again := again or [redone[path] for path in snapshot.edits if path in redone]:
            beside = point.before.step_at(again[0])
            outer = paths.common([point.step, beside])
            outer = outer or next(p for p in point.before.steps if p and paths.within(beside, p))
            raise UsageError(
                f"{beside} ran at the same time as {point.step}, and its file changes cannot be "
                "separated from those of other steps. Fork before both",
                cli=f": {point.advice(outer)}",
                web=f", at {outer or 'the start'}.",
            )
        else:
            taken.append(snapshot)
    return taken


def _build(
    folder: RunFolder, point: ForkPoint, theirs: Snapshots, taken: list[Snapshot]
) -> list[str]:
    """Fill the fork's folder. Returns warnings."""
    first, settings = point.first, point.before.opened.settings
    own, warnings = _copied(folder, theirs, taken), []
    for commit, (count, covered) in theirs.commits.items():
        if count == 0 or point.was_a_result(commit):
            own.note_commit(commit, sum(each.number < count for each in taken), covered)
    if not _has_snapshots_at(point, theirs):
        own.add("user", (), 0, own.scanner.scan(limited=False))
        warnings.append(f"run {first.id} has no snapshots, so the fork uses the current files")
    if origin := settings.origin:
        own_from = sum(each.number < origin.own_from for each in taken)
        settings = replace(settings, origin=replace(origin, own_from=own_from))
    settings, more = create_worktree(folder, settings, own, _since(point, theirs, taken))
    lines = point.ledger(folder, _created(folder, point, taken), settings)
    write_whole(folder.ledger, lines, mode=0o600)
    for name in (DICT_FLOW, "masked_names"):
        with suppress(FileNotFoundError):
            shutil.copy2(first.path / name, folder.path / name)
    for kept in (first.definition, first.protected):
        with suppress(FileNotFoundError):
            shutil.copytree(kept, folder.path / kept.name, dirs_exist_ok=True)
    active = [*point.before.intents, *(p for p, s in point.before.steps.items() if s.effects)]
    if restarted := tuple(p for p in point.restarted if any(paths.within(w, p) for w in active)):
        warnings.append(
            f"restarting the steps that ran alongside {point.step}: {listed(restarted)}"
        )
    return warnings + more


def _copied(folder: RunFolder, theirs: Snapshots, taken: list[Snapshot]) -> Snapshots:
    own = Snapshots(folder.snapshots, theirs.top)
    numbers: dict[int, int] = {}
    for each in taken:
        numbers[each.number] = len(own.all)
        files: Entries = {path: edit.new for path, edit in each.edits.items()}
        for entry in files.values():
            if entry and entry.digest:
                own.store(theirs.read(entry))
        if each.cause in ("user", "run"):
            own.add(each.cause, each.by, each.line, files)
        else:
            undoes = [numbers[number] for number in each.undoes if number in numbers]
            own.plan(each.cause, each.by[0], each.line, files, undoes)
            own.settle(is_written=True)
    return own


def _since(point: ForkPoint, theirs: Snapshots, taken: list[Snapshot]) -> ForkState:
    kept = {each.number for each in taken}
    later = [each for each in theirs.all if each.number not in kept]
    made = overall(edits_in(each for each in later if each.cause == "run"))
    written = {path for each in theirs.made_by() for path in each.edits}
    others = overall(edits_in(each for each in later if each.cause == "user"))
    parents = {path.rpartition("/")[0] for path in made}  # left out: their files are listed
    return ForkState(
        at=point.at,
        commits=[c for c, (count, _) in theirs.commits.items() if count and point.was_a_result(c)],
        added=[path for path, edit in made.items() if edit.old is None],
        changed=[path for path, edit in made.items() if edit.old and path not in parents],
        results=written | {folder for path in written for folder in folders_above(path)},
        newer=[
            path
            for path, (old, new) in others.items()
            if not old and new and new.left_out == IGNORED and path not in written
        ],
    )


def _created(folder: RunFolder, point: ForkPoint, taken: list[Snapshot]) -> RunCreated:
    before = point.before
    earlier = before.created.fork or Fork((), "", (), Usage(), 0.0)
    shared = (sum(each.number < count for each in taken) for count in earlier.snapshots)
    fork = Fork(
        runs=(point.first.id, *earlier.runs),
        place=point.place,
        snapshots=(len(taken), *shared),
        usage=point.usage,
        clock=before.clock,
    )
    now = round(time.time(), 3)
    created = replace(before.created, at=now, version=__version__, run_id=folder.id, fork=fork)
    return replace(created, started_in=current_folder())
