"""The `Executor` protocol, which Slurm, Ray and plug-ins implement, and how to get one."""

from __future__ import annotations

import os
from contextlib import suppress
from pkgutil import resolve_name
from typing import Literal, NamedTuple, Protocol, cast

from saage import plugins
from saage.config.executors import BUILT_IN_EXECUTORS, ExecutorSpec, PluginSpec
from saage.errors import UsageError
from saage.runs.folder import RunFolder
from saage.shell.base import Job
from saage.shell.script import Command

PREFIX = "saage-"  # of every job's name

Phase = Literal[
    "queued",
    "running",
    "ended",  # by itself, with an exit code to collect
    "failed",  # the scheduler failed it, and a retry would fail too
    "timed_out",
    "cancelled",
    "lost",  # pre-empted, or its node failed
    "unstarted",  # it never began, and never will
]


class JobStatus(NamedTuple):
    phase: Phase
    detail: str = ""  # follows the job's name in a sentence
    at: float = 0.0  # when it ended, if the scheduler says

    @property
    def is_active(self) -> bool:
        return self.phase in ("queued", "running")


class NoAnswer(Exception):
    """Nothing is known: the request may have been carried out, and any job may be running."""


class QueueFull(Exception):
    """The scheduler takes no more jobs for now."""


class Executor(Protocol):
    """Made from its spec and the spool: the run's folder for output, with a slash at its end.

    Any method may block, and may raise NoAnswer. A job's files in the spool start with its name.
    """

    def submit(self, name: str, job: Job, command: Command) -> None:
        """Start a job. StepError and QueueFull mean that there is none.

        A built-in executor makes the file RECEIPT just before it sends.
        """

    def jobs(self) -> dict[str, JobStatus]:
        """All of saage's jobs that the scheduler knows, by name, in one query."""

    def trace(self, name: str) -> JobStatus | None:
        """The status of a job that the scheduler does not list, if anything shows it."""

    def withdraw(self, name: str) -> bool:
        """Make sure that a job can never begin. False if it has begun."""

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
    return _create(job.spec, os.path.join(os.path.abspath(folder.spool), ""))


def check_plugin(spec: PluginSpec) -> None:
    """Raises `UsageError` if it does not load, refuses its settings or lacks a method."""
    executor = _create(spec, spool="")
    methods = (name for name in vars(Executor) if not name.startswith("_"))
    if missing := [name for name in methods if not hasattr(executor, name)]:
        raise UsageError(f"the executor plug-in '{spec.name}' has no `{missing[0]}` method")


def _create(spec: ExecutorSpec, spool: str) -> Executor:
    if isinstance(spec, PluginSpec):
        return cast(Executor, plugins.create("executor", spec.name, spec, spool))
    built_in = resolve_name(BUILT_IN_EXECUTORS[str(spec.__struct_config__.tag)])
    return cast(Executor, built_in(spec, spool))
