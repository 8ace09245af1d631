"""The person at the terminal, who answers gates and agents' questions."""

from __future__ import annotations

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import click

from saage.api import Answer
from saage.cli.live import LiveView
from saage.cli.output import is_foreground, styled
from saage.runs.narration import Line
from saage.values import printable

_POLL_SECONDS = 0.03
_DECISION = re.compile(r"(y|yes|n|no|later)(?:[,:;.!]?\s+(.*)|[.!])?", re.IGNORECASE | re.DOTALL)
_HOW = "Type yes or no, with a note after it if you like, or later to leave it waiting."
_HOW_TO_CHAT = "  Ctrl-D or /end ends the chat, and /later leaves it waiting."


def is_present() -> bool:
    """Whether there is a keyboard. A background job has one again once it is brought back."""
    return sys.stdin is not None and sys.stdin.isatty()


class TerminalPerson:
    def __init__(self, live: LiveView) -> None:
        self._live = live
        self._turn = asyncio.Lock()
        self._has_chatted = False

    async def ask(self, prompt: str) -> str | None:
        try:
            async with self._asking(f"An agent asks: {prompt}"):
                return await _input("Your answer: ")
        except EOFError:
            if is_present() and is_foreground(sys.stdin):  # Ctrl-D
                raise
            return None

    async def converse(self, answer: str) -> str | None:
        """A chat's next message. None leaves the chat waiting, and EOFError ends it."""
        try:
            async with self._asking(""):
                click.echo(f"\n{printable(answer).rstrip()}\n", err=True)
                if not self._has_chatted:
                    _say(Line("faint", _HOW_TO_CHAT))
                self._has_chatted = True
                while not (text := await _input("> ", takes_typed=True)):
                    pass
        except EOFError:
            if is_present() and is_foreground(sys.stdin):  # Ctrl-D
                raise
            return None
        if text == "/end":
            raise EOFError
        return None if text == "/later" else text

    async def decide(self, gate: str, prompt: str) -> Answer | None:
        with suppress(EOFError):
            async with self._asking(f"{gate} asks: {prompt}"):
                found = None
                while found is None:
                    _say(Line("faint", f"  {_HOW}"))
                    found = _DECISION.fullmatch(await _input("Approve? "))
                if (word := found[1].lower()) != "later":
                    return Answer(word in ("y", "yes"), found[2] or "")
        return None

    @asynccontextmanager
    async def _asking(self, question: str) -> AsyncIterator[None]:
        async with self._turn:
            _require_foreground()
            with self._live.paused():
                try:
                    if question:
                        _say(Line("warning", f"? {question.rstrip()}"))
                    yield
                except OSError:  # the terminal has hung up
                    raise EOFError from None


def _say(line: Line) -> None:
    click.echo(styled(line), err=True)


def _require_foreground() -> None:
    if not is_foreground(sys.stdin):  # reading the terminal would suspend the process
        raise EOFError


async def _input(label: str, takes_typed: bool = False) -> str:
    """Polls, since a blocking read could not be cancelled. Pasted lines count as one answer."""
    if not takes_typed:  # what was typed before a question must not answer it
        _discard_typed()
    click.echo(f"  {label}", nl=False, err=True)
    text = ""
    try:
        while (typed := _typed()) or not text.endswith("\n"):
            text += typed
            await asyncio.sleep(0 if typed else _POLL_SECONDS)
    except BaseException:
        with suppress(OSError, EOFError):
            _discard_typed()  # half an answer must not reach the shell
            click.echo(err=True)
        raise
    return text.strip()


if sys.platform == "win32":
    import msvcrt

    def _discard_typed() -> None:
        while msvcrt.kbhit():
            msvcrt.getwch()

    def _typed() -> str:
        """A Windows console reports only that typing has begun, so then read the whole line."""
        if not msvcrt.kbhit():
            return ""
        if not (line := sys.stdin.readline()):
            raise EOFError
        return line

else:
    import select
    import termios

    def _discard_typed() -> None:
        _require_foreground()
        try:
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        except termios.error:
            raise EOFError from None

    def _typed() -> str:
        _require_foreground()
        if not select.select([sys.stdin], [], [], 0)[0]:
            return ""
        if not (data := os.read(sys.stdin.fileno(), 65536)):
            raise EOFError
        return data.decode(sys.stdin.encoding, errors="replace")
