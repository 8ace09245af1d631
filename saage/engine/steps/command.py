"""`command`: a shell command in the workspace."""

from __future__ import annotations

import asyncio
import re
from dataclasses import replace

from saage.engine import captures, verdicts
from saage.engine.command_text import command_text
from saage.engine.node import StepNode
from saage.engine.outcome import Outcome, StepFailed, failed
from saage.engine.scope import Scope
from saage.errors import StepError
from saage.runs.output import DATA_BYTES, CommandOutput, CommandResult
from saage.shell import commands
from saage.shell.output_files import LARGE_BYTES, last_match
from saage.shell.pipefail import failed_command, with_pipefail, without_notes
from saage.spec import json_schemas, steps
from saage.values import on_screen

_TAIL_BYTES = 2000


class Node(StepNode[steps.Command, commands.Command]):
    def render(self, scope: Scope) -> commands.Command:
        step = self.step
        text = command_text(scope, step)
        errexit = "set -e; " if "\n" in step.run.strip() else ""
        command = commands.Command(
            script=with_pipefail(errexit + text.script, text.shown),
            shown=text.shown,
            cwd=scope.workspace,
            environment=scope.environments.for_step,
            variables={**scope.run.venv_variables(), **scope.isolation.variables, **text.env},
            measure_hw=step.measure_hw,
        )
        executor = step.runs_on and scope.render(step.runs_on).strip()
        if executor and not scope.run.hooks.is_test:
            from saage.engine.executors import on_executor

            command = on_executor(executor, scope, step, command)
        return scope.isolation.access.applied(command)

    async def perform(self, scope: Scope, command: commands.Command) -> Outcome:
        async with scope.changing_files():
            output = await self._run(scope, command)
        if output.stdout.size > LARGE_BYTES:
            # Searching a long log would hold up the other branches.
            outcome = await asyncio.to_thread(self._judge, scope, output)
        else:
            outcome = self._judge(scope, output)
        if (scope.role or scope.judged) and outcome.verdict is None:
            _warn_of_near_verdict(scope, output)
        return outcome

    async def _run(self, scope: Scope, command: commands.Command) -> CommandOutput:
        count = self.step.gpus and scope.count("gpus", self.step.gpus)
        if not count or command.job or scope.run.hooks.is_test:
            return await commands.run_command(scope.effects, command)
        from saage.engine import gpus

        environment = {**command.environment, **command.variables}
        async with gpus.reserved(scope.effects, count, environment) as (effects, devices):
            variables = {**command.variables, gpus.VARIABLE: devices}
            return await commands.run_command(effects, replace(command, variables=variables))

    def _judge(self, scope: Scope, output: CommandOutput) -> Outcome:
        logs = scope.effects.recorder.logs
        metrics = {"exit": output.exit, **output.hardware}
        outcome = Outcome(result=CommandResult(output, logs), metrics=metrics)
        if not output.timed_out and (scope.role is not None or scope.judged):
            outcome.verdict = _verdict(scope, output)
        try:
            outcome.result = self._read(scope, output)
            outcome.passes = outcome.verdict in (None, "pass")
        except StepError as error:
            outcome.metrics["stderr_tail"] = stderr = output.stderr.tail(logs, _TAIL_BYTES)
            stdout = output.stdout.tail(logs, _TAIL_BYTES)
            lines = _last_lines(stdout=stdout, stderr=without_notes(stderr))
            note = scope.isolation.access.explain(scope.effects, stderr + stdout)
            message = "\n".join([f"{error}; {note}" if note else str(error), *lines])
            outcome = failed(scope.path, StepFailed(error.kind, message, outcome))
        if outcome.failure or (scope.judged and not outcome.passes):
            streams = [s for s in (output.stdout, output.stderr) if s.text or s.log]
            share = verdicts.FEEDBACK_CHARS // max(len(streams), 1) - 200
            outcome.feedback = "\n".join(
                s.excerpt(logs, share, names_file=True).rstrip() for s in streams
            )
        return outcome

    def _read(self, scope: Scope, output: CommandOutput) -> CommandResult:
        """Store the captures and return the result, or raise the reason why the step failed."""
        logs = scope.effects.recorder.logs

        def search(pattern: re.Pattern[str]) -> re.Match[str] | None:
            return last_match(output.stdout, logs, pattern)

        if output.timed_out and output.reason:
            raise StepError("timeout", output.reason)
        if output.timed_out:
            limit = scope.effects.limits[-1].seconds
            raise StepError("timeout", f"it ran past its timeout of {limit:g} s, and was stopped")
        values, missing = captures.capture(self.step.set, search)
        scope.store.names.update(values)
        if output.reason:
            raise StepError("job_failed", output.reason)
        if output.exit != 0:
            piped = failed_command(output.stderr.tail(logs, _TAIL_BYTES), output.exit)
            raise StepError("exit", piped or f"the command exited with {output.exit}")
        if missing:
            raise StepError("no_match", f"nothing that it printed on stdout matches {missing}")
        result = CommandResult(output, logs, has_json=self.step.schema is not None)
        if self.step.schema is not None:
            if output.stdout.size > DATA_BYTES:
                raise StepError("schema", "its stdout is over the limit of 64 MiB for JSON")
            try:
                problems = json_schemas.validation_errors(result["json"], self.step.schema)
            except (ValueError, RecursionError) as error:
                raise StepError("schema", f"its stdout is not JSON: {error}") from None
            if problems:
                raise StepError("schema", f"its stdout does not match the schema: {problems}")
        return result


def _last_lines(**tails: str) -> list[str]:
    """Show both streams: tests report failures on stdout, and warnings on stderr."""
    shown = {name: on_screen(tail).rstrip().splitlines()[-10:] for name, tail in tails.items()}
    if not all(shown.values()):
        return [line for lines in shown.values() for line in lines]
    return [line for name, lines in shown.items() for line in (f"--- {name}", *lines)]


def _verdict(scope: Scope, output: CommandOutput) -> str | None:
    logs = scope.effects.recorder.logs
    mention = last_match(output.stdout, logs, verdicts.MENTION, verdicts.in_output)
    return verdicts.in_output(mention) if mention else None


def _warn_of_near_verdict(scope: Scope, output: CommandOutput) -> None:
    """Warn if the last line looks like an attempt at a verdict."""
    line = output.stdout.tail(scope.effects.recorder.logs, 200).rstrip().rpartition("\n")[2]
    mentions = filter(verdicts.is_in_capitals, verdicts.MENTION.finditer(line))
    if output.exit == 0 and (mention := next(mentions, None)):
        choices = verdicts.choices(scope.role or "check")
        scope.warn(f"`{mention[0]}` does not count as a verdict; print {choices} on its own line")
