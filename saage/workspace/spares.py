"""Keeps the folders of closed worktrees for reuse, until the engine exits."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from saage.files import remove
from saage.shell.processes import stat_fields
from saage.workspace.checkout import Checkout

# On a network file system, statuses can be stale and other machines' processes are invisible.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "zfs", "f2fs", "tmpfs", "overlay"}
_EXITING, _KERNEL_THREAD = 0x4, 0x200000  # a process's flags


class Spares:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._idle: list[Checkout] = []
        self._taken_at: dict[Path, float] = {}
        self._lock = threading.Lock()

    def take(self, top: Path) -> Checkout | None:
        """An idle checkout for the worktree at `top`, if there is one."""
        if not self._is_possible:
            return None
        with self._lock:
            if not self._taken_at:
                remove(self._folder)  # what a killed engine left
            self._taken_at[top] = _ticks()
            return self._idle.pop() if self._idle else None

    def wants(self, checkout: Checkout) -> bool:
        return checkout.is_reusable and checkout.top in self._taken_at

    def is_unused(self, checkout: Checkout) -> bool:
        """True only if no process can be using it."""
        top = checkout.top
        return top in self._taken_at and not _is_in_use(top, top, self._taken_at[top])

    def give(self, checkout: Checkout) -> None:
        """Keep it for reuse, or delete it if it cannot be fully cleaned."""
        was_at, home = checkout.top, self._folder / os.urandom(6).hex()
        home.mkdir(parents=True)
        checkout.top = was_at.rename(home / "files")
        with suppress(OSError):
            if not _is_in_use(was_at, checkout.top, self._taken_at[was_at]):
                checkout.look()
                checkout.clear()
                if checkout.is_reusable:
                    checkout.move_index(home / "index")
                    self._idle.append(checkout)
                    return
        remove(home)

    @cached_property
    def _is_possible(self) -> bool:
        if sys.platform != "linux":
            return False
        import psutil

        types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
        above = (str(folder) for folder in self._folder.parents)
        return next((types[folder] for folder in above if folder in types), "") in _LOCAL


def _ticks() -> float:
    """The current time, in the units of a process's start time in /proc."""
    assert sys.platform == "linux"
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def _is_in_use(was_at: Path, top: Path, since: float) -> bool:
    """Whether a process can still reach the folder that has just been moved."""
    seen: set[str] = set()
    # Until nothing is new: a process may fork and exit before it is read.
    while new := set(filter(str.isdigit, os.listdir("/proc"))) - seen:
        seen |= new
        if any(_may_reach(int(pid), was_at, top, since) for pid in new):
            return True
    return False


def _may_reach(pid: int, was_at: Path, top: Path, since: float) -> bool:
    if not _is_running(fields := stat_fields(pid)):
        return False
    process, is_new = Path(f"/proc/{pid}"), int(fields[19]) >= since
    places = (f"{was_at}/", f"{top}/")  # in a sandbox's own mounts it has its old path
    try:
        for name in ("cwd", *(f"fd/{number}" for number in os.listdir(process / "fd"))):
            with suppress(FileNotFoundError):
                if f"{os.readlink(f'{process}/{name}')}/".startswith(places):
                    return True
        held = ((process / name).read_bytes() for name in ("maps", "mountinfo"))
        return is_new and any(os.fsencode(top.parent.name) in text for text in held)
    except OSError:  # another user's process, which may be the step's via sudo or docker
        return is_new and _is_running(stat_fields(pid))


def _is_running(fields: list[bytes]) -> bool:
    """The first thread of a process may have exited while the others work on."""
    flags = int(fields[6]) if fields else _KERNEL_THREAD
    return not (flags & _KERNEL_THREAD or (flags & _EXITING and int(fields[17]) <= 1))
