"""What running jobs needs of a scheduler. To add one, write such a class and a config type."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Literal, NamedTuple, Protocol

from saage.config import SlurmSpec
from saage.runs.folder import RunFolder
from saage.shell.script import Command
from saage.shell.system import Job

PREFIX = "saage-"  # of every job's name

Phase = Literal[
    "queued",
    "running",
    "ended",  # by itself, with an exit code to collect
    "failed",  # by the scheduler's doing, in a way that another try would too
    "timed_out",
    "cancelled",
    "lost",  # pre-empted, or its node failed
    "unstarted",  # it never began, and never will
]


class Sighting(NamedTuple):
    phase: Phase
    detail: str = ""  # follows the job's name in a sentence
    at: float = 0.0  # when it ended, if the scheduler says

    @property
    def is_active(self) -> bool:
        return self.phase in ("queued", "running")


class NoAnswer(Exception):
    """Nothing is known: the request may have been carried out, and any job may be running."""


class Full(Exception):
    """The scheduler takes no more jobs for now."""


class Executor(Protocol):
    """Any method may block, and may raise NoAnswer. A job's files in the spool bear its name."""

    def submit(self, name: str, job: Job, command: Command) -> None:
        """Makes the file RECEIPT before it sends. StepError and Full mean that there is no job."""

    def jobs(self) -> dict[str, Sighting]:
        """All of saage's jobs that the scheduler knows, by name, in one query."""

    def trace(self, name: str) -> Sighting | None:
        """What can be told of a job that the scheduler does not list."""

    def withdraw(self, name: str) -> bool:
        """See to it that a job can never begin. False if it is too late for that."""

    def cancel(self, name: str) -> None:
        """Ask for the job's end. One that is over or unknown is no error."""

    def fetch(self, name: str) -> None:
        """Bring its output so far to the spool."""

    def collect(self, name: str, job: Job) -> int | None:
        """An ended job's exit code, once all its output and files are here. May raise StepError."""


def refresh(folder: str) -> None:
    """NFS remembers that a name was missing, until its folder is opened again."""
    with suppress(OSError):
        os.scandir(folder).close()


def executor_for(job: Job, folder: RunFolder) -> Executor:
    spool = os.path.join(os.path.abspath(folder.spool), "")
    if isinstance(job.spec, SlurmSpec):
        from saage.shell.clusters.slurm import Slurm

        return Slurm(job.spec, spool)
    from saage.shell.clusters.ray import Ray

    return Ray(job.spec, spool)
