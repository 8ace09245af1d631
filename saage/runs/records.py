"""The lines of a ledger. These types are the stored format: a change needs a new FORMAT."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from msgspec import UNSET, Raw, Struct, field

from saage.config import ProviderSpec
from saage.runs import paths
from saage.runs.messages import Usage
from saage.spec.flow import Budget, Flow

FORMAT = 1

RunStatus = Literal["running", "waiting", "completed", "failed", "interrupted", "cancelled"]
StepStatus = Literal["ok", "failed", "skipped"]
Mode = Literal["plan", "edit", "full"]


class Failure(Struct, frozen=True, omit_defaults=True):
    kind: str
    step: str
    message: str
    # `defaults: {on_failure: continue}` does not cover it, at any depth.
    never_tolerated: bool = field(default=False, name="firm")
    web: str = ""  # its message for a page, where that has other advice than a terminal's

    def as_json(self) -> dict[str, str]:
        return {"kind": self.kind, "step": self.step, "message": self.message}


class Origin(Struct, frozen=True, omit_defaults=True):
    """The user's workspace, for a run started with `--worktree`."""

    workspace: str
    top: str  # of the workspace's repository, or else the workspace
    own_from: int  # the first snapshot that was taken in a worktree
    links: dict[str, str] = {}  # by path in the workspace: what is linked instead of copied


class Fork(Struct, frozen=True, omit_defaults=True):
    """What a fork inherited from the original run."""

    runs: tuple[str, ...]  # that run, the one that it was forked from, and so on
    place: str
    snapshots: tuple[int, ...]  # how many there were at this fork, and at each earlier one
    usage: Usage  # not counted in the fork's own usage
    clock: float


class Settings(Struct, frozen=True, omit_defaults=True):
    """The options that a run was started with. They carry over to every resume."""

    workspace: str
    venv: str
    provider: ProviderSpec = ProviderSpec()
    script: str | None = None
    config: str | None = None
    budget: Budget = Budget()  # from flags; overrides the flow's
    mode: Mode | None = None  # None: each flow's default
    own_provider: bool = False  # a Python caller passed in a provider object
    found: dict[str, dict[str, str]] | None = None  # where the files that the flow names are
    origin: Origin | None = None  # set if `workspace` is in the run's own worktree

    def mode_of(self, flow: Flow) -> Mode:
        return self.mode or flow.default_mode


class BaseRecord(Struct, kw_only=True, omit_defaults=True, tag_field="t"):
    at: float = 0.0  # Unix time
    clock: float = 0.0  # seconds for which the run's engines have been alive

    value_fields: ClassVar[tuple[str, ...]] = ()  # those that hold store values


class RunCreated(BaseRecord, kw_only=True, tag="created"):
    """The first line; short, so that listing runs is quick."""

    format: int
    version: str
    run_id: str
    flow: str
    flow_path: str | None  # None for a flow given as a dict
    flow_dir: str
    fork: Fork | None = None
    started_in: str | None = None  # the current folder of whoever started it

    @property
    def own_from(self) -> float:
        """When, by its clock, the run's own work began."""
        return self.fork.clock if self.fork else 0.0


class RunOpened(BaseRecord, kw_only=True, tag="opened"):
    """An engine started or resumed the run."""

    host: str
    pid: int
    settings: Settings
    definition: dict[str, str]  # file: SHA-256
    given: dict[str, Any] = {}
    knobs: dict[str, Any] = {}
    models: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    masked: dict[str, str] = {}  # variable: the check value of its secret, salted with the run's id
    outlived: dict[str, float] = {}  # by command: how many seconds it ran with no engine
    hourly_usd: float = 0.0  # what this engine's machine costs

    value_fields = ("given", "knobs")


class StepStarted(BaseRecord, kw_only=True, tag="started"):
    path: str
    id: str
    type: str
    needs: tuple[str, ...] | None = None  # None unless it runs in parallel with its siblings


class StepFinished(BaseRecord, kw_only=True, tag="finished"):
    """All that a step leaves behind. A finished step replays from this, not its effects."""

    path: str = ""
    id: str = ""
    status: StepStatus = "ok"
    seconds: float = 0.0
    result: Any = UNSET
    result_of: str | None = None  # the step whose result this one shares
    writes: dict[str, Any] = {}
    inner: dict[str, str] = {}  # id: path of its latest run inside this step
    metrics: dict[str, Any] = {}
    verdict: str | None = None
    passes: bool = False  # as a check
    feedback: str = ""
    failure: Failure | None = None
    tolerated: bool = False
    tolerated_failures: tuple[Failure, ...] = field(default=(), name="receipts")
    causes: tuple[str, ...] = ()  # the steps to run again when this failed one is resumed
    changes: dict[str, Any] | None = None  # its large writes and result; see large_values.py

    value_fields = ("result", "writes", "metrics", "changes")

    @property
    def stops(self) -> bool:
        return self.failure is not None and not self.tolerated

    @property
    def step_metrics(self) -> dict[str, Any]:
        return {"status": self.status, "wall_seconds": self.seconds, **self.metrics}


class EffectRecord(BaseRecord, kw_only=True):
    step: str
    part: str = ""  # its place within the step, such as `turn[4]/tool[0]`

    @property
    def path(self) -> str:
        return paths.join(self.step, self.part)


class Intent(EffectRecord, kw_only=True, tag="intent"):
    """Made durable before the outside world is touched."""

    kind: str
    value: Raw
    if_rejected: str = ""  # of a gate: what rejecting it will do, where that is known
    has_changes: bool = False  # of a question: whether the run had changed files by then


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A file in the run's logs that belongs to a tool's result. A fork finds it by these keys."""

    log: str
    size: int
    pixels: int = 0  # if it is an image


class Effect(EffectRecord, kw_only=True, tag="effect"):
    kind: str
    value: Raw
    usage: Usage | None = None
    is_error: bool | None = None  # of a tool call; read it with `effect_kinds.is_failed_call`
    attached: tuple[Attachment, ...] = ()


class Abandoned(EffectRecord, kw_only=True, tag="abandoned"):
    """The intent was dropped on purpose, so the effect may start again."""


class Retired(BaseRecord, kw_only=True, tag="retired"):
    """Marks steps to be run again."""

    steps: tuple[str, ...] = ()  # forgotten, with all inside them
    reopened: tuple[str, ...] = ()  # no longer finished; what is inside them stays
    since: int | None = None  # a rewind: reopened steps also lose their effects from this line on
    then: Effect | None = None  # recorded in the same line, so that both apply or neither does


class Notice(BaseRecord, kw_only=True, tag="notice"):
    path: str = ""
    text: str
    warning: bool = True
    cancels: bool = False  # the run is stopping, which may take as long as its `finally`


class Progress(BaseRecord, kw_only=True, tag="progress"):
    """A loop starts an iteration, or a `for_each` reports how many items it has."""

    path: str
    iteration: int | None = None
    total: int | None = None


class RunEnded(BaseRecord, kw_only=True, tag="ended"):
    status: RunStatus
    error: Failure | None = None
    position: str = ""
    usage: Usage = Usage()
    files: tuple[str, ...] = ()  # written in the workspace since the run began
    more_files: bool = False
    deleted: tuple[str, ...] | None = None  # None unless the run has snapshots
    tolerated: int = 0  # how many failures were tolerated


Record = (
    RunCreated
    | RunOpened
    | StepStarted
    | StepFinished
    | Intent
    | Effect
    | Abandoned
    | Retired
    | Notice
    | Progress
    | RunEnded
)
