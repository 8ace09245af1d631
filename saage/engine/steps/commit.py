"""`commit`: the run's own changes, as one commit on the user's branch."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec import Struct

from saage.engine.node import StepNode
from saage.engine.outcome import Outcome
from saage.engine.scope import Scope
from saage.engine.worktrees.merge_target import blanked_variables, notice_once
from saage.errors import StepError
from saage.files import remove
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.output import CommandOutput
from saage.shell import commands
from saage.shell.script import quoted_path
from saage.spec import steps
from saage.threads import to_its_end
from saage.values import listed
from saage.workspace import commit
from saage.workspace.commit import Plan, Planner
from saage.workspace.git import GitError
from saage.workspace.protect import Globs
from saage.workspace.restore import write_files
from saage.workspace.run_repository import pattern
from saage.workspace.tracker import Tracker
from saage.workspace.user_repository import UserRepository

T = TypeVar("T")

_ROUNDS = 3  # how often to start again because the branch or the index moved meanwhile
_SHOWN_BYTES = 2000


class _Request(NamedTuple):
    message: str
    globs: list[str] | None  # None for all files


class _Made(Struct, frozen=True):
    commit: str  # empty if there is nothing to commit
    plan: Plan  # as the hooks left it


_PLAN, _MADE = Kind("commit_plan", Plan), Kind("commit_made", _Made)
_HAS_HOOKS, _BRANCH_MOVED = Kind("has_hooks", bool), Kind("commit_landed", bool)


class Node(StepNode[steps.Commit, _Request]):
    def render(self, scope: Scope) -> _Request:
        globs = scope.texts(self.step.paths) if self.step.paths else None
        return _Request(scope.render(self.step.message).replace("\0", ""), globs)

    async def perform(self, scope: Scope, request: _Request) -> Outcome:
        if (tracker := scope.tracker) is None or tracker.snapshots.too_large:
            raise StepError("conflict", _why_not(scope))
        try:
            async with scope.effects.recorder.shared(Node, asyncio.Lock):
                for number in range(1, _ROUNDS + 1):
                    opening = partial(
                        UserRepository, tracker.snapshots, blanked_variables(scope.run)
                    )
                    repository = await to_its_end(opening)
                    if outcome := await _Round(scope, tracker, repository, number).run(request):
                        return outcome
        except GitError as error:
            raise StepError("exit", str(error)) from None
        except StepError as error:
            if error.kind != "conflict" or not scope.run.settings.origin:
                raise
            where = f"Do that in the run's copy, which has its own repository: {scope.workspace}"
            raise StepError("conflict", f"{error}\n{where}") from None
        raise StepError("conflict", "the branch or the index kept changing. Resume to try again.")


class _Round:
    """One attempt. The commit is recorded before the branch moves, so a resume reuses it."""

    def __init__(self, scope: Scope, tracker: Tracker, repository: UserRepository, number: int):
        self._scope, self._tracker, self._repository = scope, tracker, repository
        self._effects = scope.effects.at(f"round[{number}]")
        self._hooks = self._effects.at(commit.HOOKS)
        # For hooks: an index in which only this commit is staged, and its message.
        self._folder = scope.effects.recorder.folder.path / f"commit-{scope.start_line}"
        self._index, self._message = self._folder / "index", self._folder / "COMMIT_EDITMSG"

    async def run(self, request: _Request) -> Outcome | None:
        """None if the branch or the index has moved meanwhile."""
        effects, repository, path = self._effects, self._repository, self._scope.path
        await self._tracker.scan(path)
        choose = partial(_chosen, request.globs)
        masker = self._scope.run.masker
        plan = await self._once("plan", _PLAN, lambda: Planner(repository, choose, masker).plan())
        if plan.nested:
            names = listed(plan.nested)
            self._scope.warn(f"changes in nested repositories are not committed: {names}")
        try:
            made = effects.at("made").recorded(_MADE) or await self._make(plan, request.message)
        except StepError:
            remove(self._folder)
            raise
        await effects.recorder.sync()
        remove(self._folder)
        if not made.commit:
            notice_once(effects.at("told"), f"{path}: there is nothing to commit")
            return Outcome(result=None, passes=True)
        moving = partial(commit.move_branch, repository, made.plan, made.commit)
        if not await self._once("landed", _BRANCH_MOVED, moving):
            return None
        where = plan.branch.removeprefix("refs/heads/") or "a detached HEAD"
        notice_once(effects.at("told"), f"{path}: committed {made.commit[:12]} to {where}")
        if hooks := await to_its_end(repository.hooks, "post-commit"):  # it cannot fail the commit
            await self._run_hooks(effects.at(f"after/{commit.HOOKS}"), made.plan, hooks, {})
        return Outcome(result=made.commit, passes=True)

    async def _make(self, plan: Plan, message: str) -> _Made:
        if not plan.tree:
            return _Made("", plan)
        repository, text = self._repository, message.encode(errors="replace") + b"\n"
        hooks = await to_its_end(repository.hooks, "pre-commit", "prepare-commit-msg", "commit-msg")

        def prepare() -> bool:
            if hooks:
                remove(self._folder)
                self._folder.mkdir()
                self._message.write_bytes(repository.git.output("stripspace", stdin=text))
                git = repository.copy_index(self._index)  # for its record of the files' times
                git("read-tree", "--reset", plan.tree)
                git.attempt("update-index", "-q", "--refresh")
            return bool(hooks)

        def make() -> _Made:
            if not has_hooks:
                return _Made(repository.commit(plan.tree, plan.parent, text), plan)
            staged = repository.git.using(self._index)("write-tree")
            new = commit.with_staged(repository, plan, staged, self._hooks.path)
            edited = self._message.read_bytes()
            return _Made(new.tree and repository.commit(new.tree, new.parent, edited), new)

        if has_hooks := await self._once("prepared", _HAS_HOOKS, prepare):
            variables = {"GIT_INDEX_FILE": str(self._index), "GIT_EDITOR": ":"}
            output = await self._run_hooks(self._hooks, plan, hooks, variables)
            if output.exit != 0:
                raise self._refusal(output)
        return await self._once("made", _MADE, make)

    async def _run_hooks(
        self, effects: Effects, plan: Plan, hooks: dict[str, Path], variables: dict[str, str]
    ) -> CommandOutput:
        """Run them as a command, so a hook that has stashed the user's work survives a kill."""
        scope, tracker, repository = self._scope, self._tracker, self._repository
        file = quoted_path(str(self._message))
        arguments = {"prepare-commit-msg": f"{file} message", "commit-msg": file}
        calls = [f"{quoted_path(str(hooks[name]))} {arguments.get(name, '')}" for name in hooks]
        command = commands.Command(
            script=f"{{ {' && '.join(calls) or ':'}; }} 2>&1",
            shown=f"git hooks: {', '.join(hooks)}",
            cwd=repository.top,
            environment=scope.environments.for_step,
            variables={**scope.run.venv_variables(), **variables},
        )
        try:
            async with tracker.changing(effects):
                return await commands.run_command(effects, command)
        finally:
            looking = partial(commit.hook_damage, repository, plan, effects.path)
            taken, rewritten = await tracker.between_snapshots(looking)
            if taken:
                async with tracker.changing(effects, list(taken)):
                    await to_its_end(write_files, tracker.snapshots, tracker.snapshots.top, taken)
                scope.warn(f"a git hook reset files, which were restored: {listed(taken)}")
            if rewritten:
                scope.warn(
                    f"a git hook rewrote files with your own work in them: "
                    f"{listed(rewritten)}. To undo its edits: "
                    f"saage undo {scope.run.run_id} {shlex.quote(scope.path)}"
                )

    def _refusal(self, output: CommandOutput) -> StepError:
        if output.timed_out:
            return StepError("timeout", "a git hook ran past the step's timeout, and was stopped")
        printed = output.stdout.tail(self._effects.recorder.logs, _SHOWN_BYTES).rstrip()
        message = f"a git hook exited with {output.exit}, so nothing was committed\n{printed}"
        return StepError("exit", message.rstrip())

    async def _once(self, part: str, kind: Kind[T], work: Callable[[], T]) -> T:
        effects = self._effects.at(part)
        if (known := effects.recorded(kind)) is not None:
            return known
        return effects.record(kind, await self._tracker.between_snapshots(work))


def _chosen(globs: list[str] | None, names: Collection[str]) -> Iterable[str]:
    """A file's exact name matches it, as from `step_metrics`, even with `[` or `*` in it."""
    if globs is None:
        return names
    rules = [rule for g in globs for rule in ([g, pattern(g)] if g in names else [g])]
    try:
        return filter(Globs(rules).match, names)
    except StepError as error:
        raise StepError("expression", str(error).replace("`protect`", "`paths`")) from None


def _why_not(scope: Scope) -> str:
    if scope.isolation.worktrees:
        return "a commit step cannot run in a worktree; put it after the step that has one"
    if scope.tracker is None:
        return "a commit step needs snapshots; remove `snapshots: false` from the outermost flow"
    return "this run's workspace was too large for snapshots, so commit its changes yourself"
