"""Finds and stops the processes that a step's commands left behind, under any engine.

The step's shells have its mark in their environment, and so has all that they start. A process can
clear or overwrite that, so on Linux the mark is also in a limit that the kernel does not use.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from saage.runs.effects import Effects
from saage.shell.base import STEP_MARK, marker
from saage.shell.processes import (
    GRACE_SECONDS,
    KILL_SECONDS,
    is_alive,
    parent_and_environment,
    session_of,
)

if TYPE_CHECKING:
    import psutil

_RLIMIT_LOCKS = 10
_BITS = 31  # the limit has room for two marks: the outermost step's and the innermost's


def mark_of(effects: Effects) -> str:
    """The variable that marks the processes of this step."""
    created = effects.recorder.history.created
    name = f"{created.run_id} {created.at} {effects.step}"
    return STEP_MARK + hashlib.sha256(name.encode()).hexdigest()[:16].upper()


def mark_shell(pid: int, marks: Sequence[str]) -> None:
    if sys.platform == "linux":
        import resource

        limit = _number(marks[0]) << _BITS | _number(marks[-1])
        with suppress(OSError, ValueError):  # the shell has died, or the hard limit is lower
            resource.prlimit(pid, _RLIMIT_LOCKS, (limit, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def find(mark: str) -> list[psutil.Process]:
    """What has the mark, with its sessions and descendants, but for this process's own shells."""
    import psutil

    seen: dict[int, _Seen] = {}
    # Until nothing is new: a process may fork and exit before it is read.
    while new := set(psutil.pids()) - seen.keys():
        seen |= {pid: _read(pid, mark) for pid in new}
    sessions = {one.session for one in seen.values() if one.is_marked} - {None}
    found = [pid for pid, one in seen.items() if one.is_marked or one.session in sessions]
    children = defaultdict(list)
    for pid, one in seen.items():
        children[one.parent].append(pid)
    # Between commands, a shell's only child is the subshell that waits for the next.
    shells = [pid for pid in children[os.getpid()] if seen[pid].is_shell]
    spared = {os.getpid(), *shells, *(pid for shell in shells for pid in children[shell])}
    for pid in found:
        found += children.pop(pid, ())
    alive = []
    for pid in sorted(set(found) - spared):
        with suppress(psutil.Error):
            if is_alive(process := psutil.Process(pid)):
                alive.append(process)
    return alive


def stop(mark: str) -> list[int]:
    """Returns the pids of those that could not be stopped."""
    import psutil

    asked: set[psutil.Process] = set()
    grace_ends = time.monotonic() + GRACE_SECONDS
    # One that was found only through its parent or its session must not be lost when those die.
    while left := list(dict.fromkeys([*find(mark), *filter(is_alive, asked)])):
        if (overdue := time.monotonic() - grace_ends) > KILL_SECONDS:
            break
        for process in left:  # parents first, or a script would see its program die and carry on
            with suppress(psutil.Error):
                if overdue > 0:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked.update(left)
        time.sleep(0.01)
    return [process.pid for process in left]


def is_marked(pid: int, mark: str) -> bool:
    return _read(pid, mark).is_marked


class _Seen(NamedTuple):
    parent: int
    session: int | None
    is_marked: bool
    is_shell: bool


def _read(pid: int, mark: str) -> _Seen:
    parent, environment = parent_and_environment(pid)
    session = session_of(pid) if os.name == "posix" else None
    is_marked = mark in environment or _number(mark) in _marks_in_limit(pid)
    return _Seen(parent, session, is_marked, session in (pid, None) and _is_shells(environment))


def _is_shells(environment: Mapping[str, str]) -> bool:
    return any(name.startswith(marker("")) and value == "0" for name, value in environment.items())


def _marks_in_limit(pid: int) -> Sequence[int]:
    if sys.platform == "linux":
        import resource

        with suppress(OSError):
            if (limit := resource.prlimit(pid, _RLIMIT_LOCKS)[0]) > 0:
                return divmod(limit, 1 << _BITS)
    return ()


def _number(mark: str) -> int:
    return int(mark.removeprefix(STEP_MARK), 16) % ((1 << _BITS) - 1) + 1
