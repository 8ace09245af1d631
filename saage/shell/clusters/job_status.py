"""How a job is doing, for a process that is not waiting for it.

The scheduler's last answer lies in the spool, so that a look at many jobs is one query.
"""

from __future__ import annotations

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from saage.runs.folder import RunFolder
from saage.shell.clusters.base import JobStatus, NoAnswer, executor_for
from saage.shell.launches import FETCHED, NOTES, RECEIPT, STOPPED, State, modified
from saage.shell.relay import EXIT
from saage.shell.system import Job, Launch
from saage.values import seconds


class _Answer(msgspec.Struct):
    at: float
    jobs: dict[str, JobStatus] | None  # None if there was none


def status_of(
    seen: JobStatus, is_stopped: bool
) -> Literal["unstarted", "running", "finished", "lost"]:
    """A job that saage itself cancelled runs again. One that someone else did has failed."""
    if seen.is_active:
        return "running"
    if seen.phase == "lost" or (seen.phase == "cancelled" and is_stopped):
        return "lost"
    return "unstarted" if seen.phase == "unstarted" else "finished"


def glance(launch: Launch, folder: RunFolder, fetch: bool = False) -> State:
    job, name, stem = launch.job, launch.token, str(folder.spool / launch.token)
    assert job is not None
    answer = _last_answer(job, folder)
    if answer.jobs is None:
        return State("running", answer.at)
    seen = answer.jobs.get(name) or executor_for(job, folder).trace(name)
    if fetch and seen and seen.phase != "queued":
        _fetch_once(launch.token, job, folder, answer)
    if seen is not None and seen.is_active:
        return State("running", time.time())
    files = max(modified(stem + suffix) for suffix in (RECEIPT, EXIT, NOTES, STOPPED))
    if seen is None:
        return State("lost", files)
    return State(status_of(seen, Path(stem + STOPPED).exists()), seen.at or files)


def forget_listing(job: Job, folder: RunFolder) -> None:
    _answer_file(job, folder).unlink(missing_ok=True)


def _fetch_once(name: str, job: Job, folder: RunFolder, answer: _Answer) -> None:
    """Once for each answer, however often a reader asks."""
    stamp = folder.spool / (name + FETCHED)
    with suppress(NoAnswer, OSError):
        if not stamp.exists() or stamp.read_text() != str(answer.at):
            stamp.write_text(str(answer.at))
            executor_for(job, folder).fetch(name)


def _last_answer(job: Job, folder: RunFolder) -> _Answer:
    file = _answer_file(job, folder)
    with suppress(OSError, msgspec.DecodeError):  # another process may be writing it
        answer = msgspec.json.decode(file.read_bytes(), type=_Answer)
        if 0 <= time.time() - answer.at < seconds(job.spec.poll):
            return answer
    jobs = None
    with suppress(NoAnswer):
        jobs = executor_for(job, folder).jobs()
    answer = _Answer(time.time(), jobs)
    with suppress(OSError):
        file.write_bytes(msgspec.json.encode(answer))
    return answer


def _answer_file(job: Job, folder: RunFolder) -> Path:
    return folder.spool / f"{hashlib.sha256(repr(job.spec).encode()).hexdigest()[:16]}.jobs"
