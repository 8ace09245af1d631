"""Reads the events that a driver prints, one to a line, each of them once."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from saage.harness.external.protocol import Event
from saage.masking import Masker
from saage.runs import effect_kinds
from saage.runs.effects import Effects
from saage.shell import commands
from saage.shell.output import Cursor, abandoned_streams

_UNMASKED = Masker({})  # an event is masked when it is recorded


class EventReader:
    def __init__(self, command: Effects) -> None:
        self._command = command
        self._launch = command.intent(commands.LAUNCH)
        self._decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
        self._cursor, self._spooled = Cursor(), _Lines()
        self._lines_read = 0

    def so_far(self) -> Iterator[Event]:
        self._launch = self._command.intent(commands.LAUNCH) or self._launch
        if self._launch is not None:
            raw = commands.raw_files(self._launch, self._command.recorder.folder)[0]
            chunks = self._cursor.read_spool(raw, _UNMASKED, has_ended=False)
            yield from self._events(self._spooled.split(chunks))

    def rest(self) -> Iterator[Event]:
        """Once the command has a result, or has been given up."""
        recorder = self._command.recorder
        if (output := self._command.recorded(effect_kinds.COMMAND)) is not None:
            kept = output.stdout
        elif self._launch is not None:
            kept = abandoned_streams(self._launch, recorder.folder)[0]
        else:
            return
        # Masking changed the length of the kept lines, so the place is found by counting them.
        lines = _Lines().split(Cursor().read_kept(kept, recorder.logs))
        yield from self._events(islice(lines, self._lines_read, None))

    def _events(self, lines: Iterable[bytes]) -> Iterator[Event]:
        for line in lines:
            self._lines_read += 1
            with suppress(msgspec.DecodeError):  # a stray line that is no event
                yield self._decoder.decode(line)


class _Lines:
    """Cuts chunks into whole lines. Those that a caller did not take come first next time."""

    def __init__(self) -> None:
        self._whole: deque[bytes] = deque()
        self._partial = b""

    def split(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            while self._whole:
                yield self._whole.popleft()
            if (chunk := next(chunks, None)) is None:
                return
            *whole, self._partial = (self._partial + chunk).split(b"\n")
            self._whole += whole
