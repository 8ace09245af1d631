"""A whole run in a worktree: one that was started with `--worktree`, or a fork."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from saage.engine.run_context import RunContext
from saage.engine.scope import Isolation
from saage.engine.worktrees.variables import variables_in
from saage.errors import UsageError, system_message
from saage.files import remove, sync_disk_of
from saage.runs.folder import RunFolder
from saage.runs.records import Origin, Settings
from saage.workspace import run_worktree
from saage.workspace.snapshots import Snapshots


def start_in_worktree(folder: RunFolder, settings: Settings) -> tuple[Settings, list[str]]:
    """Make the worktree of a new run. Returns the settings for working there, and warnings."""
    with creating_run(folder):
        snapshots = Snapshots(folder.snapshots, Path(settings.workspace))
        snapshots.add("user", (), 0, snapshots.scanner.scan(limited=False))
        return create_worktree(folder, settings, snapshots, run_worktree.ForkState())


def create_worktree(
    folder: RunFolder, settings: Settings, snapshots: Snapshots, fork: run_worktree.ForkState
) -> tuple[Settings, list[str]]:
    """Make a worktree with the files of `snapshots`, which are of the workspace in `settings`."""
    workspace, earlier = Path(settings.workspace), settings.origin
    source = run_worktree.top_of(workspace, earlier)
    top = run_worktree.place_in(folder)
    inside = top / workspace.relative_to(source)
    inside.mkdir(parents=True)
    links, warnings = run_worktree.fill(inside, snapshots, fork, may_share=not earlier)
    origin = earlier or Origin(str(workspace), str(source), len(snapshots.all))
    origin = replace(origin, links=origin.links | links)
    run_worktree.give_repository(top, source, origin, fork)
    warnings += run_worktree.stray_links(inside, snapshots, origin)
    sync_disk_of(top)  # after a power cut, an unwritten file would look like an edit
    venv = Path(settings.venv)
    if venv.is_relative_to(workspace):
        venv = inside / venv.relative_to(workspace)
    return replace(settings, workspace=str(inside), venv=str(venv), origin=origin), warnings


@contextmanager
def creating_run(folder: RunFolder) -> Iterator[None]:
    """Wraps the setup of a new run's worktree. If that fails, the run's folder is deleted."""
    try:
        for left_by_a_kill in (folder.snapshots, run_worktree.place_in(folder)):
            remove(left_by_a_kill, must=True)
        yield
    except BaseException as error:
        remove(folder.path)
        if isinstance(error, OSError):
            raise UsageError(f"cannot make the run's worktree: {system_message(error)}") from None
        raise


def isolate(run: RunContext, origin: Origin) -> Isolation:
    """The isolation for all the run's steps. It also protects the copies of the flow's files."""
    top = run_worktree.place_in(run.recorder.folder)
    copied = (file for file in run.definition if file.is_relative_to(origin.top))
    run.definition |= {top / file.relative_to(origin.top) for file in copied}
    return Isolation(
        variables=variables_in([top], origin.links, run.settings),
        linked=tuple(Path(target).resolve() for target in origin.links.values()),
    )
