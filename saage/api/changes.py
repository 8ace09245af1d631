"""A run's changes to files: diff, undo and apply them, and fork and compare runs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from typing_extensions import Unpack

from saage.api.arguments import checked
from saage.api.runs import remote_progress
from saage.engine import local_runs
from saage.engine.options import ForkOptions, fork_of
from saage.errors import UsageError
from saage.runs import paths
from saage.runs.folder import RunFolder, runs_root
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Usage
from saage.runs.narration import label, spending
from saage.runs.records import RunCreated, RunOpened
from saage.runs.result import RunResult
from saage.runs.run_list import list_infos
from saage.runs.undo_options import UndoOptions
from saage.values import as_text, duration, listed


class Diff(Struct, frozen=True):
    run_id: str
    step: str  # its path; empty for the whole run
    patch: str  # bytes that are not UTF-8 are surrogates, as in `os.fsdecode`
    files: dict[str, str]  # path: added, changed or deleted
    notes: list[str]


class Undo(Struct, frozen=True):
    run_id: str
    step: str
    workspace: str
    files: list[str]  # those that it wrote or deleted
    is_redo: bool  # it reversed an earlier undo
    notes: list[str]


@checked
def diff_run(
    run: str | None = None, step: str | None = None, *, stat: bool = False, binary: bool = True
) -> Diff:
    """What a run, or one of its steps or turns, changed, as a patch that `git apply` takes.

    With `stat`, a count of lines for each file. Without `binary`, binary files are only named.
    """
    folder = _run_here(run)
    options = _diff_options(stat, binary)
    if folder.is_remote:
        from saage.remote import changes

        return Diff(folder.id, *changes.diff(folder, step, options, remote_progress.get()))
    from saage.workspace import run_changes

    return Diff(folder.id, *run_changes.diff(folder, step, options))


@checked
def undo_run(
    run: str | None = None,
    step: str | None = None,
    *,
    keep: Sequence[str] = (),
    keep_conflicts: bool = False,
    redo: bool | None = None,
) -> Undo:
    """Undo what a run or a step changed, and keep later edits. A second call restores the changes.

    On a conflict it raises `UsageError` and changes nothing. The paths in `keep`, relative to the
    workspace, are left alone; with `keep_conflicts`, so are those in conflict. `redo=True` only
    restores and `redo=False` only undoes, so a repeated call is refused. A remote run is undone on
    its remote machine.
    """
    wish = UndoOptions(tuple(keep), keep_conflicts, redo)
    folder = _run_here(run)
    if run is None and not (_works_here(folder) or _started_here(folder)):
        raise UsageError(
            f"no run has worked in {Path.cwd()}. The latest run elsewhere is {folder.id}.",
            cli=f" To undo it: saage undo {folder.id}",
        )
    if folder.is_remote:
        from saage.remote import changes

        return Undo(folder.id, *changes.undo(folder, step, wish, remote_progress.get()))
    from saage.workspace import run_changes

    with folder.owned():
        if run is None:
            run_changes.refuse_unless_it_changed(folder, Path.cwd())
        return Undo(folder.id, *run_changes.undo(folder, step, wish))


def _diff_options(stat: bool, binary: bool) -> list[str]:
    return ["--stat=100"] if stat else ["--patch", *(["--binary"] if binary else [])]


def _run_here(run: str | None) -> RunFolder:
    """By default, the latest run that works here, or else was started here, or else anywhere."""
    if run is not None:
        return RunFolder.find(run)
    folders = [RunFolder(runs_root() / i.run_id) for i in list_infos() if i.status != "damaged"]
    if not folders:
        raise UsageError("there are no runs yet")
    return next(chain(filter(_works_here, folders), filter(_started_here, folders), folders))


def _started_here(folder: RunFolder) -> bool:
    first = next(iter(LedgerReader(folder)), None)
    return isinstance(first, RunCreated) and first.started_in == str(Path.cwd())


def _works_here(folder: RunFolder) -> bool:
    if folder.is_remote:
        from saage.remote.changes import came_from

        return came_from(folder, Path.cwd())
    opened = next((r for r in LedgerReader(folder) if isinstance(r, RunOpened)), None)
    if opened is None:
        return False
    places = (opened.settings, opened.settings.origin)
    return any(Path.cwd().is_relative_to(each.workspace) for each in places if each)


class Side(Struct, frozen=True):
    """One run of a comparison. A fork's usage and time exclude what it inherited."""

    result: RunResult
    flow: str
    models: tuple[str, ...]
    knobs: dict[str, Any]
    seconds: float
    forked_from: str | None
    forked_at: str | None
    inherited: Usage  # what the work that a fork took over had cost

    def as_json(self) -> dict[str, Any]:
        facts = {**self.result.as_json(), **asdict(self)}
        facts["inherited"] = asdict(self.inherited)
        return {name: value for name, value in facts.items() if name not in ("result", "shared")}

    def beside(self, other: Side) -> dict[str, tuple[str, str]]:
        """The rows of a comparison: a title, then this run's value and the other's."""
        left, right = _facts(self, other), _facts(other, self)
        return {name: (left[name], right[name]) for name in left if left[name] or right[name]}


class Comparison(Struct, frozen=True):
    runs: tuple[Side, Side]
    patch: str  # from the first run's files to the second's
    files: dict[str, str]  # path: added, changed or deleted
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "runs": [side.as_json() for side in self.runs]}


class Applied(Struct, frozen=True):
    run_id: str
    workspace: str
    files: list[str]  # those that it wrote or deleted
    left: list[str]  # ignored or large results, which stay in the worktree
    notes: list[str]


@checked
async def fork_run_async(run: str, step: str, **options: Unpack[ForkOptions]) -> RunResult:
    """Start a new run from just before a step or a turn of `run`, in a worktree with the files as
    they were then. It takes the flow as it is now. `UsageError` means that no run was made."""
    first, detach = _local(run, "forked"), options.get("detach", False)
    run_id = options.get("run_id")
    return await local_runs.fork_run(first, step, run_id, *fork_of(options), detach=detach)


@checked
def compare_runs(run: str, other: str, *, stat: bool = False, binary: bool = True) -> Comparison:
    """Compare two runs' results and files. The options are those of `diff_run`."""
    from saage.workspace.run_changes import diff_between

    one, two = _local(run, "compared"), _local(other, "compared")
    options = _diff_options(stat, binary)
    return Comparison((_side(one), _side(two)), *diff_between(one, two, options))


@checked
def apply_run(run: str) -> Applied:
    """Merge the changes in a run's worktree into the workspace that it came from.

    On a conflict it raises `UsageError` and changes nothing. `undo_run` reverses it.
    """
    from saage.workspace import run_apply

    folder = _local(run, "applied")
    with folder.owned():
        return Applied(folder.id, *run_apply.apply(folder))


def _local(run: str, done: str) -> RunFolder:
    if (folder := RunFolder.find(run)).is_remote:
        raise UsageError(
            f"run {folder.id} runs on a remote machine, so it cannot be {done}. ",
            cli=f"`saage diff {folder.id}` prints its changes as a patch.",
            web="You can still view and undo its changes.",
        )
    return folder


def _side(folder: RunFolder) -> Side:
    is_live = folder.is_live()
    return side_of(History.read(folder), is_live)


def side_of(history: History, is_live: bool) -> Side:
    created, fork = history.created, history.created.fork
    return Side(
        result=RunResult.of(history, live=is_live).plain(),
        flow=created.flow,
        models=history.opened.models,
        knobs=history.opened.knobs,
        seconds=round(history.time_used(paths.ROOT, created.own_from, history.clock), 3),
        forked_from=fork.runs[0] if fork else None,
        forked_at=fork.place if fork else None,
        inherited=fork.usage if fork else Usage(),
    )


def _facts(side: Side, other: Side) -> dict[str, str]:
    """Knobs are included only where they differ."""
    result, error = side.result, side.result.error
    knobs = [k for k in side.knobs | other.knobs if side.knobs.get(k) != other.knobs.get(k)]
    return {
        "run": result.run_id,
        "flow": side.flow,
        "forked from": f"{side.forked_from} at {side.forked_at}" if side.forked_from else "",
        "provider": listed(side.models),
        **{f"knob {name}": _shown(side.knobs, name) for name in knobs},
        "status": label(result.status, len(result.tolerated)),
        "error": f"{error.step} ({error.kind}): {error.message}" if error else "",
        "usage": spending(result.usage) if side.models else "",
        "inherited": spending(side.inherited) if side.inherited.tokens else "",
        "time": duration(side.seconds),
        **{f"output {n}": _shown(result.outputs, n) for n in result.outputs | other.result.outputs},
    }


def _shown(values: dict[str, object], name: str) -> str:
    from saage.views.transcript import excerpted

    return as_text(excerpted(values[name])) if name in values else ""
