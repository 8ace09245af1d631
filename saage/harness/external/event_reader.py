"""Reads a driver's events once each: from the spool while it runs, then from the kept copy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import msgspec

from saage.harness.external.protocol import Event
from saage.runs.effects import Effects
from saage.runs.output import CommandOutput
from saage.shell import commands


class Printed:
    def __init__(self, command: Effects) -> None:
        self._command = command
        self._launch = command.intent(commands.Launch)
        self._decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
        self._offset = self._lines = 0

    def so_far(self) -> Iterator[Event]:
        self._launch = self._command.intent(commands.Launch) or self._launch
        if self._launch is not None:
            raw = commands.raw_files(self._launch, self._command.recorder.folder)[0]
            with suppress(FileNotFoundError), raw.open("rb") as file:
                file.seek(self._offset)
                yield from self._events(file, skip=0)

    def rest(self) -> Iterator[Event]:
        """Once the command has a result, or has been given up."""
        recorder = self._command.recorder
        if (output := self._command.recorded(CommandOutput)) is not None:
            with output.stdout.open(recorder.logs) as file:
                yield from self._events(file, self._lines)
        elif self._launch is not None:
            kept = recorder.logs / commands.raw_files(self._launch, recorder.folder)[0].name
            with suppress(FileNotFoundError), kept.open("rb") as file:
                yield from self._events(file, self._lines)

    def _events(self, file: BinaryIO, skip: int) -> Iterator[Event]:
        for number, line in enumerate(file):
            if number >= skip and line.endswith(b"\n"):
                self._offset, self._lines = self._offset + len(line), self._lines + 1
                with suppress(msgspec.DecodeError):  # a stray line; with no ending, it is a fault
                    yield self._decoder.decode(line)
