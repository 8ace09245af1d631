"""Finds the state of a launched command, and stops it. It works with or without an engine.

A command has three files in the run's spool. `.out` and `.err` exist once it has begun. `.exit` is
created by whichever comes first: the relay, which writes the exit code there, or `end`, which
leaves it empty. So a command that saage killed never looks as if it had finished by itself.
A cluster job's output is in the same place; `clusters` tracks the rest of its state.
"""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from saage.runs import effect_kinds
from saage.runs.effect_kinds import Kind
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.shell.base import Launch, System
from saage.shell.relay import ERR, EXIT, OUT, SCRIPT

LAUNCH = Kind(effect_kinds.COMMAND_LINE.tag, Launch)
_JOB_FILES = (".job", ".run", ".sent", ".size", ".log", ".stop", ".seen")
TICKET, BEGUN, RECEIPT, SIZES, NOTES, STOPPED, FETCHED = _JOB_FILES


class State(NamedTuple):
    status: Literal["unstarted", "running", "finished", "lost", "elsewhere"]
    last_alive: float  # Unix time; 0 if it left no sign of life
    exit: int | None = None
    reason: str = ""  # what a scheduler did to the job
    timed_out: bool = False


def this_system() -> System:
    if sys.platform == "win32":
        from saage.shell.windows import Windows

        return Windows()
    from saage.shell.posix import Posix

    return Posix()


def launches(history: History, folder: RunFolder) -> dict[str, Launch]:
    """The commands that have no result yet, by path."""
    return {
        path: LAUNCH.read(intent)
        for path, intent in history.intents.items()
        if intent.kind == LAUNCH
    }


def raw_files(launch: Launch, folder: RunFolder) -> tuple[Path, Path]:
    """Its unmasked stdout and stderr, until its result is synced. An empty one may be missing."""
    return folder.spool / (launch.token + OUT), folder.spool / (launch.token + ERR)


def inspect(launch: Launch, folder: RunFolder) -> State:
    """For a local command. `commands.inspect` also takes a job."""
    system, stem = this_system(), os.path.join(folder.spool, launch.token)
    # Check the shell before the files, or it could write them and exit between the two checks.
    is_alive = system.started(launch.pid) == launch.started
    if (code := exit_code(stem)) is not None:
        return State("finished", modified(stem + EXIT), code)
    if is_alive:
        return State("running", time.time())
    last_alive = max(modified(stem + suffix) for suffix in (OUT, ERR, EXIT))
    if launch.host != socket.gethostname():
        return State("elsewhere", last_alive)
    # After a power cut, a missing file proves nothing.
    if launch.boot == system.boot() and not os.path.exists(stem + OUT):
        return State("unstarted", last_alive)
    return State("lost", last_alive)


async def settled(launch: Launch, folder: RunFolder) -> State:
    """Wait for a local command that some other process started."""
    pause = 0.002
    while (state := inspect(launch, folder)).status == "running":
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return state


async def end(launch: Launch, folder: RunFolder) -> None:
    """End a local command's whole tree, unless it has finished by itself."""
    stem = os.path.join(folder.spool, launch.token)
    try:
        if inspect(launch, folder).status == "running" and not _claim_ending(stem):
            # The relay is writing the code this instant, unless an earlier `end` made the file.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(settled(launch, folder), 0.5)
    finally:
        if inspect(launch, folder).status != "finished":
            await this_system().end_tree(launch)


def sweep(history: History, folder: RunFolder) -> None:
    """Remove raw output that no open intent needs. For the run's owner, with the ledger synced."""
    needed = {launch.token for launch in launches(history, folder).values()}
    for path in folder.spool.glob("*"):
        if path.stem not in needed:
            with suppress(OSError):
                path.unlink()


def exit_code(stem: str) -> int | None:
    try:
        with open(stem + EXIT, "rb", buffering=0) as file:
            line = file.read(16)
    except FileNotFoundError:
        return None
    return int(line) if line.endswith(b"\n") and line.strip().isdigit() else None


def remove_files(stem: str, is_job: bool) -> None:
    for suffix in (OUT, ERR, EXIT, *_JOB_FILES) if is_job else (OUT, ERR, EXIT, SCRIPT):
        with suppress(OSError):  # Windows keeps one that a background child still has open
            os.unlink(stem + suffix)


def _claim_ending(stem: str) -> bool:
    try:
        open(stem + EXIT, "xb").close()
    except FileExistsError:
        return False
    except OSError:
        pass  # the disk is full; a signalled shell reports no exit code anyway
    return True


def modified(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except FileNotFoundError:
        return 0.0
