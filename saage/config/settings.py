"""config.yaml, with an engine.yaml from --config over it."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import structs

from saage.config.agents import MCP_SERVER, CommandPolicy, McpServer, Sandbox
from saage.config.base import Frozen, text_under
from saage.config.credentials import saage_home
from saage.config.executors import ExecutorSpec
from saage.config.notifications import NOTIFY, Notify
from saage.config.provider import PROVIDER, ProviderSpec
from saage.documents import is_there, load
from saage.documents.problems import Mark


class Config(Frozen, frozen=True):
    provider: Annotated[ProviderSpec | None, PROVIDER] = None
    command_policy: CommandPolicy = CommandPolicy()
    sandbox: Annotated[Sandbox, Mark(expand=text_under("mode"))] = Sandbox()
    mcp_servers: dict[str, Annotated[McpServer, MCP_SERVER]] = {}
    executors: dict[str, ExecutorSpec] = {}
    notify: Annotated[Notify | None, NOTIFY] = None


def load_config(extra: Path | None = None) -> Config:
    """The user's config.yaml, then `extra` over it, key by key. Command rules add up."""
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
    provider = over.provider or config.provider
    # A model or a base URL never carries over to another type of provider.
    if config.provider and over.provider and over.provider.type in (None, config.provider.type):
        keys = written["provider"] if isinstance(written["provider"], dict) else None
        provider = _overlay(config.provider, over.provider, keys)
    return structs.replace(
        _overlay(config, over, written),
        provider=provider,
        command_policy=policy,
        sandbox=_overlay(config.sandbox, over.sandbox, written.get("sandbox")),
        mcp_servers=config.mcp_servers | over.mcp_servers,
        executors=config.executors | over.executors,
    )


_Settings = TypeVar("_Settings", bound=Frozen)


def _overlay(base: _Settings, over: _Settings, written: Mapping[str, Any] | None) -> _Settings:
    names = [name for name, value in (written or {}).items() if value is not None]
    return structs.replace(base, **{name: getattr(over, name) for name in names})
