"""Whether a rented box is idle, and the lock that keeps its end and a new start apart."""

from __future__ import annotations

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from saage.remote.host.layout import Berth, box_root, locked, text_of
from saage.remote.protocol import Job, Shutdown
from saage.runs.run_info import read_info
from saage.shell.launches import modified


class Box:
    def __init__(self) -> None:
        self._root = box_root()
        self.watched = self._root / "watched"  # for each stint, the job of its watchdog
        self.armed = self._root / "armed"  # locked by each watchdog that can terminate the box
        self.problem = self._root / "problem"  # why the last try at that failed
        self.terminated = self._root / "terminated"  # a box answers for a while after its end
        self._active = self._root / "active"

    @contextmanager
    def lock(self, how: int) -> Iterator[None]:
        """Shared to start a run; exclusive to save the runs and end the box."""
        with (self._root / "start.lock").open("a") as file:
            fcntl.flock(file, how)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # else a forked keeper would go on holding it

    def mark_active(self) -> None:
        """The idle time begins again."""
        with suppress(OSError):
            self._active.touch()
            self.problem.unlink(missing_ok=True)

    def is_at_work(self) -> bool:
        return any(berth.is_at_work() for berth in Berth.all())

    def active_at(self) -> float:
        return _last(self._active, *(berth.run.heartbeat for berth in Berth.all()))

    def is_due(self) -> bool:
        shutdown = self.shutdown()
        return shutdown is not None and shutdown.is_due

    def shutdown(self, *, may_end_early: bool = True) -> Shutdown | None:
        """None unless some run has `--terminate`. Early is as soon as all runs have finished."""
        berths, watched = Berth.all(), list(self.watched.glob("[!.]*"))
        jobs = {job.stint: job for berth in berths if (job := berth.job())}
        for file in watched:
            with suppress(FileNotFoundError):
                jobs[file.name] = msgspec.json.decode(file.read_bytes(), type=Job)
        if not (times := [job.idle_seconds for job in jobs.values() if job.ends_instance]):
            return None
        left: float | None
        if may_end_early and _have_finished(berths, watched):
            left = 0.0
        elif self.is_at_work():
            left = None
        else:
            left = max(self.active_at() + max(times) - time.time(), 0.0)
        is_armed = False
        with suppress(FileNotFoundError), locked(self.armed, fcntl.LOCK_EX) as is_free:
            is_armed = not is_free
        return Shutdown(max(times), left, is_armed, text_of(self.problem))


def _have_finished(berths: list[Berth], watched: list[Path]) -> bool:
    """All have completed or failed, and no start has been refused since."""
    infos = [read_info(berth.run) for berth in berths if not berth.commands_running()]
    ends = [info.updated_at for info in infos if info and info.status in ("completed", "failed")]
    return len(ends) == len(berths) and max(ends, default=0) > _last(*watched)


def _last(*files: Path) -> float:
    return max((modified(str(file)) for file in files), default=0)
