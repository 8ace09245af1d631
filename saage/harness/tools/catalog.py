"""The tools that saage brings."""

from __future__ import annotations

from saage.harness.tools import asking, command, finding, git, reading, web, writing
from saage.harness.tools.base import Tool
from saage.harness.tools.signature import builtin


def builtin_tools() -> dict[str, Tool]:
    """By name. The order is fixed, since it is part of the prefix that providers cache."""
    tools = (
        builtin(reading.read_file, "read", concurrent=True),
        builtin(writing.write_file, "edit"),
        builtin(writing.append_file, "edit"),
        builtin(writing.edit_file, "edit"),
        builtin(writing.delete_file, "edit"),
        builtin(finding.list_files, "read", concurrent=True),
        builtin(finding.search_files, "read", concurrent=True),
        builtin(command.run_command, "full"),
        builtin(git.git_status, "read", concurrent=True),
        builtin(git.git_diff, "read", concurrent=True),
        builtin(git.git_add, "full"),
        builtin(git.git_commit, "full"),
        builtin(git.git_branch, "full"),
        builtin(git.git_checkout, "full"),
        builtin(git.git_log, "read", concurrent=True),
        builtin(asking.ask_user, "read"),
        builtin(web.web_search, "read", concurrent=True),
        builtin(web.web_fetch, "read", concurrent=True),
    )
    return {tool.schema.name: tool for tool in tools}
