"""The step types, as flow.yaml spells them.

Validation, the JSON Schema and the graph all come from these: a mark says what a key holds, and
a plain string describes it to editors.
"""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from saage.config import Frozen, ProviderSpec
from saage.config.field_types import REGEX
from saage.documents.parse_context import Mark
from saage.documents.shapes import record_of
from saage.spec import field_types
from saage.spec.field_types import FILLED, SHOWN, STEPS, TEMPLATE, at_least

Template = Annotated[str, TEMPLATE]
Bound = Annotated[
    int | str, field_types.number_or_template("a whole number"), at_least(0), TEMPLATE
]
Positive = Annotated[
    int | str, field_types.number_or_template("a whole number"), at_least(1), TEMPLATE
]
Number = Annotated[float | str, field_types.number_or_template("a number"), TEMPLATE]
Duration = Annotated[float | str, field_types.DURATION, TEMPLATE]  # seconds, `15m`, or a template
Timeout = Annotated[Duration, field_types.TIMEOUT]
Condition = Annotated[str | None, field_types.CONDITION, field_types.EXPRESSION]
Value = Annotated[Any, field_types.EXPRESSION]  # text is an expression; anything else is itself
Tools = Annotated[tuple[Annotated[str, field_types.TOOL], ...] | None, field_types.TOOLS]
Provider = Annotated[ProviderSpec | None, field_types.PROVIDER]
Protect = Annotated[tuple[Template, ...], "Globs of files that the step may not change."]
Link = Annotated[tuple[Template, ...], "Git-ignored folders to share with the workspace."]
Keep = Annotated[tuple[Template, ...], "Globs of git-ignored files to copy back."]
Schema = Annotated[
    dict[str, Any] | None, field_types.SCHEMA, "A JSON Schema that the result must match."
]


class Capture(Frozen, frozen=True):
    regex: Annotated[str, REGEX, "The last match wins; group 1 if there is one."]
    # `...` means that there is none, since null is a fine default.
    default: Annotated[Any, "The value when nothing matches."] = ...


Captures = Annotated[
    dict[str, Annotated[Capture, field_types.CAPTURE]],
    "name: regex. Writes the match to the store.",
]


class Worktree(Frozen, frozen=True):
    link: Link = ()
    keep: Keep = ()
    rework: Annotated[Bound, "How many times to rerun the step after a conflict."] = 0
    verify: Annotated[Steps, "Must pass on the merged result before it is applied."] = ()
    merge: Annotated[bool, "false discards the step's changes."] = True


class BaseStep(Frozen, frozen=True, kw_only=True, tag_field="type"):
    id: Annotated[str, field_types.ID, "Unique in the flow."]
    description: Annotated[str, "What the step is for."] = ""
    when: Annotated[Condition, "An expression; false skips the step."] = None
    timeout: Annotated[Timeout | None, "A time limit: seconds, or 90s, 15m or 2h."] = None
    on_failure: Annotated[
        Literal["stop", "continue"] | None, "Whether the flow continues if this step fails."
    ] = None
    needs: Annotated[tuple[str, ...], "In a parallel step: the siblings to wait for."] = ()
    worktree: Annotated[
        Worktree | None, field_types.WORKTREE, "Run the step in a separate git worktree."
    ] = None

    looped: ClassVar[tuple[str, ...]] = ()  # the keys whose steps run again and again

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def marked(self, mark: Mark) -> Iterator[tuple[str, Any]]:
        """The keys that carry `mark`, with their values."""
        return ((key, getattr(self, name)) for key, name in _marked(self.__class__, mark))

    def parts(self) -> dict[str, tuple[Step, ...]]:
        """The steps written directly inside this one, by their key."""
        parts = {key: steps for key, steps in self.marked(STEPS) if steps}
        if self.worktree and self.worktree.verify:
            parts["verify"] = (*parts.get("verify", ()), *self.worktree.verify)
        return parts

    def children(self) -> Iterator[Step]:
        """The steps written directly inside this one."""
        return (step for steps in self.parts().values() for step in steps)

    def writes(self) -> Collection[str]:
        """The names that this step itself writes to the store."""
        return ()

    def shares_writes(self) -> bool:
        """Whether what its children write is seen after it."""
        return True

    def local_names(self, key: str) -> Collection[str]:
        """The names that only what is written under `key` can read."""
        return ("iteration",) if key in self.looped else ()


class Command(BaseStep, frozen=True, kw_only=True, tag="command"):
    """Runs a shell command in the workspace."""

    run: Annotated[
        str, FILLED, field_types.COMMAND, SHOWN, "A bash command. {{ values }} are quoted for you."
    ]
    env: Annotated[dict[str, Template], "Variables added to its environment."] = {}
    set: Captures = {}
    schema: Schema = None
    measure_hw: Annotated[bool, "Record GPU and CPU load in step_metrics."] = False
    gpus: Annotated[Bound, "Wait for this many free GPUs."] = 0
    runs_on: Annotated[Template | None, SHOWN, "An executor from the config: Slurm or Ray."] = None

    def writes(self) -> Collection[str]:
        return self.set


class Acp(Frozen, frozen=True):
    acp: Annotated[tuple[str, ...], FILLED, "The command, and its arguments, of an ACP program."]


Uses = Annotated[
    Literal["claude", "codex"] | Acp | None, SHOWN, "An external coding agent that runs the step."
]


class Member(Frozen, frozen=True):
    """An agent of a step's team."""

    skill: Annotated[str | None, FILLED, "Its instructions and tools."] = None
    name: Annotated[str, "What the others call it; by default its skill's name."] = ""
    description: Annotated[str, "What it is good for; by default its skill's description."] = ""
    model: Annotated[str | None, "Its model; by default the step's."] = None
    provider: Annotated[Provider, "Its provider; by default the step's."] = None
    uses: Uses = None


Members = tuple[Annotated[Member, field_types.MEMBER], ...]


class Agent(BaseStep, frozen=True, kw_only=True, tag="agent"):
    """Gives a task to a model with tools."""

    skill: Annotated[str | None, FILLED, SHOWN, "A skill's folder or name."] = None
    prompt: Annotated[str | None, TEMPLATE, "The task; by default the skill's description."] = None
    set: Captures = {}
    schema: Schema = None
    max_steps: Annotated[Positive, "Maximum number of model calls."] = 100
    continues: Annotated[
        str | None, FILLED, SHOWN, "The agent step whose conversation to continue."
    ] = None
    fresh: Annotated[bool, "In a retry_loop: start a new conversation for each attempt."] = False
    tools: Annotated[Tools, "The tools it may call; can only narrow its skill's."] = None
    protect: Protect = ()
    skills: Annotated[tuple[str, ...], "More skills that it can load when needed."] = ()
    mcp: Annotated[tuple[str, ...], "MCP servers whose tools it gets."] = ()
    agents: Annotated[Members, "Agents that it may delegate to, consult or hand off to."] = ()
    team: Annotated[
        str | None,
        FILLED,
        field_types.EXPRESSION,
        "An expression over knobs that gives more agents.",
    ] = None
    member: Annotated[Template | None, SHOWN, "The team member that runs the step."] = None
    max_hand_offs: Annotated[Bound, "Maximum number of hand-offs between agents."] = 3
    model: Annotated[str | None, SHOWN, "The model for this step."] = None
    provider: Annotated[Provider, "The provider for this step."] = None
    uses: Annotated[Uses, field_types.KNOB] = None
    template: Annotated[bool | None, "Whether the skill's text is a template."] = None
    instructions: Annotated[bool, "false leaves out the project's AGENTS.md or CLAUDE.md."] = True

    def writes(self) -> Collection[str]:
        return self.set


class RetryLoop(BaseStep, frozen=True, kw_only=True, tag="retry_loop"):
    """Runs the action, then the check, until the check passes."""

    action: Annotated[Steps, FILLED, "The work. Its agents are shown why the last check failed."]
    check: Annotated[Steps, FILLED, "Decides whether the work is done."]
    max_iterations: Annotated[Positive, SHOWN, "Maximum number of attempts."] = 3
    fresh: Annotated[bool, "Agents start a new conversation for each attempt."] = False
    stop_on_failure: Annotated[
        bool, "Only a `fail` verdict or a rejection with a note starts another attempt."
    ] = False

    looped: ClassVar[tuple[str, ...]] = ("action", "check")


class PollingLoop(BaseStep, frozen=True, kw_only=True, tag="polling_loop"):
    """Polls until a job is complete or failed."""

    poll: Annotated[Steps, FILLED, "Checks on the job."]
    status: Annotated[Steps, "Prints ACTION: running, complete or failed. Default: poll."] = ()
    interval_seconds: Annotated[Duration, SHOWN, "The wait between polls."] = 30
    max_wait_seconds: Annotated[Duration, SHOWN, "A time limit for the whole loop."] = 3600

    looped: ClassVar[tuple[str, ...]] = ("poll", "status")


class CountingLoop(BaseStep, frozen=True, kw_only=True, tag="counting_loop"):
    """Repeats its body until exit_when is true or max_iterations is reached."""

    body: Annotated[Steps, FILLED, "The steps to repeat."]
    max_iterations: Annotated[
        Bound, SHOWN, "Maximum number of iterations. Reaching it is not a failure."
    ] = 10
    exit_when: Annotated[Condition, SHOWN, "An expression, tested after each iteration."] = None

    looped: ClassVar[tuple[str, ...]] = ("body",)

    def local_names(self, key: str) -> Collection[str]:
        return ("iteration",) if key in ("body", "exit_when") else ()


class Chat(BaseStep, frozen=True, kw_only=True, tag="chat"):
    """A conversation: its agent answers each of a person's messages, until the person ends it."""

    agent: Annotated[Steps, FILLED, "The one agent step that answers."]
    prompt: Annotated[Template, "The first message. Without it, the chat waits for one."] = ""
    about: Annotated[Template, "The id of a run whose report the agent can read."] = ""

    looped: ClassVar[tuple[str, ...]] = ("agent",)


class Sequence(BaseStep, frozen=True, kw_only=True, tag="sequence"):
    """Runs steps in order."""

    body: Annotated[Steps, FILLED, "The steps."]


class Parallel(BaseStep, frozen=True, kw_only=True, tag="parallel"):
    """Runs steps at the same time. A step waits for those listed in its needs."""

    body: Annotated[Steps, FILLED, "The branches."]
    max_concurrency: Annotated[Positive, SHOWN, "Maximum number of branches running at once."] = 8


class ForEach(BaseStep, frozen=True, kw_only=True, tag="for_each", rename={"name": "as"}):
    """Runs its body for each item, with a private store."""

    over: Annotated[
        str | list[Any],
        field_types.ITEMS,
        field_types.EXPRESSION,
        SHOWN,
        "A list, or an expression for one.",
    ]
    body: Annotated[Steps, FILLED, "The steps for one item."]
    name: Annotated[str, field_types.NAME, "The item's name in the store."] = "item"
    max_concurrency: Annotated[
        Positive | None, SHOWN, "Maximum items at once. Default: 1, or 8 with worktree."
    ] = None
    max_failures: Annotated[Bound, "How many items may fail."] = 0
    keep_going: Annotated[Bound, "Keep starting items until more than this many have failed."] = 0

    looped: ClassVar[tuple[str, ...]] = ("body",)

    def shares_writes(self) -> bool:
        return False

    def local_names(self, key: str) -> Collection[str]:
        return (self.name, "index") if key in ("body", "verify", "keep") else ()


class Assign(BaseStep, frozen=True, kw_only=True, tag="assign"):
    """Writes values to the store."""

    values: Annotated[dict[str, Value], SHOWN, "The values to write, as name: expression."]

    def writes(self) -> Collection[str]:
        return self.values


class Gate(BaseStep, frozen=True, kw_only=True, tag="gate"):
    """Waits for a person to approve or reject."""

    prompt: Annotated[Template, SHOWN, "The question."]


class Commit(BaseStep, frozen=True, kw_only=True, tag="commit"):
    """Commits what the run has changed since its last commit, and none of your own work."""

    message: Annotated[Template, FILLED, SHOWN, "The commit's message."]
    paths: Annotated[tuple[Template, ...], "Globs of the files to commit; by default all."] = ()


class SubFlow(BaseStep, frozen=True, kw_only=True, tag="flow", rename={"knobs": "with"}):
    """Runs another flow with its own store."""

    flow: Annotated[str, FILLED, SHOWN, "A path from this flow's folder, or a flow's name."]
    knobs: Annotated[dict[str, Annotated[Any, TEMPLATE]], "Its knobs, as templates."] = {}


class HillClimb(BaseStep, frozen=True, kw_only=True, tag="hill_climb"):
    """Proposes changes and keeps those that improve a metric."""

    propose: Annotated[Steps, FILLED, "Edits files, given the experiments so far."]
    evaluate: Annotated[Steps, FILLED, "Sets the metric."]
    metric: Annotated[str, FILLED, SHOWN, "The name that evaluate sets."]
    goal: Annotated[Template, field_types.GOAL, SHOWN, "max or min."] = "max"
    max_iterations: Annotated[
        Bound | None, SHOWN, "Maximum rounds. Default: 10, or no limit with a duration."
    ] = None
    candidates: Annotated[Positive, SHOWN, "How many experiments run at once, and per round."] = 1
    duration: Annotated[Timeout | None, SHOWN, "Stop after this long, such as 8h."] = None
    target: Annotated[Number | None, SHOWN, "Stop at this score."] = None
    patience: Annotated[Positive | None, "Stop after this many rounds without a gain."] = None
    repeats: Annotated[
        Positive, "How many times to evaluate the baseline and a possible winner."
    ] = 1
    min_delta: Annotated[Number, at_least(0), "A gain must exceed this."] = 0
    explore: Annotated[
        Number,
        at_least(0),
        "When gains stop, the share of experiments that start from a runner-up: 0 to 1.",
    ] = 0.5
    max_concurrency: Annotated[
        Positive | None, "Maximum evaluations at once. Default: as many as fit the machine."
    ] = None
    protect: Protect = ()
    link: Link = ()
    writable: Annotated[tuple[Template, ...], "Linked paths that experiments may change."] = ()
    hide: Annotated[tuple[Template, ...], "Paths that only the holdout can read."] = ()
    keep: Keep = ()
    rewrite: Annotated[
        tuple[str, ...] | None, "The skills of evaluate that candidates may rewrite."
    ] = None
    verify: Annotated[Steps, "Must pass before a gain is kept."] = ()
    holdout: Annotated[Steps, "Runs once, on the winner; no proposer sees it."] = ()

    looped: ClassVar[tuple[str, ...]] = ("propose", "evaluate", "verify")

    def local_names(self, key: str) -> Collection[str]:
        is_inside = key in (*self.looped, "holdout")
        return ("iteration", "repeat", "experiment") if is_inside else ()


Step = (
    Command
    | Agent
    | RetryLoop
    | PollingLoop
    | CountingLoop
    | Chat
    | Sequence
    | Parallel
    | ForEach
    | Assign
    | Gate
    | Commit
    | SubFlow
    | HillClimb
)
Steps = Annotated[tuple[Step, ...], STEPS]


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """These steps and all inside them, depth first."""
    for step in steps:
        yield step
        yield from walk(step.children())


def shared_writes(steps: Iterable[Step]) -> Iterator[str]:
    """The names that these steps can leave in the store that they run on."""
    for step in steps:
        yield from step.writes()
        if step.shares_writes():
            yield from shared_writes(step.children())


@cache
def _marked(step_type: type[BaseStep], mark: Mark) -> tuple[tuple[str, str], ...]:
    fields = record_of(step_type).fields
    return tuple((key, field.name) for key, field in fields.items() if mark in field.marks)
