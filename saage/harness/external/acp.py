"""Any program that speaks the Agent Client Protocol, which gives a client little control."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Iterator

from saage.harness.external.driver_protocol import EventWriter, Limits, Request
from saage.spec.tool_allow_lists import DEFAULT_TOOLS

INSTALL = ""
SETTINGS = ("model",)
BUDGETS = dict.fromkeys(
    ("usd", "tokens"), "ACP programs do not have to report usage. Use a budget in seconds"
)


def key_variables() -> tuple[str, ...]:
    return ()


def unenforceable(limits: Limits) -> Iterator[str]:
    grant, why = limits.grant, "an ACP program does not have to ask before it uses a tool"
    if not grant.tools.issuperset(DEFAULT_TOOLS) or grant.command_patterns or grant.mcp_entries:
        yield f"`tools`: {why}"
    if limits.mode != "full":
        yield f"--mode {limits.mode}: {why}"
    if limits.policy.deny:
        yield f"the `deny` rules of your command_policy: {why}"
    if not limits.instructions:
        yield "`instructions: false`: an ACP program decides for itself which files it reads"


def drive(request: Request, events: EventWriter) -> None:
    from saage.harness.external.acp_client import prompt

    with tempfile.TemporaryFile() as errors:
        asyncio.run(prompt(request, events, errors))
