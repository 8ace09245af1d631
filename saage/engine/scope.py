"""A step's view of the run: its store, its workspace, and the place for its effects.

A step does not read the run's history. It says how long each effect stays valid, and the scope
works out what that means after a resume:

    scope.effects            always valid
    scope.this_try()         valid until a resume reopens the step
    scope.while_unchanged()  valid, with the steps that depend on it, until its input changes
    scope.allowance()        a count that restarts with each try; `time_limit` is the same for time

A step's first try begins when it starts. Another begins whenever a resume reopens it: after a
failure inside it, or for `--from`. A resume after a crash continues the same try.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.engine.abandon import retire
from saage.engine.rejection import Rejection
from saage.engine.run_context import RunContext
from saage.engine.store import Store
from saage.errors import StepError
from saage.runs import paths
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects, TimeLimit
from saage.runs.history import History, StepState
from saage.runs.records import Progress, Retired, StepFinished, StepStarted
from saage.shell.access import UNLIMITED, Access
from saage.shell.environment import Environments
from saage.spec import templates
from saage.spec.flow import Flow
from saage.spec.steps import BaseStep
from saage.values import number_or_text, seconds

if TYPE_CHECKING:
    from saage.harness.tools.base import Tool
    from saage.workspace.tracker import Tracker
    from saage.workspace.worktree import Worktree

T = TypeVar("T")
Role = Literal["check", "status"]

_OTHER_WORK_EACH_TIME = ("for_each", "counting_loop", "polling_loop", "hill_climb")


class Isolation(Struct, frozen=True):
    """The settings of a step inside a worktree."""

    worktrees: tuple[Worktree, ...] = ()  # the innermost first
    variables: Mapping[str, str] = {}  # added to the environment of every command
    definition_copies: frozenset[Path] = frozenset()  # the worktree's copies of the flow's files
    linked: tuple[Path, ...] = ()  # what the worktree shares with the workspace
    access: Access = UNLIMITED  # in a climb: what is read-only or hidden


class Allowance(NamedTuple):
    """How much of something a step may use. Earlier tries do not count against it."""

    used_earlier: int
    size: int

    @property
    def cap(self) -> int:
        return self.used_earlier + self.size

    def is_spent(self, used: int) -> bool:
        """`used` counts from the step's start."""
        return used >= self.cap


class Scope(Struct):
    run: RunContext
    flow: Flow
    store: Store
    effects: Effects  # those of the innermost step
    prefix: str  # what the paths of steps that start here begin with
    workspace: Path
    isolation: Isolation = Isolation()
    keep: tuple[str, ...] = ()  # globs of the files that a job here brings back
    pin: ProviderSpec | None = None
    secrets: frozenset[str] = frozenset()  # those listed by this flow and the flows around it
    role: Role | None = None  # the kind of verdict that the last step here must give
    judged: bool = False  # anywhere inside a check, so that failures become feedback
    strict: bool = False  # `defaults: {on_failure: continue}` does not apply here
    may_pause: bool = True  # false in a `finally` that a resume would restart
    rejection: Rejection = Rejection()  # what rejecting a gate here will do
    proposes: bool = False  # in a climb's `propose`
    evaluates: bool = False  # in a climb's `evaluate` or `holdout`
    climbed: frozenset[Path] = frozenset()  # the skills that the climbs around it may rewrite
    is_protected: bool = False  # inside a step that has `protect`
    retried: str | None = None  # the outermost retry_loop around it that is past its first attempt
    redone: tuple[str, str] | None = None  # this prefix, and that of the proposal that it fixes
    prompt_notes: tuple[str, ...] = ()  # appended to the task of every agent here
    tools: tuple[Tool, ...] = ()  # added to those of every agent here that has any

    @property
    def path(self) -> str:
        return self.effects.step

    @property
    def step_id(self) -> str:
        return self._state.started.id

    @property
    def environments(self) -> Environments:
        return self.run.environments_with(self.secrets)

    @property
    def tracker(self) -> Tracker | None:
        """Takes snapshots of the files here. A worktree's changes are recorded when merged."""
        return None if self.isolation.worktrees else self.run.tracker

    def changing_files(self) -> AbstractAsyncContextManager[object]:
        """Attribute the file changes made inside this context to this step."""
        if self.is_protected:
            from saage.workspace.protection import at_work

            return at_work(self.effects, self.tracker)
        return self.tracker.changing(self.effects) if self.tracker else nullcontext()

    def warn(self, text: str) -> None:
        step_id = self.step_id
        self.effects.recorder.warn(f"{step_id}: {text}" if step_id else text, self.path)

    # Reading the store

    def render(self, text: str) -> str:
        return templates.render(text, self.store, self.warn)

    def value(self, written: Any) -> Any:
        return templates.render_value(written, self.store, self.warn)

    def texts(self, written: Iterable[str]) -> list[str]:
        """Render a list of templates. A list result is flattened, and an empty one is dropped."""
        values = (each if isinstance(each, list) else [each] for each in map(self.value, written))
        return [str(value) for each in values for value in each if value not in (None, "")]

    def holds(self, condition: str) -> bool:
        return templates.holds(condition, self.store, self.warn)

    def number(self, key: str, written: float | str) -> float:
        value = self.value(written)
        value = number_or_text(value.strip()) if isinstance(value, str) else value
        if isinstance(value, bool) or not isinstance(value, (int, float)) or value != value:
            raise StepError("expression", f"{key} must be a number, but {written} gave {value!r}")
        return value

    def count(self, key: str, written: int | str, least: int = 0) -> int:
        value = self.number(key, written)
        if value < least or value % 1 != 0:
            message = f"{key} must be a whole number, {least} or more, but {written} gave {value!r}"
            raise StepError("expression", message)
        return int(value)

    def duration(self, key: str, written: float | str) -> float:
        try:
            return seconds(self.value(written))
        except ValueError as error:
            raise StepError("expression", f"{key}: {error}") from None

    # Scopes for the steps inside

    def layered(self, **provided: Any) -> Scope:
        return replace(self, store=Store(self.store, provided))

    def iteration(self, number: int, total: int | None = None) -> Scope:
        """The scope of one iteration of a loop. It writes to the loop's own layer."""
        if number > self.iterations_begun:
            self.effects.recorder.append(Progress(path=self.path, iteration=number, total=total))
        self.store.provided = {**self.store.provided, "iteration": number}
        return replace(self, prefix=f"{self.path}[{number}]")

    def asked_for(self, role: Role | None) -> Scope:
        """The scope of a `check` or a `status`. With None, of a body that gives no verdict."""
        if role is None:
            return replace(self, role=None)
        judged, rejection = self.judged or role == "check", self.rejection.judged()
        return replace(self, role=role, strict=True, judged=judged, rejection=rejection)

    def segment(
        self, name: str, number: int, first: BaseStep, siblings: Iterable[BaseStep] = ()
    ) -> str:
        """An engine-made prefix, such as `rework[1]`, for work that starts with the step `first`.

        If a sibling step has the id `name`, that would collide with one of its iterations or items.
        It is then `rework:1`, because no id has a colon. `siblings` are steps that may start later.
        """
        named = paths.join(self.prefix, name)
        plain = f"{named}[{number}]"
        if not (self.started(named) or any(step.id == name for step in siblings)):
            return plain
        begun = self.started(paths.join(plain, first.id))  # by 0.1.0, which had only this form
        return plain if begun and begun.type == first.type else f"{named}:{number}"

    # How long effects stay valid

    def this_try(self, name: str = "try") -> Effects:
        """The place for effects that must be repeated after a resume reopens the step."""
        return self.effects.at(f"{name}[{self.try_number}]")

    def latest_try(self, name: str, part: str = "") -> Effects:
        """Like `this_try`, or `part` of it, for the latest try that recorded something there."""
        places = [self.effects.at(f"{name}[{n}]").at(part) for n in range(self.try_number, -1, -1)]
        return next((at for at in places if at.part in self._state.effects), places[0])

    async def while_unchanged(
        self, effects: Effects, kind: Kind[T], value: T, outdated: Callable[[T], list[str] | None]
    ) -> T:
        """Record an input that steps depend on, and return the value to use.

        If one is already recorded, `outdated` is called with it and returns None to keep it.
        Otherwise `value` replaces it, and the returned steps restart. They may include this step.
        """
        recorded = effects.recorded(kind)
        if recorded is not None:
            if (stale := outdated(recorded)) is None:
                return recorded
            started = self._state.started
            await retire(effects.recorder, Retired(steps=tuple(stale)))
            if self.path in stale:
                effects.recorder.append(started)
        return effects.record(kind, value)

    def allowance(self, size: int, of: Kind[int] | None = None) -> Allowance:
        """An allowance of loop iterations or, with `of`, of the calls to `spend` for that kind."""
        state = self._state
        if of is None:
            return Allowance(state.spent_iterations, size)
        earlier = (effect for line, effect in state.effects.values() if line < state.reopened_on)
        return Allowance(sum(effect.kind == of for effect in earlier), size)

    def spend(self, kind: Kind[int], on: Effects) -> None:
        """Charge the work at `on` to this try's allowance, unless an earlier try paid for it."""
        on.at(kind.tag).remember(kind, self.try_number)

    def time_limit(self, seconds: float) -> TimeLimit:
        """The limit starts again if the step fails and is resumed."""
        return TimeLimit(self.path, seconds, self._state.clock_from)

    # What is recorded

    def started(self, path: str) -> StepStarted | None:
        state = self._history.steps.get(path)
        return state.started if state else None

    def finished(self, path: str) -> StepFinished | None:
        state = self._history.steps.get(path)
        return state.finished if state else None

    def has_begun_pass(self, number: int) -> bool:
        """Whether any work was done in an iteration. A step that only started does not count."""
        if number < self.iterations_begun or number <= self._state.reopened_in:
            return True
        prefix = f"{self.path}[{number}]"
        inside = [state for p, state in self._history.steps.items() if paths.within(p, prefix)]
        if inside and all(state.finished for state in inside):
            return True
        ran = (state.finished and state.finished.status != "skipped" for state in inside)
        return any(ran) or any(state.has_acted or state.usage for state in inside)

    def previous_attempt(self) -> StepFinished | None:
        """This step's last run in earlier attempts at the same work."""
        if self.redone and self.path == paths.join(self.redone[0], self.step_id):
            return self.finished(paths.join(self.redone[1], self.step_id))
        if (loop := self.retried) is None:
            return None
        steps, own = self._history.steps, paths.without_indexes(self.path[len(loop) :])
        between = (p for p in paths.enclosing(self.path) if p in steps and paths.within(p, loop))
        if any(steps[path].started.type in _OTHER_WORK_EACH_TIME for path in between):
            return None
        for path in takewhile(loop.__ne__, reversed(steps)):
            is_same = paths.within(path, loop) and paths.without_indexes(path[len(loop) :]) == own
            if is_same and (record := steps[path].finished) and record.status != "skipped":
                return record
        return None

    def restore(self, writes: Mapping[str, Any], runs: Mapping[str, str]) -> None:
        """Copy in what steps elsewhere wrote. `runs` has their paths, by id."""
        self.store.names.update(writes)
        self.store.latest.update({id_: self._history.finished(p) for id_, p in runs.items()})

    def announce_items(self, total: int) -> None:
        progress = self._state.progress
        if progress is None or progress.total != total:
            self.effects.recorder.append(Progress(path=self.path, total=total))

    @property
    def iterations_begun(self) -> int:
        progress = self._state.progress
        return (progress and progress.iteration) or 0

    # Numbers for making unique names of folders and records

    @property
    def try_number(self) -> int:
        return self._state.reopenings

    @property
    def start_line(self) -> int:
        return self._state.line

    @property
    def last_line(self) -> int:
        return self._history.lines

    @property
    def _history(self) -> History:
        return self.effects.recorder.history

    @property
    def _state(self) -> StepState:
        return self._history.steps[self.effects.step]
