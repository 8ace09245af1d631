"""What a step can see and reach where it stands. PocketFlow passes it round as `shared`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.engine.run_context import RunContext
from saage.engine.store import Store
from saage.errors import StepError
from saage.runs.effects import Effects
from saage.runs.history import History, StepState
from saage.runs.records import Progress, StepFinished
from saage.shell.environment import Environments
from saage.spec import templates
from saage.spec.flow import Flow
from saage.values import number_or_text, seconds

if TYPE_CHECKING:
    from saage.engine.worktrees.site import Site

Role = Literal["check", "status"]


class Scope(Struct):
    run: RunContext
    flow: Flow
    store: Store
    effects: Effects  # those of the innermost step
    outcome: StepFinished  # that step's record, as far as it is known
    prefix: str  # what the paths of steps that start here begin with
    workspace: Path
    variables: Mapping[str, str] = {}  # added to the environment of every command here
    site: Site | None = None  # inside a worktree: that worktree
    definition_copies: frozenset[Path] = frozenset()  # the flow's own files, in that worktree
    linked: tuple[Path, ...] = ()  # what that worktree shares with the workspace
    keep: tuple[str, ...] = ()  # globs of the files that a job here brings back
    pin: ProviderSpec | None = None
    secrets: frozenset[str] = frozenset()  # those listed by this flow and the flows round it
    trail: list[StepFinished] = []  # the steps of the current body that have finished
    role: Role | None = None  # whose verdict the last step here gives
    judged: bool = False  # anywhere under a check, so what goes wrong becomes feedback
    strict: bool = False  # `defaults: {on_failure: continue}` does not reach here
    may_park: bool = True  # not in a `finally` that a resume would begin afresh
    blocked: bool = False  # a step that this one needs has failed
    briefing: tuple[str, ...] = ()  # appended to the task of every agent here

    @property
    def history(self) -> History:
        return self.effects.recorder.history

    @property
    def state(self) -> StepState:
        return self.history.steps[self.effects.step]

    @property
    def environments(self) -> Environments:
        return self.run.environments_with(self.secrets)

    def warn(self, text: str) -> None:
        step_id = self.outcome.id
        self.effects.recorder.warn(f"{step_id}: {text}" if step_id else text, self.effects.step)

    def render(self, text: str) -> str:
        return templates.render(text, self.store, self.warn)

    def value(self, written: Any) -> Any:
        return templates.render_value(written, self.store, self.warn)

    def texts(self, written: Iterable[str]) -> list[str]:
        """A list of templates. One that gives a list stands for several, and a blank for none."""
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
            message = f"{key} must be a whole number from {least}, but {written} gave {value!r}"
            raise StepError("expression", message)
        return int(value)

    def duration(self, key: str, written: float | str) -> float:
        try:
            return seconds(self.value(written))
        except ValueError as error:
            raise StepError("expression", f"{key}: {error}") from None

    def layered(self, **provided: Any) -> Scope:
        return replace(self, store=Store(self.store, provided))

    def iteration(self, number: int, total: int | None = None) -> Scope:
        """The scope of one pass of a loop. It writes to the loop's own layer."""
        path, progress = self.effects.step, self.state.progress
        if progress is None or number > (progress.iteration or 0):
            self.effects.recorder.append(Progress(path=path, iteration=number, total=total))
        self.outcome.metrics["iterations"] = number
        self.store.provided = {**self.store.provided, "iteration": number}
        return replace(self, prefix=f"{path}[{number}]")

    def asked_for(self, role: Role | None) -> Scope:
        """The scope of a `check` or a `status`, or with None of a body that gives no verdict."""
        if role is None:
            return replace(self, role=None)
        return replace(self, role=role, strict=True, judged=self.judged or role == "check")
