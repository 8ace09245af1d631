"""Tool allow-lists: the valid entries, and what a list lets an agent call."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from saage import plugins
from saage.errors import did_you_mean

DEFAULT_TOOLS = (
    "read_file",
    "write_file",
    "append_file",
    "edit_file",
    "delete_file",
    "list_files",
    "search_files",
    "run_command",
    "git_status",
    "git_diff",
    "git_add",
    "git_commit",
    "git_branch",
    "git_checkout",
    "git_log",
)
NAMED_ONLY_TOOLS = ("ask_user", "web_search", "web_fetch", "give_up")
_CHECK_COMMAND = "check_command"  # it comes with run_command, named or not
READING_TOOLS = (
    *("read_file", "list_files", "search_files", "git_status", "git_diff", "git_log"),
    *NAMED_ONLY_TOOLS,
)

_CLAUDE_NAMES = {
    "Read": "read_file",
    "Write": "write_file",
    "Edit": "edit_file",
    "MultiEdit": "edit_file",
    "Glob": "list_files",
    "LS": "list_files",
    "Grep": "search_files",
    "Bash": "run_command",
    "WebFetch": "web_fetch",
    "WebSearch": "web_search",
    "AskUserQuestion": "ask_user",
}
# Claude's tools with no counterpart here. They grant nothing, and published skills still load.
_CLAUDE_ONLY = re.compile(
    r"Agent|BashOutput|Cron(Create|Delete|List)|(Enter|Exit)(PlanMode|Worktree)|Kill(Bash|Shell)"
    r"|LSP|(ListMcpResources|ReadMcpResource)(Tool)?|(MCP|Tool)Search|Monitor|Notebook(Edit|Read)"
    r"|PowerShell|SendMessage|Skill|SlashCommand|Task(Create|Get|List|Output|Stop|Update)?"
    r"|Team(Create|Delete)|Todo(Read|Write)"
)
_ENTRY = re.compile(r"\s*([^\s()]+)\s*(?:\((.*)\))?\s*", re.DOTALL)
_MCP = re.compile(r"mcp__[\w.-]+?(__[\w.*-]+)?")


def split_tools(text: str) -> tuple[str, ...]:
    """Split at commas and spaces, except inside parentheses."""
    entries, depth = [""], 0
    for char in text:
        depth += (char == "(") - (char == ")")
        if depth <= 0 and (char == "," or char.isspace()):
            entries.append("")
        else:
            entries[-1] += char
    return tuple(filter(None, entries))


def check_tool(entry: str, extra_tools: Collection[str] = ()) -> str | None:
    """What is wrong with one entry of an allow-list, if anything."""
    name, restriction = _parse(entry)
    if _CLAUDE_ONLY.fullmatch(name):
        return None
    if not (_is_built_in(name) or name in extra_tools or name in plugins.installed("tool")):
        known = (*DEFAULT_TOOLS, *NAMED_ONLY_TOOLS, *extra_tools, *plugins.installed("tool"))
        return f"unknown tool '{entry}'" + did_you_mean(name, (*known, *_CLAUDE_NAMES))
    if restriction is not None and name != "run_command":
        return (
            f"cannot enforce the restriction in '{entry}', since only commands can be restricted;"
            " name the tool alone, or leave it out"
        )
    return None


def plugin_tools_in(entries: Iterable[str], extra_tools: Collection[str] = ()) -> list[str]:
    """The names among `entries` of tools that installed packages add."""
    names = {_parse(entry)[0] for entry in entries}.difference(extra_tools)
    others = [name for name in names if not _is_built_in(name)]
    return [name for name in plugins.installed("tool") if name in others] if others else []


def widens(step_entries: Sequence[str] | None, skill_entries: Sequence[str] | None) -> list[str]:
    """The step's entries that ask for more than its skill allows."""
    if skill_entries is None:  # the default tools, among them any that a Python caller adds
        named_only = (*NAMED_ONLY_TOOLS, *plugin_tools_in(step_entries or ()))
        return [entry for entry in step_entries or () if _parse(entry)[0] in named_only]
    skill = Grant.of(skill_entries)
    return [entry for entry in step_entries or () if not _covers(skill, entry)]


def command_matches(pattern: str, command: str) -> bool:
    """`*` is any text. `git *` and `git:*` match `git` with any arguments or none, not `gitk`."""
    forms = [pattern]
    if pattern.endswith((":*", " *")):
        forms += [pattern[:-2], pattern[:-2] + " *"]
    return any(fnmatchcase(command, re.sub(r"([?\[])", r"[\1]", form)) for form in forms)


@dataclass(frozen=True)
class Grant:
    """What an agent may call. Each allow-list that it came from must agree to a call."""

    tools: frozenset[str]
    # One group for each list that restricts commands; a command must match in every group.
    command_patterns: tuple[tuple[str, ...], ...] = ()
    mcp_entries: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, entries: Sequence[str] | None, extra_defaults: Collection[str] = ()) -> Grant:
        """None grants the default tools and `extra_defaults`; an empty list grants nothing."""
        if entries is None:
            return cls(frozenset((*DEFAULT_TOOLS, *extra_defaults)))
        parsed = [_parse(entry) for entry in entries]
        names = {name for name, restriction in parsed if restriction is None}
        mcp = tuple(sorted(filter(_MCP.fullmatch, names)))
        tools = {name for name in names if name not in mcp and not _CLAUDE_ONLY.fullmatch(name)}
        patterns = tuple(
            pattern
            for name, restriction in parsed
            if name == "run_command" and name not in tools and restriction
            for pattern in _patterns(restriction)
        )
        if patterns:
            tools.add("run_command")
        return cls(frozenset(tools), (patterns,) if patterns else (), (mcp,) if mcp else ())

    def narrow(self, other: Grant) -> Grant:
        """What both grants allow."""
        return Grant(
            self.tools & other.tools,
            tuple(dict.fromkeys(self.command_patterns + other.command_patterns)),
            tuple(dict.fromkeys(self.mcp_entries + other.mcp_entries)),
        )

    def allows(self, tool_name: str) -> bool:
        return ("run_command" if tool_name == _CHECK_COMMAND else tool_name) in self.tools

    def allows_mcp(self, server: str, tool: str) -> bool:
        """For a server in the step's `mcp`: all its tools, unless a list names some of them."""
        whole = f"mcp__{server}"
        for entries in self.mcp_entries:
            named = [entry for entry in entries if entry.startswith(f"{whole}__")]
            chosen = any(fnmatchcase(f"{whole}__{tool}", entry) for entry in named)
            if named and whole not in entries and not chosen:
                return False
        return True


def _is_built_in(name: str) -> bool:
    is_ours = name in DEFAULT_TOOLS or name in NAMED_ONLY_TOOLS or name == _CHECK_COMMAND
    return is_ours or bool(_CLAUDE_ONLY.fullmatch(name) or _MCP.fullmatch(name))


def _parse(entry: str) -> tuple[str, str | None]:
    """Our name for the entry's tool, and its restriction. `(*)` restricts nothing."""
    match = _ENTRY.fullmatch(entry)
    if match is None:
        return entry, None
    restriction = None if match[2] is None else " ".join(match[2].split())
    return _CLAUDE_NAMES.get(match[1], match[1]), (
        None if restriction in ("*", "**") else restriction
    )


def _patterns(restriction: str) -> list[str]:
    return re.split(r"(?<=\*) ?, ?", restriction)


def _covers(grant: Grant, entry: str) -> bool:
    name, restriction = _parse(entry)
    if _CLAUDE_ONLY.fullmatch(name):
        return True
    if _MCP.fullmatch(name):
        server, _, tool = name.removeprefix("mcp__").partition("__")
        return grant.allows_mcp(server, tool or "*")
    if name != "run_command":
        return grant.allows(name)
    wanted = [re.sub(r":\*$", " *", pattern) for pattern in _patterns(restriction or "*")]
    return grant.allows(name) and all(
        any(command_matches(allowed, pattern) for allowed in group)
        for group in grant.command_patterns
        for pattern in wanted
    )
