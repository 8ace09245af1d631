"""The step types, as flow.yaml spells them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from saage.config import Frozen, ProviderSpec

Bound = int | str  # a whole number, or a template that gives one
Duration = float | str  # seconds, `15m`, or a template that gives either
Expression = str
Template = str


class Capture(Frozen, frozen=True):
    regex: str
    default: Any = ...  # `...` means that there is none, since null is a fine default


class Worktree(Frozen, frozen=True):
    link: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    rework: Bound = 0
    verify: tuple[Step, ...] = ()


class BaseStep(Frozen, frozen=True, kw_only=True, tag_field="type"):
    id: str
    description: str = ""
    when: Expression | None = None
    timeout: Duration | None = None
    on_failure: Literal["stop", "continue"] | None = None
    needs: tuple[str, ...] = ()
    worktree: Worktree | None = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def children(self) -> Iterator[Step]:
        """The steps written directly inside this one."""
        raise NotImplementedError


class Command(BaseStep, frozen=True, kw_only=True, tag="command"):
    run: Template
    env: dict[str, Template] = {}
    set: dict[str, Capture] = {}
    schema: dict[str, Any] | None = None
    measure_hw: bool = False
    gpus: Bound = 0


class Agent(BaseStep, frozen=True, kw_only=True, tag="agent"):
    skill: str | None = None
    prompt: Template | None = None
    set: dict[str, Capture] = {}
    schema: dict[str, Any] | None = None
    max_steps: Bound = 20
    tools: tuple[str, ...] | None = None
    protect: tuple[Template, ...] = ()
    skills: tuple[str, ...] = ()
    mcp: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()
    model: str | None = None
    provider: ProviderSpec | None = None
    template: bool = True


class RetryLoop(BaseStep, frozen=True, kw_only=True, tag="retry_loop"):
    action: tuple[Step, ...]
    check: tuple[Step, ...]
    max_iterations: Bound = 3


class PollingLoop(BaseStep, frozen=True, kw_only=True, tag="polling_loop"):
    poll: tuple[Step, ...]
    status: tuple[Step, ...] = ()
    interval_seconds: Duration = 30
    max_wait_seconds: Duration = 3600


class CountingLoop(BaseStep, frozen=True, kw_only=True, tag="counting_loop"):
    body: tuple[Step, ...]
    max_iterations: Bound = 10
    exit_when: Expression | None = None


class Sequence(BaseStep, frozen=True, kw_only=True, tag="sequence"):
    body: tuple[Step, ...]


class Parallel(BaseStep, frozen=True, kw_only=True, tag="parallel"):
    body: tuple[Step, ...]
    max_concurrency: Bound = 8


class ForEach(BaseStep, frozen=True, kw_only=True, tag="for_each", rename={"name": "as"}):
    over: Expression | list[Any]
    body: tuple[Step, ...]
    name: str = "item"
    max_concurrency: Bound | None = None
    max_failures: Bound = 0


class Assign(BaseStep, frozen=True, kw_only=True, tag="assign"):
    values: dict[str, Any]  # text is an expression; anything else is the value itself


class Gate(BaseStep, frozen=True, kw_only=True, tag="gate"):
    prompt: Template


class SubFlow(BaseStep, frozen=True, kw_only=True, tag="flow", rename={"knobs": "with"}):
    flow: str
    knobs: dict[str, Any] = {}


class HillClimb(BaseStep, frozen=True, kw_only=True, tag="hill_climb"):
    propose: tuple[Step, ...]
    evaluate: tuple[Step, ...]
    metric: str
    goal: Template = "max"
    max_iterations: Bound = 10
    candidates: Bound = 1
    target: float | Template | None = None
    patience: Bound | None = None
    repeats: Bound = 1
    min_delta: float | Template = 0
    protect: tuple[Template, ...] = ()
    link: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    holdout: tuple[Step, ...] = ()


Step = (
    Command
    | Agent
    | RetryLoop
    | PollingLoop
    | CountingLoop
    | Sequence
    | Parallel
    | ForEach
    | Assign
    | Gate
    | SubFlow
    | HillClimb
)
