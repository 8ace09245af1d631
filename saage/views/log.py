"""A run's log: its progress lines, its commands' output and its agents' messages.

The CLI, the server, MCP and remote runs all read it through `RunLog`. With a `Bookmark`, one reader
can continue where another stopped.
"""

from __future__ import annotations

import codecs
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from saage.engine.past_secrets import rebuilt_masker
from saage.errors import Halt, UsageError, did_you_mean
from saage.masking import Masker
from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.narration import Line, ending, narrate
from saage.runs.output import Stream
from saage.runs.records import Abandoned, Effect, EffectRecord, Intent, Record, RunEnded, RunOpened
from saage.shell import commands, launch_state
from saage.shell.base import Launch
from saage.shell.output_files import Cursor, abandoned_streams, missing_output, size_of
from saage.values import printable, without_strings

_POLL_SECONDS = 0.1
_MARGINS = {"stderr": "    ! ", "command": "    $ ", "said": "    : "}
_HALF_A_SEQUENCE = re.compile(
    r"(?:(?:\r|\x1b\[[01]?G)(?:\r|\x1b\[[0-?]*[@-~]){0,9})?"  # what follows says if it is a redraw
    r"(?:\x1b(?:\[[0-?]*[ -/]*|[#%()*+]|[\]PX^_k][^\x07\x1b\n]*\x1b?)?)?\Z"
)
_LONGEST_SEQUENCE = 4096


class Output(NamedTuple):
    """A piece of text that may begin or end in the middle of a line."""

    step: str
    source: str  # command, stdout, stderr, said (by an agent) or result (of a tool)
    text: str

    @property
    def is_printed(self) -> bool:
        """Whether it was written for a terminal."""
        return self.source in ("stdout", "stderr", "result")


class Bookmark(msgspec.Struct, frozen=True, array_like=True):
    """A position in a run's log. It is valid for any `RunLog` of that run, in any process."""

    line: int = 0  # of the ledger
    entries: int = 0  # how many that line has given, not counting commands' output
    printed: dict[str, tuple[int, int]] = {}  # by command: characters of stdout and of stderr

    def is_past(self, other: Bookmark) -> bool:
        return self._order() > other._order()

    def _order(self) -> tuple[int, int, int]:
        return self.line, self.entries, sum(map(sum, self.printed.values()))


class RunLog:
    """Each `read` returns the new entries. It never sleeps, so the caller sets the pace."""

    def __init__(
        self, folder: RunFolder, step: str | None = None, after: Bookmark | None = None
    ) -> None:
        """`step` is an id, for all its runs, or a path. What is inside it is included."""
        self.is_over = False  # as of the last read: no engine and no command is left
        self._folder, self._step = folder, step
        self._wanted = re.compile(rf"(?:^|/){re.escape(step)}(?:$|[/\[])" if step else "")
        self._has_matched = False
        self._reader, self._history = LedgerReader(folder), History()
        self._tails: dict[str, Tail] = {}  # by path; commands that have no result yet
        self._with_commands: set[str] = set()  # tool calls whose commands' output was given
        self._engines: dict[str, RunOpened] = {}  # by path: how the command's engine started
        self._maskers: dict[float, Masker] = {}  # by the time of that start
        self._held_back: set[str] = set()  # commands whose output cannot be masked yet
        self._warned_of_no_engine = False
        self._after, self._entries = after or Bookmark(), 0
        self._opened_line = -1
        self._closing: list[Tail] = []  # the command whose result is the latest line

    def bookmark(self) -> Bookmark:
        """Just after the last entry that `read` gave."""
        tails = (*self._tails.values(), *self._closing)
        printed = {tail.launch.token: tail.seen for tail in tails if any(tail.seen)}
        return Bookmark(self._history.lines, self._entries, printed)

    def read(self) -> Iterator[Line | Output]:
        is_live = self._folder.is_live()  # asked first, so that its last records are not missed
        for record in self._history.follow(self._reader):
            self._entries, self._closing = 0, []
            if isinstance(record, RunOpened):
                self._warned_of_no_engine = False
            if self._wanted.search(getattr(record, "path", "")):
                self._has_matched = True
                yield from filter(self._is_unseen, self._entries_of(record))
        states = {
            p: commands.observe(t.launch, self._folder, is_live) for p, t in self._tails.items()
        }
        for path, state in states.items():
            yield from self._so_far(path, state, is_live)
        self.is_over = not is_live and all(s.status != "running" for s in states.values())
        if not is_live:
            self._history.require_started(self._folder)
            yield from self._without_engine()

    def follow(
        self, pause: Callable[[float], object] = time.sleep
    ) -> Iterator[Iterator[Line | Output]]:
        """One batch after another, until the run has stopped and no command is running."""
        while True:
            yield self.read()
            if self.is_over:
                return
            pause(_POLL_SECONDS)

    def require_step(self) -> None:
        """Raise if the step that was asked for has not run so far."""
        if self._step and not self._has_matched:
            hint = did_you_mean(self._step, {s.started.id for s in self._history.steps.values()})
            raise UsageError(f"no step '{self._step}' has run in run {self._folder.id}{hint}")

    def _is_unseen(self, entry: Line | Output) -> bool:
        if isinstance(entry, Output) and entry.source in ("stdout", "stderr"):
            return True  # its tail has left out what was seen
        self._entries += 1
        return (self._history.lines, self._entries) > (self._after.line, self._after.entries)

    def _rest(self, tail: Tail, kept: Iterable[Stream]) -> Iterator[Output]:
        if self._history.lines >= self._after.line:
            self._closing = [tail]
            yield from tail.rest(kept)

    def _entries_of(self, record: Record) -> Iterator[Line | Output]:
        match record:
            case EffectRecord() if paths.is_in_program(record.part):
                pass  # an agent program's driver, whose output is given as replies and results
            case Intent(kind=launch_state.LAUNCH):
                launch = launch_state.LAUNCH.read(record)
                seen = self._after.printed.get(launch.token, (0, 0))
                self._tails[record.path] = Tail(record.step, launch, self._folder, seen)
                self._engines[record.path] = self._history.opened
                yield _whole(record, "command", launch.shown)
            case Effect(kind=effect_kinds.COMMAND):
                output = effect_kinds.COMMAND.read(record)
                if record.part:
                    self._with_commands.add(record.path.rpartition("/")[0])
                if tail := self._tails.pop(record.path, None):
                    yield from self._rest(tail, (output.stdout, output.stderr))
            case Abandoned() if tail := self._tails.pop(record.path, None):
                yield from self._rest(tail, abandoned_streams(tail.launch, self._folder))
                yield Line("warning", f"  {record.step}: its command was cut short, with no result")
            case Effect(kind=effect_kinds.TOOL):
                text = effect_kinds.TOOL.read(record)
                if record.path in self._with_commands:
                    self._with_commands.remove(record.path)
                    has_failed = effect_kinds.is_failed_call(record)
                    has_status = has_failed or text.startswith("exit code:")
                    text = text.partition("\n")[0] if has_status else ""
                yield _whole(record, "result", text)
            case Effect(kind=effect_kinds.MODEL):
                yield _whole(record, "said", effect_kinds.MODEL.read(record).text)
                yield from narrate(record, self._history)
            case RunOpened():
                # A detached run is opened twice in a row: by its launcher, then by its engine.
                is_again = self._opened_line == self._history.lines - 1
                self._opened_line = self._history.lines
                if not is_again:
                    yield from narrate(record, self._history)
            case RunEnded():
                yield from ending(self._folder.id, record)
            case _ if self._history.lines >= self._after.line:
                yield from narrate(record, self._history)

    def _so_far(
        self, path: str, state: launch_state.State, is_live: bool
    ) -> Iterator[Line | Output]:
        tail, opened = self._tails[path], self._engines[path]
        if not tail.has_printed() or tail.launch.token in self._held_back:
            return
        if opened.at not in self._maskers:
            engine = self._history.opened.pid if is_live else None
            try:
                masker = rebuilt_masker(opened, self._folder, [tail.launch], engine)
            except UsageError as error:
                self._held_back.add(tail.launch.token)
                why = "its output is held back until the run has a masked copy"
                yield Line("warning", f"  {tail.step}: {why}, because {error}")
                return
            self._maskers[opened.at] = masker
        self._maskers[opened.at].watch(tail.launch.shown, Path(opened.settings.workspace))
        has_ended = state.status in ("finished", "lost")
        yield from tail.so_far(self._maskers[opened.at], has_ended)

    def _without_engine(self) -> Iterator[Line]:
        history, run = self._history, self._folder.id
        if history.ended is None and not self._warned_of_no_engine and self._has_matched:
            self._warned_of_no_engine = True
            going_on = "" if self.is_over else ", but a command is still running"
            yield Line(
                "warning",
                f"run {run} was interrupted{going_on}; continue it with: saage resume {run}",
            )


def _whole(record: EffectRecord, source: str, text: str) -> Output:
    return Output(record.step, source, text.rstrip("\n") + "\n" if text.strip() else "")


class Tail:
    """One command's stdout and stderr as text, while it runs and after."""

    def __init__(
        self, step: str, launch: Launch, folder: RunFolder, seen: tuple[int, int] = (0, 0)
    ) -> None:
        """`seen` is how many characters of stdout and of stderr to leave out."""
        self.step, self.launch, self._folder = step, launch, folder
        self._streams = (_Decoded(step, "stdout", seen[0]), _Decoded(step, "stderr", seen[1]))

    @property
    def seen(self) -> tuple[int, int]:
        return self._streams[0].seen, self._streams[1].seen

    def has_printed(self) -> bool:
        return any(size_of(str(raw)) for raw in launch_state.raw_files(self.launch, self._folder))

    def so_far(self, masker: Masker, has_ended: bool) -> Iterator[Output]:
        raw_files = launch_state.raw_files(self.launch, self._folder)
        for stream, raw in zip(self._streams, raw_files, strict=True):
            yield from stream.from_spool(raw, masker, has_ended)

    def rest(self, kept: Iterable[Stream]) -> Iterator[Output]:
        for stream, copy in zip(self._streams, kept, strict=True):
            yield from stream.from_kept(copy, self._folder.logs)


class _Decoded:
    """A cursor's bytes as text. No piece ends inside a character, a line end or a sequence."""

    def __init__(self, step: str, source: str, seen: int) -> None:
        self._step, self._source, self.seen = step, source, seen
        self._cursor = Cursor()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0
        self._held = ""

    def from_spool(self, raw: Path, masker: Masker, has_ended: bool) -> Iterator[Output]:
        return map(self._decode, self._cursor.read_spool(raw, masker, has_ended))

    def from_kept(self, stream: Stream, logs: Path) -> Iterator[Output]:
        try:
            yield from map(self._decode, self._cursor.read_kept(stream, logs))
        except Halt:
            yield Output(self._step, self._source, missing_output(logs))
        if last := self._held + self._decoder.decode(b"", final=True):
            yield self._unseen(last)

    def _decode(self, chunk: bytes) -> Output:
        text = self._held + self._decoder.decode(chunk)
        half = _HALF_A_SEQUENCE.search(text, max(len(text) - _LONGEST_SEQUENCE, 0))
        self._held = half[0] if half else ""
        return self._unseen(text.removesuffix(self._held))

    def _unseen(self, text: str) -> Output:
        start = self.seen - self._characters
        self._characters += len(text)
        self.seen = max(self.seen, self._characters)
        return Output(self._step, self._source, text[start:])


class LogText:
    """Formats a log's entries as text that is safe to put on a terminal."""

    def __init__(self) -> None:
        self._step: str | None = None  # whose output may follow with no heading
        self._open: tuple[str, str] | None = None  # whose line is unfinished

    def lines(self, entries: Iterable[Line | Output]) -> Iterator[Line]:
        """Pieces of text with their tones, and with their own line ends."""
        for entry in entries:
            if isinstance(entry, Line):
                yield Line(entry.tone, f"{self.end()}{printable(entry.text)}\n")
                self._step = entry.step
            elif entry.text:
                yield Line("plain", self._quoted(entry))

    def end(self) -> str:
        """A line break, if the last line is unfinished."""
        is_open, self._open = self._open is not None, None
        return "\n" if is_open else ""

    def _quoted(self, output: Output) -> str:
        margin, opening = _MARGINS.get(output.source, "    | "), ""
        if self._open != (output.step, output.source):
            heading = f"  {output.step}:\n" if output.step != self._step else ""
            opening = self.end() + heading + margin
        text = printable(without_strings(output.text) if output.is_printed else output.text)
        is_closed = text.endswith("\n")
        self._step, self._open = output.step, None if is_closed else (output.step, output.source)
        body = text.removesuffix("\n").replace("\n", "\n" + margin)
        return opening + body + ("\n" if is_closed else "")
