"""A run's log: its narration, with all that its commands print and its agents say."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from saage.engine.past_secrets import rebuilt_masker
from saage.errors import UsageError, did_you_mean
from saage.masking import Masker
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Reply
from saage.runs.narration import Line, ending, narrate, printable
from saage.runs.output import CommandOutput, Stream
from saage.runs.records import Abandoned, Effect, EffectRecord, Intent, Record, RunEnded, RunOpened
from saage.shell import commands, launches
from saage.shell.system import Launch
from saage.views.command_output import Output, Tail, abandoned_streams

_POLL_SECONDS = 0.1
_MARGINS = {"stderr": "    ! ", "command": "    $ ", "said": "    : "}


class Bookmark(msgspec.Struct, frozen=True, array_like=True):
    """How far a reader has come. It holds for any `RunLog` of the run, in any process."""

    line: int = 0  # of the ledger
    entries: int = 0  # told of that line, a command's output aside
    printed: dict[str, tuple[int, int]] = {}  # by command: characters of stdout and of stderr


class RunLog:
    """Each `read` gives what is new. It never sleeps, so a server may pace it as it likes."""

    def __init__(
        self, folder: RunFolder, step: str | None = None, after: Bookmark | None = None
    ) -> None:
        """`step` is an id, for all its runs, or a path. What lies inside it is included."""
        self.is_over = False  # as of the last read: no engine and no command is left
        self._folder, self._step = folder, step
        self._wanted = re.compile(rf"(?:^|/){re.escape(step)}(?:$|[/\[])" if step else "")
        self._has_matched = False
        self._reader, self._history = LedgerReader(folder), History()
        self._tails: dict[str, Tail] = {}  # by path; commands that have no result yet
        self._with_commands: set[str] = set()  # tool calls whose commands have spoken for them
        self._openings: dict[str, RunOpened] = {}  # by path: of the engine that began the command
        self._maskers: dict[float, Masker] = {}  # by the time of such an opening
        self._held_back: set[str] = set()
        self._said_dead = False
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
                self._said_dead = False
            if self._wanted.search(getattr(record, "path", "")):
                self._has_matched = True
                yield from filter(self._is_unseen, self._told(record))
        states = {
            p: commands.observe(t.launch, self._folder, is_live) for p, t in self._tails.items()
        }
        for path, state in states.items():
            yield from self._so_far(path, state, is_live)
        self.is_over = not is_live and all(s.status != "running" for s in states.values())
        if not is_live:
            self._history.require_started(self._folder)
            yield from self._without_engine()

    def follow(self) -> Iterator[Iterator[Line | Output]]:
        """One batch after another, until the run has stopped and no command is running."""
        while True:
            yield self.read()
            if self.is_over:
                return
            time.sleep(_POLL_SECONDS)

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

    def _told(self, record: Record) -> Iterator[Line | Output]:
        match record:
            case EffectRecord() if record.part.startswith(paths.PROGRAM):
                pass  # an agent program's driver, whose output is told as replies and results
            case Intent(kind=launches.KIND):
                launch = msgspec.json.decode(record.value, type=Launch)
                seen = self._after.printed.get(launch.token, (0, 0))
                self._tails[record.path] = Tail(record.step, launch, self._folder, seen)
                self._openings[record.path] = self._history.opened
                yield _whole(record, "command", launch.shown)
            case Effect(kind=launches.KIND):
                output = msgspec.json.decode(record.value, type=CommandOutput)
                if record.part:
                    self._with_commands.add(record.path.rpartition("/")[0])
                if tail := self._tails.pop(record.path, None):
                    yield from self._rest(tail, (output.stdout, output.stderr))
            case Abandoned() if tail := self._tails.pop(record.path, None):
                yield from self._rest(tail, abandoned_streams(tail.launch, self._folder))
                yield Line("warning", f"  {record.step}: its command was cut short, with no result")
            case Effect(kind="tool"):
                text = msgspec.json.decode(record.value, type=str)
                if record.path in self._with_commands:
                    self._with_commands.remove(record.path)
                    text = text.partition("\n")[0] * text.startswith(("exit code:", "ERROR:"))
                yield _whole(record, "result", text)
            case Effect(kind="model"):
                yield _whole(record, "said", msgspec.json.decode(record.value, type=Reply).text)
                yield from narrate(record, self._history)
            case RunOpened():
                # A detached run is opened twice in a row: by its launcher, then by its engine.
                is_again = self._opened_line == self._history.lines - 1
                self._opened_line = self._history.lines
                yield from () if is_again else narrate(record, self._history)
            case RunEnded():
                yield from ending(self._folder.id, record)
            case _ if self._history.lines >= self._after.line:
                yield from narrate(record, self._history)

    def _so_far(self, path: str, state: launches.State, is_live: bool) -> Iterator[Line | Output]:
        tail, opened = self._tails[path], self._openings[path]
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
        if history.ended is None and not self._said_dead and self._has_matched:
            self._said_dead = True
            going_on = "" if self.is_over else ", but a command is still running"
            yield Line(
                "warning", f"run {run} has no engine{going_on}; go on with: saage resume {run}"
            )


def _whole(record: EffectRecord, source: str, text: str) -> Output:
    return Output(record.step, source, text.rstrip("\n") + "\n" if text.strip() else "")


class LogText:
    """Sets a log's entries as text, which is safe to put on a terminal."""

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
        """What finishes the last line."""
        is_open, self._open = self._open is not None, None
        return "\n" * is_open

    def _quoted(self, output: Output) -> str:
        margin, opening = _MARGINS.get(output.source, "    | "), ""
        if self._open != (output.step, output.source):
            heading = f"  {output.step}:\n" if output.step != self._step else ""
            opening = self.end() + heading + margin
        text = printable(output.text)
        is_closed = text.endswith("\n")
        self._step, self._open = output.step, None if is_closed else (output.step, output.source)
        return opening + text.removesuffix("\n").replace("\n", "\n" + margin) + "\n" * is_closed
