"""Runs a tool call under an intent, so that a resume never repeats it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from saage.harness.tools.base import ToolContext, ToolError
from saage.runs.effect_kinds import Kind

CALL = Kind("call", str)  # the name of the tool


async def at_most_once(ctx: ToolContext, name: str, perform: Callable[[], Awaitable[str]]) -> str:
    """For a call whose effect cannot be looked up afterwards."""
    if ctx.effects.intent(CALL) is not None:
        raise outcome_unknown(name)
    await ctx.effects.intend(CALL, name)
    return await perform()


def outcome_unknown(what: str) -> ToolError:
    return ToolError(
        f"the run stopped while {what} was under way, so its outcome is unknown. It was not"
        " repeated. Check whether it took effect before you try it again."
    )
