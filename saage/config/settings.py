"""Where config.yaml is, its keys, and how an engine.yaml from --config is laid over it."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypeVar

from msgspec import structs

from saage.config.executors import ExecutorSpec
from saage.config.field_types import REGEX, Frozen, matching, text_under
from saage.config.provider import PROVIDER, ProviderSpec
from saage.documents import is_there, load
from saage.documents.nodes import Node
from saage.documents.parse_context import Mark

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


_FullPath = Annotated[str, matching(r"(~|/|[A-Za-z]:)[^\0]*", "a path that starts with / or ~")]


class Sandbox(Frozen, frozen=True):
    mode: Literal["none", "writes", "workspace"] = "writes"
    network: bool | None = None  # only `workspace` limits it, and does unless this is true
    writable: tuple[_FullPath, ...] = ()

    @property
    def paths(self) -> list[Path]:
        return [Path(os.path.expanduser(path)) for path in self.writable]


class McpServer(Frozen, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}


def _server_problem(server: McpServer) -> str | None:
    return None if bool(server.command) != bool(server.url) else "needs either a command or a url"


MCP_SERVER = Mark(check=_server_problem)


def _notify_url_problem(url: str) -> str | None:
    if variable_in(url) or (re.match(r"[A-Za-z0-9]{1,32}://", url) and "${" not in url):
        return None
    return "must be Apprise URLs, each written in full or as $NAME"


def _zone_problem(name: str) -> str | None:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return f"must be a time zone such as Europe/Paris or UTC, not {name!r}"
    return None


Zone = Annotated[str, Mark(check=_zone_problem)]
Address = Annotated[
    str, matching(r"https?://[^\s/?#@]+(/[^\s?#]*)?", "a URL with no query or password")
]
_TimeOfDay = Annotated[str, matching(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", "a time such as 08:00")]
NotifyEvent = Literal["finished", "failed", "waiting"]


class Notify(Frozen, frozen=True):
    urls: tuple[Annotated[str, Mark(check=_notify_url_problem)], ...] = ()
    events: tuple[NotifyEvent, ...] = ("finished", "failed", "waiting")
    server_url: Address | None = None
    digest: _TimeOfDay | None = None
    timezone: Zone | None = None


def _urls_alone(node: Node) -> Node:
    return Node({"urls": node}, node.line) if isinstance(node.value, (str, list)) else node


NOTIFY = Mark(expand=_urls_alone)


class Config(Frozen, frozen=True):
    provider: Annotated[ProviderSpec | None, PROVIDER] = None
    command_policy: CommandPolicy = CommandPolicy()
    sandbox: Annotated[Sandbox, Mark(expand=text_under("mode"))] = Sandbox()
    mcp_servers: dict[str, Annotated[McpServer, MCP_SERVER]] = {}
    executors: dict[str, ExecutorSpec] = {}
    notify: Annotated[Notify | None, NOTIFY] = None


def saage_home() -> Path:
    return Path(os.environ.get("SAAGE_HOME") or "~/.saage").expanduser().absolute()


def variable_in(written: str) -> str | None:
    """The name in a secret that is written as `$NAME` or `${NAME}`."""
    match = re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", written, re.ASCII)
    return (match[1] or match[2]) if match else None


def load_config(extra: Path | None = None) -> Config:
    """The user's config.yaml, then `extra` over it, key by key. Rules and paths add up."""
    own = saage_home() / "config.yaml"
    config = load(own, Config) if is_there(own) else Config()
    if extra is None:
        return config
    over = load(extra, Config)
    # Only what the file spells out counts: a default must not switch off the user's sandbox.
    written = load(extra, dict[str, Any])
    if isinstance(written.get("sandbox"), str):
        written["sandbox"] = {"mode": written["sandbox"]}
    policy = structs.replace(
        _overlay(config.command_policy, over.command_policy, written.get("command_policy")),
        deny=config.command_policy.deny + over.command_policy.deny,
        allow=config.command_policy.allow + over.command_policy.allow,
    )
    sandbox = structs.replace(
        _overlay(config.sandbox, over.sandbox, written.get("sandbox")),
        writable=config.sandbox.writable + over.sandbox.writable,
    )
    provider = over.provider or config.provider
    # A model or a base URL never carries over to another type of provider.
    if config.provider and over.provider and over.provider.type in (None, config.provider.type):
        keys = written["provider"] if isinstance(written["provider"], dict) else None
        provider = _overlay(config.provider, over.provider, keys)
    return structs.replace(
        _overlay(config, over, written),
        provider=provider,
        command_policy=policy,
        sandbox=sandbox,
        mcp_servers=config.mcp_servers | over.mcp_servers,
        executors=config.executors | over.executors,
    )


_Settings = TypeVar("_Settings", bound=Frozen)


def _overlay(base: _Settings, over: _Settings, written: Mapping[str, Any] | None) -> _Settings:
    names = [name for name, value in (written or {}).items() if value is not None]
    return structs.replace(base, **{name: getattr(over, name) for name in names})
