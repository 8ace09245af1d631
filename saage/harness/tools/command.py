"""The run_command tool."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from saage.harness.policy import lost_work, may_lose_work, outside_grant, refusal
from saage.harness.tools.background import BACKGROUND_SECONDS, start
from saage.harness.tools.base import ToolContext, ToolError
from saage.harness.tools.execution import DEFAULT_SECONDS, execute, printed
from saage.runs.effect_kinds import COMMAND
from saage.shell import commands
from saage.threads import to_its_end


async def run_command(
    ctx: ToolContext,
    command: str,
    timeout: Annotated[float, Meta(gt=0)] | None = None,
    background: bool = False,
) -> str:
    """Run a shell command (bash, if installed) in the workspace, and get its exit code and output.
    Each call is a new shell, with no stdin, editor or pager. Long output is cut to its start and
    end, with the path of a file that has all of it. `timeout` is in seconds (default 600).
    For a server or a long job, set `background`: you get an id for check_command at once, and the
    command runs until your final answer or its `timeout` (default 6 hours)."""
    if not command.strip() or "\0" in command:
        raise ToolError("the command is empty or contains a NUL character")
    if not _has_started(ctx) and (reason := await _refusal(ctx, command)):
        raise ToolError(f"refused: {reason}")
    if background:
        return await start(ctx, command, timeout or BACKGROUND_SECONDS)
    output = await execute(ctx, command, command, timeout or DEFAULT_SECONDS)
    return f"exit code: {output.exit}\n{printed(ctx, output)}".rstrip("\n")


def _has_started(ctx: ToolContext) -> bool:
    """A command that started before a resume is not checked again, as it has changed files."""
    effects = ctx.effects.at("command")
    return bool(effects.intent(commands.LAUNCH) or effects.recorded(COMMAND))


async def _refusal(ctx: ToolContext, command: str) -> str | None:
    bench = ctx.bench
    reason = refusal(command, bench.policy) or outside_grant(command, bench.grant)
    if reason or not may_lose_work(command, bench.policy):
        return reason
    return await to_its_end(lost_work, command, ctx.effects.recorder.folder, bench.workspace)
