"""The user's own settings: config.yaml, an engine.yaml given with --config, and credentials."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

ProviderType = Literal["anthropic", "openai", "openrouter", "nvidia", "local", "scripted"]


class Frozen(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Base of everything that people write in YAML."""


class Retry(Frozen, frozen=True):
    max_attempts: int = 5
    base_delay: float | str = 0.5
    max_delay: float | str = 30


class Price(Frozen, frozen=True):
    """USD per million tokens."""

    input: float
    output: float


class ProviderSpec(Frozen, frozen=True):
    type: ProviderType | None = None
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    max_tokens: int | None = None
    effort: str | None = None
    timeout: float | str | None = None
    context_window: int | None = None
    price: Price | None = None
    options: dict[str, Any] = {}
    fallback: tuple[ProviderSpec, ...] = ()
    retry: Retry | None = None


class McpServer(Frozen, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}


class CommandPolicy(Frozen, frozen=True):
    use_defaults: bool = True
    deny: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()


class Sandbox(Frozen, frozen=True):
    mode: Literal["none", "workspace"] = "none"
    network: bool = False


class Config(Frozen, frozen=True):
    provider: ProviderSpec | None = None
    command_policy: CommandPolicy = CommandPolicy()
    sandbox: Sandbox = Sandbox()
    mcp_servers: dict[str, McpServer] = {}


class Credentials(Frozen, frozen=True):
    keys: dict[str, str] = {}
    secrets: dict[str, str] = {}


def saage_home() -> Path:
    return Path(os.environ.get("SAAGE_HOME") or "~/.saage").expanduser().absolute()
