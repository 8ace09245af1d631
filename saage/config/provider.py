"""The `provider` key, as written in config.yaml, in a flow and on a step."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from saage import plugins
from saage.config.field_types import Frozen, duration_problem, text_under, wait_problem
from saage.documents.parse_context import Mark

ProviderType = Literal[
    "anthropic",
    "openai",
    "gemini",
    "openrouter",
    "nvidia",
    "local",
    "bedrock",
    "vertex",
    "foundry",
    "azure",
    "scripted",
    "claude",
    "codex",
]
PROGRAMS = ("claude", "codex", "acp")  # agent programs; only a step's `uses` can choose the last


def provider_types() -> list[str]:
    """The built-in types, then those of installed plug-ins."""
    added = (name for name in plugins.installed("provider") if name not in PROGRAMS)
    return list(dict.fromkeys((*get_args(ProviderType), *added)))


def type_problem(name: str) -> str | None:
    if name in get_args(ProviderType):
        return None
    return plugins.name_problem(name, provider_types())


class _TypeSchema(Mapping[str, Any]):
    """The JSON Schema of a type's name. It looks for plug-ins only when it is read."""

    def __getitem__(self, key: str) -> list[str]:
        return {"enum": provider_types()}[key]

    def __iter__(self) -> Iterator[str]:
        yield "enum"

    def __len__(self) -> int:
        return 1


_Type = Annotated[str, Mark(check=type_problem, narrow=_TypeSchema())]
_Delay = Annotated[float | str, Mark(check=duration_problem)]


class Retry(Frozen, frozen=True):
    max_attempts: int = 5
    base_delay: _Delay = 0.5
    max_delay: _Delay = 30
    outage: _Delay = "1h"


class Price(Frozen, frozen=True):
    """USD per million tokens."""

    input: float
    output: float


class ProviderSpec(Frozen, frozen=True):
    type: _Type | None = None
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    max_tokens: int | None = None
    effort: str | None = None
    timeout: Annotated[float | str, Mark(check=wait_problem)] | None = None
    context_window: int | None = None
    vision: bool | None = None
    price: Price | None = None
    options: dict[str, Any] = {}
    fallback: tuple[ProviderSpec, ...] = ()
    retry: Retry | None = None
    headers: dict[str, str] = {}
    region: str | None = None
    project: str | None = None
    resource: str | None = None


PROVIDER = Mark(expand=text_under("type"), short_form=_TypeSchema())
