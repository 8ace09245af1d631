"""`runs_on`: turns a command into a job for one of the config's executors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from saage.config import RaySpec, saage_home
from saage.config.executors import PluginSpec
from saage.engine.scope import Scope
from saage.errors import StepError, UsageError
from saage.shell.clusters.base import check_plugin
from saage.shell.commands import Command, Job
from saage.spec import steps


def on_executor(name: str, scope: Scope, step: steps.Command, command: Command) -> Command:
    if problem := scope.run.unknown_executor(name):
        raise StepError("expression", f"it {problem}")
    if command.measure_hw:
        scope.warn("`measure_hw` only measures this machine, so it is ignored for a cluster job")
    spec = scope.run.config.executors[name]
    if isinstance(spec, PluginSpec):
        try:
            check_plugin(spec)  # a `runs_on` that is a template was not checked before the run
        except UsageError as error:
            raise StepError("job_failed", str(error)) from None
    job = Job(name, spec, str(scope.workspace))
    command = replace(command, job=job, gpus=scope.count("gpus", step.gpus), measure_hw=False)
    if not isinstance(spec, RaySpec):
        return command
    # A Ray node has its own environment. Without a shared disk, it has none of our paths either.
    command = replace(
        command, environment=scope.environments.secrets, may_have_moved=scope.run.forced
    )
    if spec.shared:
        return command
    return replace(
        command,
        job=Job(name, spec, job.cwd, (*spec.keep, *scope.keep)),
        variables={variable: command.variables[variable] for variable in step.env},
        files=partial(_unignored, scope.workspace),
    )


def _unignored(workspace: Path) -> Iterator[str]:
    from saage.workspace.walk import walk

    return (name for name, _ in walk(workspace, workspace, saage_home()))
