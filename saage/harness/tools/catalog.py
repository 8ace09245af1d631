"""The built-in tools, and those that installed packages add."""

from __future__ import annotations

from collections.abc import Iterable

from saage import plugins
from saage.harness.tools import background, command, git, list_and_search, read, web, write
from saage.harness.tools.base import Tool, ToolContext, ToolError
from saage.harness.tools.signature import builtin, from_function


def builtin_tools() -> dict[str, Tool]:
    """By name. The order is fixed, since it is part of the prefix that providers cache."""
    tools = (
        builtin(read.read_file, "read", concurrent=True),
        builtin(write.write_file, "edit"),
        builtin(write.append_file, "edit"),
        builtin(write.edit_file, "edit"),
        builtin(write.delete_file, "edit"),
        builtin(list_and_search.list_files, "read", concurrent=True),
        builtin(list_and_search.search_files, "read", concurrent=True),
        builtin(command.run_command, "full"),
        builtin(background.check_command, "full"),
        builtin(git.git_status, "read", concurrent=True),
        builtin(git.git_diff, "read", concurrent=True),
        builtin(git.git_add, "full"),
        builtin(git.git_commit, "full"),
        builtin(git.git_branch, "full"),
        builtin(git.git_checkout, "full"),
        builtin(git.git_log, "read", concurrent=True),
        builtin(ask_user, "read"),
        builtin(web.web_search, "read", concurrent=True),
        builtin(web.web_fetch, "read", concurrent=True),
        builtin(give_up, "read", ends=True),
    )
    return {tool.schema.name: tool for tool in tools}


def plugin_tools(names: Iterable[str]) -> dict[str, Tool]:
    return {name: from_function(plugins.load("tool", name), name) for name in names}


async def give_up(ctx: ToolContext, reason: str) -> str:
    """Give up on an impossible task: it contradicts itself, a test is wrong, or it needs something
    that only a person can provide. Do not use it for a task that is just hard. The step fails with
    no retry, and a person reads `reason`, so say what you found and what they should do."""
    if not reason.strip():
        raise ToolError("give a reason")
    return "The step has ended, and a person will read your reason."


async def ask_user(ctx: ToolContext, prompt: str) -> str:
    """Ask the user a question, and wait for the answer. That may take hours, so ask only what you
    cannot find out or decide yourself."""
    if ctx.bench.ask is None:
        raise ToolError("there is no terminal, so nobody can answer. Continue without asking.")
    try:
        answer = await ctx.bench.ask(ctx.effects, prompt)
    except EOFError:
        raise ToolError("there was no answer. Continue without asking.") from None
    return answer or "[The answer was empty.]"
