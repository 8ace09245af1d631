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
from contextlib import suppress

import msgspec

from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.host.idle import Box
from saage.remote.host.layout import Berth, box_root
from saage.remote.protocol import Job, StartWatchdog

_POLL_SECONDS = 2.0
_RETRY_SECONDS = 60.0


def start_watchdog(request: StartWatchdog) -> None:
    """It takes the place of the run's earlier one."""
    box, job = Box(), request.job
    box.watched.mkdir(exist_ok=True)
    if request.cloud_key:  # and of those whose runs were refused or deleted
        stints = {found.stint for berth in Berth.all() if (found := berth.job())}
        for stint in set(os.listdir(box.watched)) - stints:
            (box.watched / stint).unlink(missing_ok=True)
    write_whole(box.watched / job.stint, msgspec.json.encode(job))
    stamp = (box.watched / job.stint).stat().st_mtime_ns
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
    box, job = Box(), request.job
    is_caught_up = False

    def is_wanted() -> bool:
        with suppress(FileNotFoundError):
            is_latest = (box.watched / job.stint).stat().st_mtime_ns == stamp
            return is_latest and not box.terminated.exists()
        return False

    while is_wanted() and (request.cloud_key or not is_caught_up):
        time.sleep(max(min(job.idle_seconds / 4, _POLL_SECONDS), 0.1))
        if box.is_at_work():
            box.mark_active()
        try:
            with suppress(BlockingIOError), box.lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                if not is_wanted():
                    return
                if not is_caught_up:
                    is_caught_up = _catch_up_own(job)
                if request.cloud_key and not box.is_at_work() and box.is_due():
                    _end_box(box, request)
        except (UsageError, OSError) as error:
            with suppress(OSError):
                said = f"the box was not terminated, and is still billing: {error}"
                write_whole(box.problem, said.encode(errors="replace"))
            time.sleep(min(max(job.idle_seconds, 1), _RETRY_SECONDS))


def _catch_up_own(job: Job) -> bool:
    """Another run's watchdog would lack the secrets to mask with. False while it is at work."""
    for berth in Berth.all():
        if (found := berth.job()) and found.stint == job.stint:
            if berth.is_at_work():
                return False
            from saage.remote.host.last_checkpoint import catch_up

            catch_up(berth, found)
    return True


def _end_box(box: Box, request: StartWatchdog) -> None:
    from saage.remote.host.last_checkpoint import catch_up
    from saage.remote.host.upload import upload
    from saage.remote.lambda_cloud import Lambda
    from saage.remote.s3 import Bucket

    active_at = box.active_at()
    for berth in Berth.all():
        standing, job = berth.standing(), berth.job()
        if job and berth.has_begun() and not (standing.is_safe and standing.status == "completed"):
            catch_up(berth, job)
            saved = upload(berth, job, Bucket(request.storage, job), whole=True)
            if saved is None or saved.latest.unsaved:
                raise UsageError(f"it holds the only copy of some files of run {job.run_id}")
    # A start that came meanwhile is waiting for the lock, and keeps the box.
    if box.active_at() == active_at and request.job.ends_instance:
        Lambda(request.cloud_key, request.cloud_url).terminate(request.job.ends_instance)
        box.terminated.touch()
