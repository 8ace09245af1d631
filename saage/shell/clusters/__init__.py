"""Commands as jobs on a cluster, and the names that an executor plug-in imports.

Only a run that has such a job imports this.
"""

from saage.config.executors import PluginSpec
from saage.errors import StepError
from saage.shell.base import Job
from saage.shell.clusters.base import Executor, JobStatus, NoAnswer, QueueFull
from saage.shell.script import Command

__all__ = [
    "Command",
    "Executor",
    "Job",
    "JobStatus",
    "NoAnswer",
    "PluginSpec",
    "QueueFull",
    "StepError",
]
