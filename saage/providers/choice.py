"""Which provider a step gets: flags, then the step, then the flow's pin, then the config."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace

from saage.config import ProviderSpec, Retry
from saage.errors import UsageError
from saage.providers.catalog import NOT_SERVICES, SERVICES, is_plugin, shown, url_of
from saage.values import seconds

_ANY_TYPE = ("retry", "timeout")
_ONE_MODEL = ("price", "context_window")
_RESERVED_OPTIONS = {"model", "messages", "input", "system", "instructions", "tools", "stream"}


def choose(config: ProviderSpec | None, *above: ProviderSpec | None) -> ProviderSpec:
    """Merge the layers, weakest first. The fallbacks come back complete and in one flat list."""
    spec = _merge([layer for layer in (config, *above) if layer])
    if spec.type is None:
        raise UsageError(
            "no provider is chosen: pass --provider and --model, pin `provider:` in the flow, "
            "or run `saage setup` to save a default"
        )
    if spec.type in NOT_SERVICES:
        return spec
    spec = replace(spec, fallback=tuple(_fallbacks(spec, config)))
    for each in (spec, *spec.fallback):
        _check(each)
    return spec


def _merge(layers: Sequence[ProviderSpec]) -> ProviderSpec:
    chosen = next((layer.type for layer in reversed(layers) if layer.type), None)
    merged: dict[str, Any] = {}
    meant_for = None  # a layer with no type speaks of the type beneath it
    for layer in layers:
        meant_for = layer.type or meant_for
        given = {key: value for key, value in asdict(layer).items() if value not in (None, {}, ())}
        if meant_for not in (None, chosen):
            given = {key: value for key, value in given.items() if key in _ANY_TYPE}
        if "model" in given and merged.get("model", given["model"]) != given["model"]:
            merged = {key: value for key, value in merged.items() if key not in _ONE_MODEL}
        if "options" in given:
            given["options"] = merged.get("options", {}) | given["options"]
        merged |= given
    return ProviderSpec(**merged)


def _fallbacks(spec: ProviderSpec, config: ProviderSpec | None) -> Iterator[ProviderSpec]:
    beneath = [replace(layer, fallback=()) for layer in (config, spec) if layer]
    for entry in spec.fallback:
        fallback = _merge([*beneath, entry])
        if fallback.type in NOT_SERVICES:
            raise UsageError(f"`{fallback.type}` cannot be a fallback; name a real provider")
        yield replace(fallback, fallback=())
        yield from _fallbacks(fallback, config)


def _check(spec: ProviderSpec) -> None:
    where = f"provider {spec.type}"
    if not is_plugin(spec):
        _check_request(spec, where)
    # The value is not shown, because the usual mistake is to paste the key itself.
    if spec.api_key_env and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", spec.api_key_env):
        raise UsageError(f"{where}: `api_key_env` takes the name of a variable, not the key")
    _check_numbers(spec, where)


def _check_request(spec: ProviderSpec, where: str) -> None:
    if not spec.model:
        raise UsageError(
            f"{where} has no model: pass --model, or set `model` beside `type: {spec.type}` "
            "in the flow or in config.yaml"
        )
    if not _is_web_address(url_of(spec)):
        raise UsageError(
            f"{where}: the base URL {shown(url_of(spec))!r} is not a web address; "
            f"write it like {SERVICES[str(spec.type)].url}"
        )
    if reserved := sorted(_RESERVED_OPTIONS.intersection(spec.options)):
        raise UsageError(f"{where}: saage sets `{reserved[0]}` itself; remove it from `options`")


def _check_numbers(spec: ProviderSpec, where: str) -> None:
    retry = spec.retry or Retry()
    try:
        seconds(retry.base_delay), seconds(retry.max_delay)
        timeout = None if spec.timeout is None else seconds(spec.timeout)
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
    positive = {
        "timeout": timeout,
        "max_tokens": spec.max_tokens,
        "context_window": spec.context_window,
        "retry.max_attempts": retry.max_attempts,
    }
    for name, value in positive.items():
        if value is not None and value <= 0:
            raise UsageError(f"{where}: `{name}` must be more than 0")
    if spec.price and not (spec.price.input >= 0 and spec.price.output >= 0):
        raise UsageError(f"{where}: a `price` must be 0 or more")


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return valid and url.isprintable() and " " not in url
