"""How this machine and a box talk: the frames on an ssh connection, and the messages in them.

Both ends run the same code, so a message may change freely. `Placement` is also stored.
"""

from __future__ import annotations

import io
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from saage.errors import UsageError
from saage.runs.run_list import RunInfo
from saage.runs.undo_options import UndoOptions

T = TypeVar("T")
Say = Callable[[str], object]

# The bootstrap script cannot import this module, and writes the same frames itself.
_HEADER = struct.Struct("!cI")
_KINDS = _VALUE, _BYTES, _SAY, _ERROR, _MISSING = b"v", b"b", b"s", b"e", b"m"
_GARBLED = "something on the remote machine, such as a login script, garbles replies"
BLOCK = 256 * 1024

Action = Literal["run", "resume", "answer", "say", "finish", "cancel"]

TAIL_BYTES = 4096
IDLE_SECONDS = 30 * 60.0
OVER = ("completed", "failed", "cancelled")


class Unreachable(UsageError):
    """The box could not be reached, the connection was lost, or the box has lost the run."""


class Gone(Unreachable):
    """Trying again will not help."""


def packed(error: Exception) -> bytes:
    """Serialize an error: its text, a NUL, then its web wording and fields as JSON."""
    parts = f"\0{json.dumps([error.web, error.fields])}" if isinstance(error, UsageError) else ""
    return f"{error}{parts}".encode(errors="replace")


def unpacked(payload: bytes) -> UsageError:
    text = payload.decode(errors="replace")
    with suppress(ValueError, TypeError):
        cli, parts = text.rsplit("\0", 1)
        web, fields = json.loads(parts)
        error = UsageError(cli=cli, web=web)
        error.fields = dict(fields)
        return error
    return UsageError(text)


class Connection:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], on_say: Say = print) -> None:
        self._reader, self._writer, self._on_say = reader, writer, on_say

    def send(self, value: object) -> None:
        try:
            self._write(_VALUE, msgspec.json.encode(value))
        except UnicodeEncodeError as error:
            raise UsageError(f"{error.object[:100]!a} is not valid text") from None

    def say(self, text: str) -> None:
        """Progress, for the person at the other end."""
        self._write(_SAY, text.encode(errors="replace"))

    def refuse(self, error: Exception, *, is_missing: bool = False) -> None:
        """Makes the other end's next read raise `UsageError`."""
        self._write(_MISSING if is_missing else _ERROR, packed(error))

    def send_bytes(self, data: bytes) -> None:
        self._write(_BYTES, data)

    def receive(self, type_: type[T]) -> T:
        try:
            return msgspec.json.decode(self.receive_bytes(), type=type_)
        except msgspec.DecodeError:
            raise Unreachable(_GARBLED) from None

    def ask(self, request: object, reply_type: type[T]) -> T:
        self.send(request)
        return self.receive(reply_type)

    def call(self, request: object) -> None:
        """Send a request, and wait until it has been carried out."""
        self.ask(request, object)

    def list_runs(self) -> list[RunState]:
        return self.ask(ListRuns(), list[RunState])

    def receive_bytes(self, *, skip_stream: bool = False) -> bytes:
        """`skip_stream` drops the rest of a transfer that was refused half-way."""
        while True:
            kind, size = _HEADER.unpack(self._read(_HEADER.size))
            if kind not in _KINDS:
                raise Unreachable(_GARBLED)
            payload = self._read(size)
            if kind in (_ERROR, _MISSING):
                raise (UsageError if kind == _ERROR else Gone).of(unpacked(payload))
            if kind == _SAY:
                self._on_say(payload.decode(errors="replace"))
            elif not (skip_stream and kind == _BYTES):
                return payload

    def send_stream(self, blocks: Iterable[bytes]) -> None:
        for block in blocks:
            self.send_bytes(block)
        self.send_bytes(b"")

    def receive_stream(self) -> Iterator[bytes]:
        """What `send_stream` or a `StreamWriter` sends. Raises if it is cut short."""
        return iter(self.receive_bytes, b"")

    def close(self) -> None:
        for pipe in (self._writer, self._reader):
            with suppress(OSError):
                pipe.close()

    def lost(self) -> Unreachable:
        return Unreachable("the connection was lost")

    def _write(self, kind: bytes, payload: bytes) -> None:
        try:
            self._writer.write(_HEADER.pack(kind, len(payload)) + payload)
            self._writer.flush()
        except (OSError, ValueError):  # the latter if it is known to be lost, and closed
            raise self.lost() from None

    def _read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise self.lost()
        return data


class StreamWriter(io.RawIOBase):
    """A file to write to, whose bytes go over the connection. `finish` marks their end."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.size = 0

    def write(self, data: Any) -> int:
        if data:
            self._connection.send_bytes(bytes(data))
            self.size += len(data)
        return len(data)

    def finish(self) -> None:
        self._connection.send_bytes(b"")


class Placement(Struct, frozen=True):
    """A run as it was put on one box. It holds no secret. Paths are relative to its files."""

    run_id: str
    placement_id: str = msgspec.field(name="stint")  # new each time that the run is put on a box
    workspace: str
    repository: str | None
    artifacts: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # further globs that are mirrored whatever their size
    setup: str | None = None
    hourly_usd: float = 0.0
    ends_instance: str | None = None  # the cloud machine to terminate when the run is safe
    idle_seconds: float = IDLE_SECONDS  # how long that waits, unless the run completed or failed


class Secrets(Struct, frozen=True):
    """Sent again for every start, and held only in the memory of the box's process."""

    environment: dict[str, str] = {}
    key_names: tuple[str, ...] = ()  # those of its variables that no command may see
    masked: tuple[str, ...] = ()
    config: str = "{}"  # may hold an MCP server's token, so its file lasts only until it is read
    storage: dict[str, str] = {}


class Request(Struct, frozen=True, tag=True):
    pass


class RunRequest(Request, frozen=True):
    placement: Placement


class StartWatchdog(RunRequest, frozen=True):
    """Sent to a rented box first, so that it also terminates after a start that is refused."""

    environment: dict[str, str] = {}  # what the output of a command must be masked with
    storage: dict[str, str] = {}
    cloud_key: str | None = None  # with it, the box terminates itself
    cloud_url: str | None = None


class Push(RunRequest, frozen=True):
    """A tar follows. The answer is the time, in ns, after which a file counts as changed."""

    git: dict[str, str] = {}  # the repository's settings


class Restore(RunRequest, frozen=True):
    """A manifest follows, and then the objects that the box asks for."""

    environment: dict[str, str]  # with the secrets that snapshots must not hold


class StartEngine(RunRequest, frozen=True):
    """Start an engine. Answered once it has the run, or has done what was asked."""

    action: Action
    secrets: Secrets
    options: dict[str, Any] = {}  # as the function in saage.api takes them
    sets_up_again: bool = False


class Sync(RunRequest, frozen=True):
    """Answered with a `RunState`, then the ledger's new bytes, then the kept logs asked for."""

    size: int
    tail: str  # a digest of the copy's end, which shows whether it is a prefix
    logs: dict[str, int] | None = None  # the sizes of those already here; None wants none


class Wait(RunRequest, frozen=True):
    """Answered within a second, with whether the run has stopped."""

    or_gate: bool  # a live run also counts, once one of its gates needs an answer


class Watch(RunRequest, frozen=True):
    step: str | None
    follow: bool
    environment: dict[str, str]  # what a running command's output must be masked with
    after: Any = None  # the last `LogItem.bookmark`, on a connection that is made again


class LogItem(Struct, frozen=True, array_like=True):
    """An entry of a run's log. One with neither field ends it."""

    line: tuple[str, str, str | None] | None = None
    output: tuple[str, str, str] | None = None
    bookmark: Any = None  # a `Bookmark`, or a number of characters of the set-up's log


class Fetch(RunRequest, frozen=True):
    """Answered with a manifest, then with objects for as long as more are asked for."""

    environment: dict[str, str]  # with the secrets that output and snapshots must not hold
    whole: bool = False  # with all files that the run made, however large
    # After a `Reserve`, for a run that moves: first add all finished work to the checkpoint.
    catch_up: bool = False


class ShowChanges(RunRequest, frozen=True):
    """Answered with what `run_changes.diff` returns, as JSON that may hold surrogates."""

    step: str | None
    options: Sequence[str]
    environment: dict[str, str]  # what the patch must be masked with


class UndoChanges(RunRequest, frozen=True):
    """Answered likewise, for `run_changes.undo`."""

    step: str | None
    wish: UndoOptions
    secrets: Secrets


class ListRuns(Request, frozen=True):
    pass


class Reserve(Request, frozen=True):
    """No run starts until this connection ends. Answered with whether the box is due to end."""


class Terminated(Request, frozen=True):
    """No run starts on the box ever again."""


class Discard(Request, frozen=True):
    run_ids: tuple[str, ...]
    installs: bool = False  # also those of saage that nothing uses


class Shutdown(Struct, frozen=True):
    """When a box will end, if one of its runs has `--terminate`."""

    idle_seconds: float
    seconds_left: float | None  # None while anything is running
    is_automatic: bool  # else it takes a fetch
    problem: str = ""

    @property
    def is_due(self) -> bool:
        return self.seconds_left == 0


class RunState(Struct, frozen=True):
    run_id: str
    placement_id: str
    info: RunInfo | None  # None until the run has begun
    is_live: bool
    is_safe: bool  # it is over, and its results are elsewhere
    ledger_size: int
    checkpoint_at: float | None = None
    mirrored_at: float | None = None
    problem: str = ""
    shutdown: Shutdown | None = None  # only in the answer to a `Sync`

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
    | StartEngine
    | Sync
    | Wait
    | Watch
    | Fetch
    | ShowChanges
    | UndoChanges
    | ListRuns
    | Reserve
    | Terminated
    | Discard
)
