"""run_command, and the way from any tool to a command."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from saage.errors import StepError
from saage.harness.policy import lost_work, may_lose_work, outside_grant, refusal
from saage.harness.tools.base import RESULT_CHARS, ToolContext, ToolError, outcome_unknown
from saage.harness.write_sandbox import confined, denial_note
from saage.runs.effect_kinds import COMMAND
from saage.runs.effects import TimeLimit
from saage.runs.output import CommandOutput
from saage.shell import commands
from saage.threads import to_its_end

DEFAULT_SECONDS = 600.0
_OUTPUT_BYTES = RESULT_CHARS - 500


async def run_command(
    ctx: ToolContext, command: str, timeout: Annotated[float, Meta(gt=0)] = DEFAULT_SECONDS
) -> str:
    """Run a shell command (bash, if installed) in the workspace, and get its exit code and output.
    Each call is a new shell, with no stdin. Long output is cut to its head and tail.
    `timeout` is in seconds (default 600); give a larger one for a long job."""
    if not command.strip() or "\0" in command:
        raise ToolError("the command is empty or holds a NUL character")
    if not _has_started(ctx) and (reason := await _objection(ctx, command)):
        raise ToolError(f"refused: {reason}")
    output = await execute(ctx, command, command, timeout)
    return f"exit code: {output.exit}\n{printed(ctx, output)}".rstrip("\n")


def _has_started(ctx: ToolContext) -> bool:
    """If so, the files are no longer as they were when it was judged."""
    effects = ctx.effects.at("command")
    return bool(effects.intent(commands.LAUNCH) or effects.recorded(COMMAND))


async def _objection(ctx: ToolContext, command: str) -> str | None:
    bench = ctx.bench
    reason = refusal(command, bench.policy) or outside_grant(command, bench.grant)
    if reason or not may_lose_work(command, bench.policy):
        return reason
    return await to_its_end(lost_work, command, ctx.effects.recorder.folder, bench.workspace)


async def execute(
    ctx: ToolContext,
    script: str,
    shown: str,
    seconds: float = DEFAULT_SECONDS,
    *,
    variables: Mapping[str, str] | None = None,
    repeatable: bool = False,
) -> CommandOutput:
    """Start the command, or adopt the one that an earlier engine started for this call."""
    bench, effects = ctx.bench, ctx.effects.at("command")
    recorder = effects.recorder
    started = recorder.history.intents.get(effects.path)
    limit = TimeLimit(effects.path, seconds, started.clock if started else recorder.clock())
    command = commands.Command(
        script=script,
        shown=shown,
        cwd=bench.workspace,
        environment=bench.environment,
        variables={**bench.variables(), **(variables or {})},
        rerun_if_lost=repeatable,
    )
    try:
        output = await commands.run_command(
            effects.limited(limit), confined(command, bench, recorder)
        )
    except commands.OutcomeUnknown:
        raise outcome_unknown("this command") from None
    except StepError as error:  # it could not start, which the model may be able to mend
        raise ToolError(str(error)) from None
    if output.timed_out:
        raise ToolError(f"timed out after {seconds:g} s, and was stopped\n{printed(ctx, output)}")
    return output


def printed(ctx: ToolContext, output: CommandOutput, heading: str = "stderr:\n") -> str:
    """Both streams, cut so that a long one never crowds out the other."""
    logs = ctx.effects.recorder.logs
    stderr = output.stderr.excerpt(logs, _OUTPUT_BYTES // (3 if output.stdout.log else 1) - 1024)
    stdout = output.stdout.excerpt(logs, _OUTPUT_BYTES - len(stderr))
    if stderr and stdout and not stdout.endswith("\n"):
        stdout += "\n"
    text = stdout + (heading + stderr if stderr else "")
    return text + denial_note(ctx.bench, ctx.effects, output.exit, text)
