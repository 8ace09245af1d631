"""The folder that worktrees start from and merge into: the workspace, or an enclosing worktree.

Snapshots and merges are recorded here as effects, so that a resume does not repeat them.
"""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

import msgspec
from msgspec.structs import replace

from saage.engine.branches import Paused
from saage.engine.run_context import RunContext
from saage.engine.scope import Isolation, Scope
from saage.engine.worktrees.variables import variables_in
from saage.errors import Halt, StepError
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects, TimeUp
from saage.runs.records import Notice
from saage.threads import to_its_end
from saage.values import listed
from saage.workspace import merge
from saage.workspace.disk import as_prefix
from saage.workspace.git import GitError
from saage.workspace.merge import Landed, Landing
from saage.workspace.protection import writing
from saage.workspace.publish import Published
from saage.workspace.run_repository import Repository
from saage.workspace.tracker import Tracker
from saage.workspace.worktree import Worktree

T = TypeVar("T")
P = ParamSpec("P")

_LOCK = "merging:lock"  # no id has a colon, so no step's intent can have this path
_MERGES = 3  # how often to merge again because the files changed in between
_POLL_SECONDS = 0.02


class Merge(msgspec.Struct, frozen=True):
    old: str  # the target as it was
    new: str
    conflicts: list[str]


SNAPSHOT, COMMIT = Kind("snapshot", str), Kind("commit", str)
PUBLISHED = Kind("ref", Published)
_MERGING = Kind("merging", str)  # the lock's intent, which names the target
_MERGE = Kind("merge", Merge)
_LANDING, _LANDED = Kind("landing", Landing), Kind("landing", Landed)
_TOLD = Kind("told", bool)


async def in_thread(effects: Effects, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run git work to completion, even on Ctrl-C. An error stops the run, not just the step."""
    try:
        return await to_its_end(partial(work, *args, **kwargs))
    except (GitError, OSError) as error:
        raise effects.halt(Halt("storage", f"cannot work with worktrees: {error}")) from None


async def once(
    effects: Effects, kind: Kind[T], work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """`in_thread`, unless its result is already in the ledger."""
    if (known := effects.recorded(kind)) is not None:
        return known
    return effects.record(kind, await in_thread(effects, work, *args, **kwargs))


def notice_once(effects: Effects, text: str, warning: bool = False) -> None:
    """Show a notice once, however often the run is resumed."""
    if effects.recorded(_TOLD) is None:
        effects.recorder.append(Notice(path=effects.step, text=text, warning=warning))
        effects.record(_TOLD, True)


async def wait_while(scope: Scope, is_blocked: Callable[[], bool]) -> None:
    """Wait for another branch. If that one is at a gate, the run can still pause."""
    gate_waits = scope.run.gate_waits
    while is_blocked():
        if gate_waits.paused:
            raise Paused
        scope.effects.check(budget=False)
        gate_waits.queued.add(is_blocked)
        try:
            await asyncio.sleep(_POLL_SECONDS)
        finally:
            gate_waits.queued.remove(is_blocked)


def blanked_variables(run: RunContext) -> dict[str, str]:
    """GitPython passes on this process's whole environment, so provider keys are blanked."""
    return {name: "" for name in os.environ if name not in run.environments.for_step}


def branch_of(run: RunContext) -> str:
    return f"refs/heads/saage/{run.run_id}"


def worktree_name(path: str, line: int) -> str:
    """`line` is where the step began in the ledger, and keeps the name unique if it runs again."""
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', path).strip('-')[-40:].lstrip('-')}-{line}"


class MergeTarget:
    def __init__(
        self, repository: Repository, own: Worktree | None = None, tracker: Tracker | None = None
    ) -> None:
        self.repository, self._own, self._tracker = repository, own, tracker
        self.top = own.top if own else repository.top
        self._files = asyncio.Lock()

    @staticmethod
    async def of(scope: Scope) -> MergeTarget:
        """The one for the folder that `scope` works in, shared by all branches there."""
        run, recorder = scope.run, scope.effects.recorder

        async def open_workspace() -> MergeTarget:
            opening = partial(Repository, recorder.folder.path, scope.workspace)
            repository = await in_thread(scope.effects, opening, blanked_variables(run))
            return MergeTarget(repository, tracker=run.tracker)

        if scope.isolation.worktrees:
            own = scope.isolation.worktrees[0]
            return recorder.shared(
                (MergeTarget, own.name), lambda: MergeTarget(own.repository, own)
            )
        opening = recorder.shared(MergeTarget, lambda: asyncio.ensure_future(open_workspace()))
        return await asyncio.shield(opening)

    def links(self, scope: Scope, wanted: Sequence[str]) -> dict[str, str]:
        """What a worktree shares with this target, by path from the top."""
        links = dict(self._own.state.links) if self._own else {}
        for written in scope.texts(wanted):
            path = posixpath.normpath(Path(written).as_posix())
            if os.path.isabs(path) or path.split("/")[0] in (".", "..", ".git"):
                raise StepError(
                    "expression", f"`link` needs a path in the workspace, not {written}"
                )
            target = scope.workspace / path
            if written.endswith("/") or os.path.lexists(target):
                links.setdefault((self.repository.prefix / path).as_posix(), str(target))
            else:
                scope.effects.recorder.warn(
                    f"`link`: the workspace has no {path}, so it is not shared; "
                    f"write {path}/ to create it as a folder",
                    scope.effects.step,
                )
        venv = Path(scope.run.settings.venv)
        if venv.is_relative_to(top := self.repository.top) and venv != top and venv.is_dir():
            links[venv.relative_to(top).as_posix()] = str(venv)
        return outermost(links)

    async def snapshot(self, effects: Effects, links: dict[str, str]) -> str:
        if (known := effects.recorded(SNAPSHOT)) is not None:
            return known
        effects.check(budget=False)
        async with self._files_locked(effects):
            return await once(effects, SNAPSHOT, self._snapshot, links)

    async def enter(
        self, scope: Scope, worktree: Worktree, base: str, links: dict[str, str]
    ) -> Scope:
        """The scope for work in `worktree`, which is made if it is not there."""
        targets = list(filter(None, links.values()))

        def prepare() -> None:
            for target in targets:
                if not os.path.lexists(target):
                    os.makedirs(target, exist_ok=True)
            worktree.create(base, links)
            worktree.open()

        await in_thread(scope.effects, prepare)
        copies = (
            worktree.top / file.relative_to(self.repository.top)
            for file in scope.run.definition
            if file.is_relative_to(self.repository.top)
        )
        worktrees = (worktree, *scope.isolation.worktrees)
        tops = (*(each.top for each in worktrees), self.repository.top)
        variables = variables_in(tops, links, scope.run.settings)
        variables["SAAGE_WORKTREE_START"] = (state := worktree.state).start or state.base
        scope.store.provided = {**scope.store.provided, "workspace": str(worktree.workspace)}
        isolation = Isolation(
            worktrees=worktrees,
            variables={**scope.isolation.variables, **variables},
            definition_copies=frozenset(copies),
            linked=tuple(Path(target).resolve() for target in targets),
            access=scope.isolation.access,
        )
        return replace(scope, workspace=worktree.workspace, isolation=isolation)

    @asynccontextmanager
    async def lock(self, scope: Scope) -> AsyncIterator[None]:
        """One step merges at a time. The lock is in the ledger, so it survives a crash."""
        effects = scope.effects.at(_LOCK)
        old_lock = scope.effects.at("merging")  # where 0.1.0 kept the lock
        has_old_lock = old_lock.intent(_MERGING) is not None
        if effects.intent(_MERGING) is None:
            if not has_old_lock:
                await wait_while(scope, lambda: self._is_taken(effects))
            effects.write_intent(_MERGING, str(self.top))
        if has_old_lock:
            old_lock.abandon()
        try:
            yield
        except (Exception, TimeUp):
            effects.abandon()
            raise
        effects.abandon()

    async def merge(
        self,
        scope: Scope,
        effects: Effects,
        change: tuple[str, str],
        links: dict[str, str],
        source: Path,
        kept: list[str],
        verify: Callable[[Effects, Merge], Awaitable[None]] | None = None,
    ) -> list[str]:
        """Merge the change between two commits into the files. Returns the paths in conflict.

        The `kept` files are moved here from `source`. The caller holds the lock.
        """
        for number in range(1, _MERGES + 1):
            attempt = effects.at(f"merge[{number}]")
            merged = await self._merged(attempt, *change, links)
            if merged.conflicts:
                return merged.conflicts
            if verify:
                await verify(attempt, merged)
            blocked = await self._land(scope, attempt.at("landing"), merged, source, kept)
            if not blocked:
                break
        return blocked

    async def _merged(
        self, effects: Effects, base: str, commit: str, links: dict[str, str]
    ) -> Merge:
        """What this target would become with the changes from `base` to `commit`."""

        def work() -> Merge:
            old = self._snapshot(links)
            new, conflicts = merge.merge(self.repository, base, old, commit)
            conflicts = conflicts or merge.obstacles(self.repository, self.top, old, new)
            return Merge(old, new, conflicts)

        async with self._files_locked(effects):
            return await once(effects, _MERGE, work)

    async def _land(
        self, scope: Scope, effects: Effects, merged: Merge, source: Path, kept: list[str]
    ) -> list[str]:
        """Write the merge to the files. Returns the paths that have changed since it was made."""
        name = worktree_name(source.name, scope.try_number)
        aside = self.repository.run_folder / "replaced" / name
        plan = Landing(str(self.top), merged.old, merged.new, str(source), kept, str(aside))
        async with self._files_locked(effects):
            if (landed := effects.recorded(_LANDED)) is None:
                if blocked := await in_thread(
                    effects, merge.obstacles, self.repository, self.top, plan.old, plan.new
                ):
                    landed = effects.record(_LANDED, Landed(blocked))
                else:
                    await effects.intend(_LANDING, plan)
                    landed = await self._apply(effects, plan)
        if aside.exists():
            notice_once(effects.at("told"), f"the files that `keep` replaced are in {aside}")
        return landed.blocked

    def _snapshot(self, links: dict[str, str]) -> str:
        return (self._own or self.repository).snapshot(list(links))

    async def _apply(self, effects: Effects, plan: Landing) -> Landed:
        names = sorted(await in_thread(effects, merge.touched, self.repository, plan))
        async with writing(effects, [self.top / n for n in names]), self._recording(effects, names):
            landed = await in_thread(effects, merge.apply, self.repository, plan)
        return effects.record(_LANDED, landed)

    def _recording(self, effects: Effects, names: list[str]) -> AbstractAsyncContextManager[object]:
        """Record a merge into the workspace in the run's snapshots."""
        if self._tracker is None:
            return nullcontext()
        prefix = as_prefix(self.repository.prefix)
        inside = [p.removeprefix(prefix) for p in names if p.startswith(prefix)]
        return self._tracker.changing(effects, inside)

    @asynccontextmanager
    async def _files_locked(self, effects: Effects) -> AsyncIterator[None]:
        """Keep other branches from writing, and first finish any merge that a kill interrupted."""
        async with self._files:
            for theirs, plan in effects.all_intents(_LANDING):
                if plan.top == str(self.top):
                    await self._apply(theirs, plan)
            yield

    def _is_taken(self, effects: Effects) -> bool:
        if effects.cleanup and effects.recorder.halt:
            return False  # a stopped holder will not release it before this run ends
        holders = effects.all_intents(_MERGING)
        return any(top == str(self.top) and not holder.is_over for holder, top in holders)


def outermost(links: dict[str, str]) -> dict[str, str]:
    """Without the links that are inside another."""
    return {p: to for p, to in links.items() if not any(p.startswith(f"{q}/") for q in links)}


def conflict_message(files: list[str]) -> str:
    return f"its changes conflict with what is now in the workspace: {listed(files)}"


def report_dropped(effects: Effects, names: Sequence[str]) -> None:
    if names:
        shown = ", ".join(names[:8]) + (" and more" if len(names) > 8 else "")
        text = (
            f"{effects.step}: deleted with its worktree, because `keep` does not list them: {shown}"
        )
        notice_once(effects.at("dropped"), text)


def report_left_out(effects: Effects, published: Published) -> None:
    if published.left_out:
        text = f"{effects.step}: left out of {published.ref}, because they may contain secrets"
        notice_once(effects.at("left_out"), f"{text}: {listed(published.left_out)}")
