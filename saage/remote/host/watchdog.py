"""The process that outlives a run's engine on a rented box, saves the run, and ends the box.

Each run has one. That of a run with `--terminate` and storage holds the Lambda key, and stays
until the box is terminated; any other leaves once its run has stopped and is caught up.
"""

from __future__ import annotations

import fcntl
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.host.layout import HostedRun, box_root, locked, text_of
from saage.remote.protocol import Placement, Shutdown, StartWatchdog
from saage.runs.run_list import read_info
from saage.shell.launch_state import modified

_POLL_SECONDS = 2.0
_RETRY_SECONDS = 60.0


class Box:
    """Tracks whether the machine is idle. Its lock keeps a run from starting during shutdown."""

    def __init__(self) -> None:
        self._root = box_root()
        self.watched = self._root / "watched"  # a copy of each placement that has a watchdog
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
                fcntl.flock(file, fcntl.LOCK_UN)  # else a forked daemon would continue holding it

    def mark_active(self) -> None:
        """Restart the idle timer."""
        with suppress(OSError):
            self._active.touch()
            self.problem.unlink(missing_ok=True)

    def is_at_work(self) -> bool:
        return any(hosted.is_at_work() for hosted in HostedRun.all())

    def active_at(self) -> float:
        return _last(self._active, *(hosted.run.heartbeat for hosted in HostedRun.all()))

    def is_due(self) -> bool:
        shutdown = self.shutdown()
        return shutdown is not None and shutdown.is_due

    def shutdown(self, *, may_end_early: bool = True) -> Shutdown | None:
        """None without `--terminate`. `may_end_early` skips the idle time if all runs are done."""
        hosted_runs, watched = HostedRun.all(), list(self.watched.glob("[!.]*"))
        placements = _placements(hosted_runs)
        for file in watched:
            with suppress(FileNotFoundError):
                placements[file.name] = msgspec.json.decode(file.read_bytes(), type=Placement)
        times = [each.idle_seconds for each in placements.values() if each.ends_instance]
        if not times:
            return None
        left: float | None
        if may_end_early and _have_finished(hosted_runs, watched):
            left = 0.0
        elif self.is_at_work():
            left = None
        else:
            left = max(self.active_at() + max(times) - time.time(), 0.0)
        is_armed = False
        with suppress(FileNotFoundError), locked(self.armed, fcntl.LOCK_EX) as is_free:
            is_armed = not is_free
        return Shutdown(max(times), left, is_armed, text_of(self.problem))


def _placements(hosted_runs: list[HostedRun]) -> dict[str, Placement]:
    return {each.placement_id: each for hosted in hosted_runs if (each := hosted.placement())}


def _have_finished(hosted_runs: list[HostedRun], watched: list[Path]) -> bool:
    """All have completed or failed, and no start has been refused since."""
    infos = [read_info(hosted.run) for hosted in hosted_runs if not hosted.commands_running()]
    ends = [info.updated_at for info in infos if info and info.status in ("completed", "failed")]
    return len(ends) == len(hosted_runs) and max(ends, default=0) > _last(*watched)


def _last(*files: Path) -> float:
    return max((modified(str(file)) for file in files), default=0)


def start_watchdog(request: StartWatchdog) -> None:
    """The new watchdog replaces the run's earlier one."""
    box, placement = Box(), request.placement
    box.watched.mkdir(exist_ok=True)
    if request.cloud_key:  # and those whose runs were refused or deleted
        for placement_id in os.listdir(box.watched) - _placements(HostedRun.all()).keys():
            (box.watched / placement_id).unlink(missing_ok=True)
    write_whole(box.watched / placement.placement_id, msgspec.json.encode(placement))
    stamp = (box.watched / placement.placement_id).stat().st_mtime_ns
    # A shell starts it again, since `pkill python` would end it together with the engine. The
    # shell reads this from a pipe and `printf` is built in, so no file or argument has a secret.
    given = shlex.quote(msgspec.json.encode((request, stamp)).decode())
    program = shlex.join([sys.executable, "-I", sys.argv[0], "watchdog"])
    script = f"until printf %s {given} | {program}; do sleep 1; done\n"
    with box.armed.open("a") as armed, (box_root() / "watchdog.log").open("a") as log:
        if request.cloud_key:
            fcntl.flock(armed, fcntl.LOCK_SH)
            os.set_inheritable(armed.fileno(), True)
        shell = subprocess.Popen(
            ["sh"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            close_fds=False,  # it keeps that lock, and the one that spares this saage's install
            start_new_session=True,
        )
    assert shell.stdin
    with shell.stdin:
        shell.stdin.write(script.encode())


def watch() -> None:
    request, stamp = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[StartWatchdog, int])
    os.environ.update(request.environment)
    box, placement = Box(), request.placement
    is_caught_up = False

    def is_wanted() -> bool:
        with suppress(FileNotFoundError):
            is_latest = (box.watched / placement.placement_id).stat().st_mtime_ns == stamp
            return is_latest and not box.terminated.exists()
        return False

    while is_wanted() and (request.cloud_key or not is_caught_up):
        time.sleep(max(min(placement.idle_seconds / 4, _POLL_SECONDS), 0.1))
        if box.is_at_work():
            box.mark_active()
        try:
            with suppress(BlockingIOError), box.lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                if not is_wanted():
                    return
                if not is_caught_up:
                    is_caught_up = _catch_up_own(placement)
                if request.cloud_key and not box.is_at_work() and box.is_due():
                    _end_box(box, request)
        except (UsageError, OSError) as error:
            with suppress(OSError):
                said = f"the machine was not terminated, and is still billing: {error}"
                write_whole(box.problem, said.encode(errors="replace"))
            time.sleep(min(max(placement.idle_seconds, 1), _RETRY_SECONDS))


def _catch_up_own(placement: Placement) -> bool:
    """Checkpoint this run, whose secrets only this watchdog has. False while it is running."""
    for hosted in HostedRun.all():
        if (found := hosted.placement()) and found.placement_id == placement.placement_id:
            if hosted.is_at_work():
                return False
            from saage.remote.host.checkpoints import catch_up

            catch_up(hosted, found)
    return True


def _end_box(box: Box, request: StartWatchdog) -> None:
    from saage.remote.host.checkpoints import catch_up
    from saage.remote.host.upload import upload
    from saage.remote.lambda_cloud import Lambda
    from saage.remote.s3 import Bucket

    active_at = box.active_at()
    for hosted in HostedRun.all():
        state, placement = hosted.state(), hosted.placement()
        if placement and hosted.has_begun() and not (state.is_safe and state.status == "completed"):
            catch_up(hosted, placement)
            saved = upload(hosted, placement, Bucket(request.storage, placement), whole=True)
            if saved is None or saved.latest.unsaved:
                raise UsageError(f"it has the only copy of some files of run {placement.run_id}")
    # A start that came meanwhile is waiting for the lock, and keeps the box.
    if box.active_at() == active_at and request.placement.ends_instance:
        Lambda(request.cloud_key, request.cloud_url).terminate(request.placement.ends_instance)
        box.terminated.touch()
