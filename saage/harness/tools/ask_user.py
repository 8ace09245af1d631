"""ask_user."""

from __future__ import annotations

from saage.harness.tools.base import ToolContext, ToolError


async def ask_user(ctx: ToolContext, prompt: str) -> str:
    """Ask the person at the terminal a question, and wait for the answer."""
    if ctx.bench.ask is None:
        raise ToolError("there is no terminal, so nobody can answer. Go on without asking.")
    try:
        answer = await ctx.bench.ask(ctx.effects.recorder.masker.text(prompt))
    except EOFError:
        raise ToolError("the terminal closed with no answer. Go on without asking.") from None
    return answer or "[The answer was empty.]"
