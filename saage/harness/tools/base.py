"""The types that the loop and the tools share, and the guard against running a call twice."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from saage.config import CommandPolicy, Sandbox
from saage.providers.base import ToolSchema
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.messages import Image
from saage.shell.access import UNLIMITED
from saage.shell.access import Access as PathAccess
from saage.spec.tool_allow_lists import Grant

if TYPE_CHECKING:
    from saage.runs.chats import Draft
    from saage.workspace.tracker import Tracker

T = TypeVar("T")
Access = Literal["read", "edit", "full"]  # the lowest `--mode` that offers it: plan, edit, full

RESULT_CHARS = 30_000  # the loop cuts a longer result to its head and tail
_CALL = Kind("call", str)  # the name of the tool


class ToolError(Exception):
    """Goes back to the model as text that starts with `ERROR:`."""


class Output(NamedTuple):
    """A result with images. The text must make sense to a model that cannot see them."""

    text: str
    images: tuple[Image, ...] = ()


class ChatSetup(NamedTuple):
    """What is different for an agent in a chat, where a person follows its work."""

    draft: Draft
    ask_permission: Callable[[Effects, str], Awaitable[bool]]
    readable: tuple[Path, ...]


@dataclass(frozen=True)
class Workbench:
    """Where an agent works, and what it may touch there."""

    workspace: Path  # resolved
    readable: tuple[Path, ...]  # skill folders: outside the workspace, but open to reading
    definition: frozenset[Path]  # the flow's own files, resolved; never written
    protect: tuple[str, ...]
    grant: Grant
    policy: CommandPolicy
    sandbox: Sandbox
    environment: Mapping[str, str]  # the base environment of the agent's commands
    variables: Callable[[], dict[str, str]]  # what to add to it now, such as the venv's PATH
    ask: Callable[[Effects, str], Awaitable[str]] | None  # None: nobody could answer
    read_only: tuple[Path, ...] = ()  # files that the sandbox keeps so, even in the workspace
    outputs: set[Path] = field(default_factory=set)  # logs that it may read, having got their paths
    writable: tuple[Path, ...] = ()  # what the default sandbox opens for this workspace
    tracker: Tracker | None = None  # if the run takes snapshots of this workspace
    instructions: bool = True  # whether the agent is given the project's AGENTS.md
    is_worktree: bool = False
    copy_of: Path | None = None  # in a step's worktree: the top of the run's repository
    linked: tuple[Path, ...] = ()  # what a worktree shares with the user's workspace
    access: PathAccess = UNLIMITED  # in a climb: what is read-only or hidden
    chat: ChatSetup | None = None


@dataclass(frozen=True)
class ToolContext:
    bench: Workbench
    effects: Effects  # this call's place in the run
    limit: int = RESULT_CHARS  # the most characters of a result that the model is shown

    @property
    def page(self) -> int:
        """The page size for a tool that cuts its own output, with room left for a note."""
        return max(self.limit - 500, self.limit // 2)


@dataclass(frozen=True)
class Tool:
    """The loop records each result, and calls again only if a crash left none.

    A tool that changes the world records an intent first, and looks for one when it is called.
    """

    schema: ToolSchema
    access: Access
    call: Callable[[ToolContext, dict[str, Any]], Awaitable[str | Output]]
    concurrent: bool = False  # it may run beside a turn's other such calls
    ends: bool = False  # a call that succeeds ends the conversation, once its turn is over
    mcp_name: str | None = None  # an MCP tool's name on its server, which allow-lists go by


async def at_most_once(ctx: ToolContext, name: str, perform: Callable[[], Awaitable[T]]) -> T:
    """For a call whose effect cannot be looked up afterwards."""
    if ctx.effects.intent(_CALL) is not None:
        raise outcome_unknown(name)
    await ctx.effects.intend(_CALL, name)
    return await perform()


def outcome_unknown(what: str) -> ToolError:
    return ToolError(
        f"the run stopped while {what} was running, so its outcome is unknown. It was not"
        " repeated. Check whether it took effect before you try it again."
    )
