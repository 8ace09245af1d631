"""The `provider` key, as it stands in config.yaml, in a flow and on a step."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

from saage.config.base import Frozen, duration_problem, text_under, wait_problem
from saage.documents.problems import Mark

ProviderType = Literal[
    "anthropic", "openai", "openrouter", "nvidia", "local", "scripted", "claude", "codex"
]
PROGRAMS = ("claude", "codex", "acp")  # agent programs; only a step's `uses` can choose the last

_Delay = Annotated[float | str, Mark(check=duration_problem)]


class Retry(Frozen, frozen=True):
    max_attempts: int = 5
    base_delay: _Delay = 0.5
    max_delay: _Delay = 30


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
    timeout: Annotated[float | str, Mark(check=wait_problem)] | None = None
    context_window: int | None = None
    price: Price | None = None
    options: dict[str, Any] = {}
    fallback: tuple[ProviderSpec, ...] = ()
    retry: Retry | None = None


PROVIDER = Mark(expand=text_under("type"), short_form={"enum": list(get_args(ProviderType))})
