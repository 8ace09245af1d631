"""What agents can reach: MCP servers, the rules for their commands, and the sandbox."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Literal

from saage.config.base import REGEX, Frozen
from saage.documents.problems import Mark

# The built-in rules for agents' commands, in the order that they are tried: each one's name, and
# what the model is told. saage.harness.policy has the test for each.
_LEAVE_IT = "Leave that to the user: say in your answer what needs doing."
DEFAULT_DENY: Mapping[str, str] = MappingProxyType(
    {
        "wipe": (
            "would wipe or ruin a root, home or system folder, or a repository's history."
            " Name paths in the workspace."
        ),
        "recursive_delete": (
            "is a recursive forced delete. Name exactly what should go, without forcing:"
            " `rm -r FOLDER`, `rm FILE` or the delete_file tool."
        ),
        "privilege": "runs as another user. Work as this one, and install into the workspace.",
        "device_write": "writes to a raw device. Write to a file in the workspace.",
        "format": f"erases or repartitions a disk. {_LEAVE_IT}",
        "system_write": f"changes the system's own files or settings. {_LEAVE_IT}",
        "shutdown": "stops the machine or all its processes. Stop only your own, by their ids.",
        "fork_bomb": "starts processes without limit. Start a fixed number of them.",
        "unseen_code": (
            "runs downloaded or encoded code that nobody has read. Use a package manager, or save"
            " the code to a file and read it first."
        ),
        "credentials": (
            "touches a credential file. Do without it; a secret that the task needs belongs under"
            " the flow's `secrets`."
        ),
        "forced_push": "overwrites or deletes a remote's history. Push to a new branch, unforced.",
    }
)


class CommandPolicy(Frozen, frozen=True):
    use_defaults: bool = True
    deny: tuple[Annotated[str, REGEX], ...] = ()
    allow: tuple[Annotated[str, REGEX], ...] = ()


class Sandbox(Frozen, frozen=True):
    mode: Literal["none", "workspace"] = "none"
    network: bool = False


class McpServer(Frozen, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}


def _server_problem(server: McpServer) -> str | None:
    return None if bool(server.command) != bool(server.url) else "needs either a command or a url"


MCP_SERVER = Mark(check=_server_problem)
