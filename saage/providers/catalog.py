"""The provider types: what each speaks, where it lives and which key it takes."""

from __future__ import annotations

import os
from typing import NamedTuple

from saage.config import PROGRAMS, ProviderSpec


class Service(NamedTuple):
    url: str
    key_variable: str | None
    url_variable: str | None = None

    @property
    def usual_url(self) -> str:
        """Where calls go when no setting says otherwise."""
        return (os.environ.get(self.url_variable or "", "").strip() or self.url).rstrip("/")


SERVICES = {
    "anthropic": Service("https://api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
    "openai": Service("https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
    "openrouter": Service("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "nvidia": Service("https://integrate.api.nvidia.com/v1", "NVIDIA_API_KEY"),
    "local": Service("http://localhost:11434/v1", None),
}
NOT_SERVICES = ("scripted", *PROGRAMS)  # types that saage sends no request for

# SDKs and agent programs know these too. saage never sends them, but they are as secret.
_UNUSED_KEYS = (
    "ANTHROPIC_AUTH_TOKEN",
    "OPENAI_ADMIN_KEY",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
)
KEY_VARIABLES = (*(s.key_variable for s in SERVICES.values() if s.key_variable), *_UNUSED_KEYS)


def is_plugin(spec: ProviderSpec) -> bool:
    return spec.type not in (*SERVICES, *NOT_SERVICES)


def service_of(spec: ProviderSpec) -> Service:
    """saage knows no address or key for a plug-in."""
    return SERVICES.get(str(spec.type), Service("", None))


def url_of(spec: ProviderSpec) -> str:
    return (spec.base_url or service_of(spec).usual_url).strip().rstrip("/")


def key_variable_of(spec: ProviderSpec) -> str | None:
    return spec.api_key_env or service_of(spec).key_variable


def name_of(spec: ProviderSpec) -> str:
    return f"{spec.type}/{spec.model}" if spec.model else str(spec.type)


def shown(url: str) -> str:
    """A URL without the password or query that it may carry."""
    scheme, separator, rest = url.partition("://")
    return scheme + separator + rest.partition("?")[0].rpartition("@")[2]
