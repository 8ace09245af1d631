"""Shows a run as it goes, on stderr: plain lines, and on a terminal a live view below them."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from saage.cli.output import styled
from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.narration import Line, narrate
from saage.runs.records import Intent, Notice, Record
from saage.values import printable

if TYPE_CHECKING:
    from saage.cli.live import LiveView
    from saage.cli.person import TerminalPerson


class Progress:
    def __init__(self, *, verbose: bool, quiet: bool) -> None:
        self.history: History | None = None
        self._verbose, self._quiet = verbose, quiet
        self._logs: Path | None = None
        self._live: LiveView | None = None
        self.person: TerminalPerson | None = None
        if sys.stderr.isatty():
            from saage.cli import live, person

            self._live = live.LiveView(shown=not quiet)
            if person.is_present():
                self.person = person.TerminalPerson(self._live)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live is not None:
            self._live.stop()

    def open(self, history: History) -> None:
        self.history = history
        if self._verbose:
            self._logs = RunFolder.find(history.created.run_id).logs
        if self._live is not None:
            self._live.start(history)

    def show(self, record: Record) -> None:
        if self.history is None or (self._quiet and not isinstance(record, Notice)):
            return
        lines: Iterable[Line] = narrate(record, self.history, self._logs)
        if isinstance(record, Intent) and record.kind == effect_kinds.QUESTION:
            # A user at the terminal gets a prompt. Otherwise the summary shows the question.
            read = f"saage logs {self.history.created.run_id} {shlex.quote(record.step)}"
            waiting = Line("warning", f"? {record.step} is waiting; for its question: {read}")
            lines = () if self.person or record.part.startswith(paths.MESSAGE) else (waiting,)
        if self._quiet:
            lines = (line for line in lines if line.tone == "warning")
        if self._live is not None:
            self._live.show(record, lines)
        elif text := "".join([f"{line.text}\n" for line in lines]):
            sys.stderr.write(printable(text))

    def finish(self, lines: Iterable[Line]) -> None:
        with suppress(OSError):  # the terminal may have closed
            for line in lines:
                click.echo(styled(line), err=True)
