"""Measures what an evaluation uses, and says how many of them this machine holds at once.

Cores are counted as threads that are ready to run, and time as it would pass on an idle machine.
So neither depends on what else was running.
"""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from saage.shell.leftovers import is_marked
from saage.shell.processes import LINUX, read_proc

ROOT = Path("/")  # of /proc/self/cgroup and /sys
GPU_DEVICE = re.compile(r"/dev/(nvidia-uvm|kfd|dxg)")  # CUDA, ROCm, and either under WSL

_LEAST_CPU_SECONDS = 0.1  # a command with less has only started a program or two
_BUSY_SHARE = 0.1  # of its time; with less, it mostly waits
_PEAK_SHARE = 0.25  # of its busy time; with less, threads only happened to overlap
_LONG_SECONDS = 5.0  # a stretch this long counts, whatever its share
_LEAST_MEMORY = 50_000_000
_SPARE_MEMORY = 1.1
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
_OWN_SHARE = 0.02  # of one core, for sampling


class Load(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one evaluation uses."""

    cores: int = 0  # at its busy stretches
    pinned: tuple[int, ...] = ()  # the processors that it keeps to, if it chose its own
    memory: int = 0  # bytes, at the peak
    gpu: bool = False


class Room(msgspec.Struct, frozen=True):
    count: int | None  # None for no limit
    why: str  # what the evaluation does, as in "keeps 1 core busy, of 2 available"


def room_for(load: Load) -> Room:
    rooms = [(1, "uses a GPU without `gpus`")] if load.gpu else []
    if load.cores:
        cores = _cores(load.pinned or _affinity(os.getpid()))
        busy = "1 core" if load.cores == 1 else f"{load.cores} cores"
        among = "that it is pinned to" if load.pinned else "available"
        rooms.append((int(cores / load.cores), f"keeps {busy} busy, of {cores:g} {among}"))
    if load.memory:
        with suppress(OSError):
            free = _free_memory()
            why = f"takes {load.memory / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free"
            rooms.append((int(free / load.memory / _SPARE_MEMORY), why))
    if not rooms:
        return Room(None, "")
    count, why = min(rooms, key=lambda room: room[0])
    return Room(max(count, 1), why)


class _Sample(NamedTuple):
    seconds: float
    cores: int
    pinned: tuple[int, ...]


class Meter:
    """Watches the processes that have `mark`, from a thread that nothing waits for."""

    def __init__(self, mark: str, environment: Mapping[str, str]) -> None:
        self._mark, self._environment = mark, environment
        self._stopped = threading.Event()
        self._known: dict[int, psutil.Process | None] = {}  # None for those of others
        self._samples: list[_Sample] = []
        self._cpu = self._most_cpu = 0.0
        self._memory = 0
        self._memory_due = 0.0
        self._gpu = False

    def __enter__(self) -> Meter:
        with suppress(RuntimeError):  # no more threads
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    @property
    def load(self) -> Load:
        samples = self._samples[:] if self._most_cpu >= _LEAST_CPU_SECONDS else []
        cores = _busy_cores(samples)
        memory = self._memory if self._memory >= _LEAST_MEMORY else 0
        return Load(cores, _pinned(samples) if cores else (), memory, self._gpu)

    def _watch(self) -> None:
        """Samples less often as time goes on, so as not to slow a command that is being timed."""
        pause, age, gpu_due, last = _SHORTEST_PAUSE, 0.0, 0.0, time.monotonic()
        with suppress(OSError):
            self._processes()
        while not self._stopped.wait(pause):
            now, spent = time.monotonic(), time.thread_time()
            with suppress(OSError, psutil.Error):
                if processes := self._processes():
                    age += now - last
                    self._sample(processes, now - last)
                if processes and not self._gpu and age >= gpu_due:
                    gpu_due = min(age * 2 + 0.2, age + 30)
                    self._gpu = any(map(_has_gpu_open, processes)) or self._is_on_gpu(processes)
            last, cost = now, time.thread_time() - spent
            pause = max(_SHORTEST_PAUSE, min(age / 20, _LONGEST_PAUSE), cost / _OWN_SHARE)

    def _processes(self) -> list[psutil.Process]:
        """Unlike `leftovers.find`, this reads each process of the machine only once."""
        self._known = {
            pid: self._known[pid] if pid in self._known else self._if_marked(pid)
            for pid in psutil.pids()
        }
        return [process for process in self._known.values() if process]

    def _if_marked(self, pid: int) -> psutil.Process | None:
        with suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            # A shell of ours is left out: its times are those of every command that it has run.
            if (parent := process.ppid()) != os.getpid() and (
                self._known.get(parent) or is_marked(pid, self._mark)
            ):
                return process
        return None

    def _sample(self, processes: list[psutil.Process], seconds: float) -> None:
        ready = [thread for process in processes for thread in _ready_threads(process.pid)]
        allowed = {cpu for thread in ready for cpu in _affinity(thread)}
        cpu, sizes = 0.0, {}
        for process in processes:
            with suppress(OSError, psutil.Error):
                cpu += sum(process.cpu_times()[:4])  # with the children that it has waited for
                memory = process.memory_info()
                sizes[process] = memory.rss - getattr(memory, "shared", 0)
        used, self._cpu, self._most_cpu = max(cpu - self._cpu, 0), cpu, max(cpu, self._most_cpu)
        if not sizes:
            return
        cores = min(len(ready), len(allowed)) if LINUX else math.ceil(used / seconds - 0.25)
        pinned = () if allowed == set(_affinity(os.getpid())) else tuple(sorted(allowed))
        self._samples.append(
            _Sample(min(seconds, used / cores) if cores else seconds, cores, pinned)
        )
        self._weigh(sizes)

    def _weigh(self, sizes: dict[psutil.Process, int]) -> None:
        """Forked workers share pages. Finding each one's part is slow, so it is done seldom."""
        self._memory = max(self._memory, *sizes.values())
        began = time.monotonic()
        may_be_more = sum(sizes.values()) > max(self._memory * _SPARE_MEMORY, _LEAST_MEMORY)
        if may_be_more and began >= self._memory_due:
            spent, total = time.thread_time(), 0
            for process, size in sizes.items():
                with suppress(OSError, psutil.Error):
                    total += min(size, process.memory_full_info().pss) if LINUX else size
            self._memory = max(self._memory, total)
            self._memory_due = began + (time.thread_time() - spent) / _OWN_SHARE

    def _is_on_gpu(self, processes: list[psutil.Process]) -> bool:
        if program := shutil.which("nvidia-smi", path=self._environment.get("PATH")):
            query = [program, "--query-compute-apps=pid", "--format=csv,noheader"]
            with suppress(subprocess.TimeoutExpired):
                listed = subprocess.run(
                    query, env=self._environment, input=b"", capture_output=True, timeout=5
                ).stdout.split()
                return any(b"%d" % process.pid in listed for process in processes)
        return False


def _busy_cores(samples: Sequence[_Sample]) -> int:
    """The most cores that were busy together, for a fair share of the time or a long stretch."""

    def stretches(cores: int) -> list[float]:
        runs = groupby(samples, lambda sample: sample.cores >= cores)
        return [sum(sample.seconds for sample in run) for is_busy, run in runs if is_busy]

    busy = sum(stretches(1))
    mostly_waits = busy <= _BUSY_SHARE * sum(sample.seconds for sample in samples)
    for cores in sorted({sample.cores for sample in samples} - {0}, reverse=True):
        found = stretches(cores)
        if max(found) >= _LONG_SECONDS or (not mostly_waits and sum(found) >= _PEAK_SHARE * busy):
            return cores
    return 0


def _pinned(samples: Sequence[_Sample]) -> tuple[int, ...]:
    seconds: Counter[tuple[int, ...]] = Counter()
    for sample in samples:
        if sample.cores:
            seconds[sample.pinned] += round(sample.seconds * 1000)
    busy = seconds.total()
    del seconds[()]
    return seconds.most_common(1)[0][0] if seconds.total() > _PEAK_SHARE * busy else ()


def _ready_threads(pid: int) -> Iterator[int]:
    with suppress(OSError):  # it has ended, or this is not Linux
        for thread in os.listdir(f"/proc/{pid}/task"):
            if read_proc(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1] == b"R":
                yield int(thread)


def _has_gpu_open(process: psutil.Process) -> bool:
    """This works in a container too, where nvidia-smi lists no pids or the host's."""
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{process.pid}/fd"):
            with suppress(OSError):
                if GPU_DEVICE.fullmatch(os.readlink(f"/proc/{process.pid}/fd/{descriptor}")):
                    return True
    return False


def _affinity(thread: int) -> Sequence[int]:
    if sys.platform == "linux":
        with suppress(OSError):
            return sorted(os.sched_getaffinity(thread))
    return ()


def _cores(processors: Sequence[int]) -> float:
    """Two hardware threads of one core slow each other down, so they count as one."""
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {tuple(_words(ROOT / siblings.format(cpu))) or cpu for cpu in processors}
    limits: list[float] = [len(physical) or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        quota = _words(*(folder / n for n in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")))
        if len(quota) == 2 and quota[0].isdecimal():  # else "max" or -1
            limits.append(int(quota[0]) / int(quota[1]))
    return min(limits)


def _free_memory() -> int:
    free = [psutil.virtual_memory().available]
    for folder in _cgroups("memory"):
        names = ("max", "current", "limit_in_bytes", "usage_in_bytes")
        sizes = _words(*(folder / f"memory.{name}" for name in names))
        if len(sizes) == 2 and sizes[0].isdecimal():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The usage includes cached files, which give way.
            cached = (
                stat.get(f"total_{n}", stat.get(n, 0)) for n in ("active_file", "inactive_file")
            )
            free.append(int(sizes[0]) - int(sizes[1]) + sum(map(int, cached)))
    return max(min(free), 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's group and those above it. In a container, only the top one may be there."""
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, or version 1
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield ROOT / "sys/fs/cgroup" / controllers / folder


def _words(*files: Path) -> list[str]:
    return [word for file in files for word in _text(file).split()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
