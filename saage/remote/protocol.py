"""What this machine asks of a box, and what it hears back. Both ends run the same code."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from saage.runs.run_info import RunInfo

Action = Literal["run", "resume", "answer", "cancel"]

TAIL_BYTES = 4096
IDLE_SECONDS = 30 * 60.0
OVER = ("completed", "failed", "cancelled")


class Job(Struct, frozen=True):
    """A run on one box. It holds no secret. Paths are relative to the run's files there."""

    run_id: str
    stint: str  # new each time that the run is put on a box
    workspace: str
    repository: str | None
    artifacts: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # further globs that are mirrored whatever their size
    setup: str | None = None
    hourly_usd: float = 0.0
    ends_instance: str | None = None  # the cloud machine to terminate when the run is safe
    idle_seconds: float = IDLE_SECONDS  # how long that waits, unless the run completed or failed


class Secrets(Struct, frozen=True):
    """Sent anew for every start, and held only in the memory of the box's process."""

    environment: dict[str, str] = {}
    key_names: tuple[str, ...] = ()  # those of its variables that no command may see
    masked: tuple[str, ...] = ()
    config: str = "{}"  # may hold an MCP server's token, so its file lasts only until it is read
    storage: dict[str, str] = {}


class Request(Struct, frozen=True, tag=True):
    pass


class RunRequest(Request, frozen=True):
    job: Job


class StartWatchdog(RunRequest, frozen=True):
    """Sent to a rented box before all else of a start, so that a refused one is covered too."""

    environment: dict[str, str] = {}  # what the output of a command must be masked with
    storage: dict[str, str] = {}
    cloud_key: str | None = None  # with it, the box terminates itself
    cloud_url: str | None = None


class Push(RunRequest, frozen=True):
    """A tar follows. The answer is the time, in ns, after which a file counts as changed."""

    git: dict[str, str] = {}  # the repository's settings


class Restore(RunRequest, frozen=True):
    """A manifest follows, and then the objects that the box asks for."""


class Order(RunRequest, frozen=True):
    """Start an engine. Answered once it has the run, or has done what was asked."""

    action: Action
    secrets: Secrets
    options: dict[str, Any] = {}  # as the function in saage.api takes them
    sets_up_again: bool = False


class Look(RunRequest, frozen=True):
    """Answered with a `Standing`, then the ledger's new bytes, then the kept logs asked for."""

    size: int
    tail: str  # a digest of the copy's end, which shows whether it is a prefix
    logs: dict[str, int] | None = None  # the sizes of those already here; None wants none


class Wait(RunRequest, frozen=True):
    """Answered within a second, with whether the run has stopped."""

    or_gate: bool  # a live run also counts, once a gate of its needs an answer


class Watch(RunRequest, frozen=True):
    step: str | None
    follow: bool
    environment: dict[str, str]  # what a running command's output must be masked with
    after: Any = None  # the last `Told.bookmark`, on a connection that is made again


class Told(Struct, frozen=True, array_like=True):
    """An entry of a run's log. One with neither field ends it."""

    line: tuple[str, str, str | None] | None = None
    output: tuple[str, str, str] | None = None
    bookmark: Any = None  # a `Bookmark`, or a number of characters of the set-up's log


class Fetch(RunRequest, frozen=True):
    """Answered with a manifest, then with objects for as long as more are asked for."""

    whole: bool = False  # with all files that the run made, however large
    # Given after a `Reserve`, for a run that is to go on elsewhere: the checkpoint is first brought
    # up to all finished work, whose output is masked with this.
    environment: dict[str, str] | None = None


class Survey(Request, frozen=True):
    pass


class Reserve(Request, frozen=True):
    """No run starts until this connection ends. Answered with whether the box is due to end."""


class Terminated(Request, frozen=True):
    """No run starts on the box ever again."""


class Discard(Request, frozen=True):
    run_ids: tuple[str, ...]
    installs: bool = False  # also those of saage that nothing uses


class Shutdown(Struct, frozen=True):
    """When a box ends that has a run with `--terminate`."""

    idle_seconds: float
    seconds_left: float | None  # None while anything is at work
    is_automatic: bool  # else it takes a fetch
    problem: str = ""

    @property
    def is_due(self) -> bool:
        return self.seconds_left == 0


class Standing(Struct, frozen=True):
    run_id: str
    stint: str
    info: RunInfo | None  # None until the run has begun
    is_live: bool
    is_safe: bool  # it is over, and its results are elsewhere
    ledger_size: int
    checkpoint_at: float | None = None
    mirrored_at: float | None = None
    problem: str = ""
    shutdown: Shutdown | None = None  # only in the answer to a `Look`

    @property
    def status(self) -> str:
        if self.info is not None and not (self.is_live and self.info.status == "interrupted"):
            return self.info.status
        return "preparing" if self.is_live else "not started"

    @property
    def is_busy(self) -> bool:
        return self.status in ("running", "preparing") or bool(
            self.info and self.info.commands_running
        )

    @property
    def needs_box(self) -> bool:
        return not self.is_safe and (self.is_live or self.info is not None)


AnyRequest = (
    StartWatchdog
    | Push
    | Restore
    | Order
    | Look
    | Wait
    | Watch
    | Fetch
    | Survey
    | Reserve
    | Terminated
    | Discard
)
