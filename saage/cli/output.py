"""Printing that every command shares."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import click

from saage.runs.narration import Line, Tone
from saage.values import entries, plain, printable

COLOURS = {"good": "green", "bad": "red", "warning": "yellow", "faint": "bright_black"}


def styled(line: Line) -> str:
    return coloured(printable(line.text), line.tone)


def coloured(text: str, tone: Tone) -> str:
    if tone not in COLOURS or os.environ.get("NO_COLOR"):
        return text
    return click.style(text, fg=COLOURS[tone])


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


@contextmanager
def until_pipe_closes() -> Iterator[None]:
    """Stop quietly if the reader closes the pipe, as `| head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit


def print_patch(patch: str) -> None:
    """Print the exact bytes. On a terminal, add colour and strip escape sequences."""
    tones: dict[str, Tone] = {"+": "good", "-": "bad", "@": "faint", "#": "warning"}
    with until_pipe_closes():
        if sys.stdout.isatty():
            for line in printable(patch).splitlines():
                click.echo(coloured(line, tones.get(line[:1], "plain")))
        else:
            sys.stdout.buffer.write(os.fsencode(patch))


def is_foreground(terminal: TextIO) -> bool:
    """False while a shell has this process as a background job."""
    if sys.platform == "win32":
        return True
    try:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:  # not this process's controlling terminal, so job control does not apply
        return True


def print_json(value: Any) -> None:
    """Piece by piece, since the results of a large fan-out need not fit in memory together."""
    sys.stdout.writelines(_pieces(value, depth=4))
    sys.stdout.write("\n")


def _pieces(value: Any, depth: int) -> Iterator[str]:
    if depth and value and isinstance(value, Mapping):
        for number, (key, item) in enumerate(entries(value)):
            yield f"{', ' if number else '{'}{json.dumps(str(key))}: "
            yield from _pieces(item, depth - 1)
        yield "}"
    elif depth and value and isinstance(value, list):
        for number, item in enumerate(value):
            yield ", " if number else "["
            yield from _pieces(item, depth - 1)
        yield "]"
    else:
        yield json.dumps(plain(value))
