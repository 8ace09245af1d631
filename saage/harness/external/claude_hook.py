"""Claude Code's hook: checks each tool call against the rules of saage's own tools."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import msgspec

from saage.config import Sandbox
from saage.harness.external.claude import HOOK_REFUSAL, git_patterns, tool_names
from saage.harness.external.driver_protocol import Files, Limits, command_refusal
from saage.harness.tools import allowed_paths
from saage.harness.tools.base import ToolError, Workbench
from saage.spec.tool_allow_lists import Grant


def main() -> None:
    limits, files = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=tuple[Limits, Files])
    reason = objection(json.loads(sys.stdin.buffer.read()), limits, files)
    answer = {
        "hookEventName": "PreToolUse",
        "permissionDecision": "allow" if reason is None else "deny",
        "permissionDecisionReason": "" if reason is None else HOOK_REFUSAL + reason,
    }
    print(json.dumps({"hookSpecificOutput": answer}))


def objection(call: dict[str, Any], limits: Limits, files: Files) -> str | None:
    try:
        _check(call, limits, files)
    except ToolError as error:
        return str(error)
    return None


def _check(call: dict[str, Any], limits: Limits, files: Files) -> None:
    name, arguments = call["tool_name"], call["tool_input"]
    if name not in tool_names(limits) and not _is_granted_mcp(name, limits):
        raise ToolError(f"the tool '{name}' is not allowed in this step")
    if name == "Bash":
        _check_command(arguments["command"], call.get("cwd"), limits, files)
    elif name in ("Write", "Edit", "Read", "Glob", "Grep"):
        given = arguments.get("file_path") or arguments.get("path") or "."
        path = os.path.join(call["cwd"], os.path.expanduser(given))
        if name == "Glob":
            path = os.path.join(path, os.path.expanduser(arguments["pattern"]))
        # Claude keeps a long result in a file beside its transcript, for the model to read.
        results = Path(call["transcript_path"]).resolve().with_suffix("")
        check = allowed_paths.writable if name in ("Write", "Edit") else allowed_paths.readable
        check(_bench(limits, files, results), path)


def _check_command(command: str, cwd: str | None, limits: Limits, files: Files) -> None:
    from saage.harness.policy import outside_grant

    grants = [limits.grant] if limits.mode == "full" and limits.grant.allows("run_command") else []
    if patterns := git_patterns(limits):
        grants.append(Grant(frozenset({"run_command"}), (patterns,)))
    problems = [outside_grant(command, grant) for grant in grants]
    if reason := command_refusal(command, cwd, limits, files) or (all(problems) and problems[0]):
        raise ToolError(reason)


def _is_granted_mcp(name: str, limits: Limits) -> bool:
    prefixes = {server: f"mcp__{re.sub(r'[^A-Za-z0-9_-]', '_', server)}__" for server in limits.mcp}
    return any(
        name.startswith(prefix) and limits.grant.allows_mcp(server, name.removeprefix(prefix))
        for server, prefix in prefixes.items()
    )


def _bench(limits: Limits, files: Files, results: Path) -> Workbench:
    return Workbench(
        workspace=Path(files.workspace),
        readable=(*map(Path, files.readable), results),
        definition=frozenset(map(Path, files.definition)),
        protect=files.protect,
        grant=limits.grant,
        policy=limits.policy,
        sandbox=Sandbox(),
        environment={},
        variables=dict,
        ask=None,
    )
