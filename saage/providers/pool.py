"""A run's providers, and which one a step gets: flags, then the step, the flow and the config.

Cheap to import: the SDKs and the price list load on a thread of their own.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace

from saage import plugins
from saage.config import PROGRAMS, Config, Credentials, ProviderSpec, Retry
from saage.config.provider import type_problem
from saage.errors import UsageError
from saage.masking import Masker
from saage.providers.base import Provider
from saage.providers.catalog import (
    KEY_VARIABLES,
    NOT_SERVICES,
    PLACES,
    is_plugin,
    place_of,
    service_of,
    shown,
    url_of,
)
from saage.providers.errors import CallError
from saage.providers.keys import Keyring, key_advice
from saage.providers.logins import Login
from saage.providers.prices import Listing, cost_of
from saage.providers.sent_prices import listing_of
from saage.runs.budget import ANY_CALL, Tariff
from saage.runs.messages import Usage
from saage.values import head_and_tail, seconds

if TYPE_CHECKING:
    from saage.providers.model import PluginModel, ServiceModel
    from saage.providers.ollama import Ollama
    from saage.providers.sdk_client import Endpoint

__all__ = ["KEY_VARIABLES", "Providers"]

LONGEST_ERROR = 600
_ANY_TYPE = ("retry", "timeout")
_ONE_MODEL = ("price", "context_window", "vision")
_RESERVED_OPTIONS = {"model", "messages", "input", "system", "instructions", "tools", "stream"}


class Providers:
    def __init__(
        self,
        flags: ProviderSpec,
        config: Config,
        credentials: Callable[[], Credentials],
        warn: Callable[[str], None],
    ) -> None:
        _check_types(flags)
        self._flags, self._config, self._warn = flags, config, warn
        self._keyring = Keyring((flags, config.provider), credentials)
        # One thread, because the SDKs and the price list import the same libraries.
        self._loader = ThreadPoolExecutor(1, "saage-providers")
        self._providers: dict[str, Provider] = {}
        self._plugins: dict[str, Provider] = {}
        self._listings: dict[object, Future[Listing]] = {}
        self._endpoints: dict[object, Future[Endpoint]] = {}
        self._logins: dict[object, Login] = {}
        self._ollamas: dict[object, Ollama] = {}

    def choose(
        self, pin: ProviderSpec | None, step_provider: ProviderSpec | None, step_model: str | None
    ) -> ProviderSpec:
        """The provider for one step. Raises `UsageError` if it cannot, or must not, be used."""
        step = ProviderSpec(model=step_model)
        spec = choose(self._config.provider, pin, step_provider, step, self._flags)
        return self._with_keys(spec)

    def _with_keys(self, spec: ProviderSpec) -> ProviderSpec:
        for each in _models(spec):
            if is_plugin(each):
                self._plugin(each)
            else:
                self._keyring.key_for(each)
                self._keyring.headers_for(each)
        return spec

    def sign_in(self, specs: Iterable[ProviderSpec]) -> None:
        """Raises `UsageError` if a cloud's login is missing. An outage is left to the calls."""
        models = (each for spec in specs for each in _models(spec))
        for login, spec in {self._login(each): each for each in models}.items():
            try:
                if login:
                    login.access()
            except CallError as error:
                if error.kind == "key":
                    message = f"provider {spec.type} {self._safe(error)}\n{key_advice(spec)}."
                    raise UsageError(message) from None

    def choose_program(
        self, name: Any, pin: ProviderSpec | None, provider: ProviderSpec | None, model: str | None
    ) -> ProviderSpec:
        """For a step with `uses`. Flags that name a model service are meant for the other steps."""
        flags = self._flags if self._flags.type in (None, *NOT_SERVICES) else None
        own = (ProviderSpec(type=name), provider, ProviderSpec(model=model))
        return choose(self._config.provider, pin, *own, flags)

    def choose_member(
        self, pin: ProviderSpec | None, step: ProviderSpec, *own: ProviderSpec | None, is_knob: bool
    ) -> ProviderSpec:
        """A member's `own` layers over its step's choice. Flags beat them as they do a step's,
        unless they come from a knob, which is the user's choice too."""
        flags = self._flags
        is_program = any(layer and layer.type in PROGRAMS for layer in own)
        is_for_others = is_knob or (is_program and flags.type not in (None, *NOT_SERVICES))
        above = None if is_for_others and flags.type != "scripted" else flags
        return self._with_keys(choose(self._config.provider, pin, step, *own, above))

    def get(self, spec: ProviderSpec) -> Provider:
        """The provider for a spec that `choose` gave."""
        name = repr(spec)
        if name not in self._providers:
            from saage.providers.fallbacks import FallbackChain

            models = [self._model(each) for each in _models(spec)]
            self._providers[name] = FallbackChain(models, self._warn, self._safe)
        return self._providers[name]

    def has_price(self, spec: ProviderSpec) -> bool:
        return all(each.price or self._listing(each).result().cost for each in _models(spec))

    def context_window(self, spec: ProviderSpec) -> int | None:
        """Ollama's is known once it has answered."""
        ollama = self._ollamas.get((spec.base_url, spec.model))
        learnt = ollama.context_length if ollama else None
        return spec.context_window or learnt or self._listing(spec).result().context_window

    def tariff(self, spec: ProviderSpec) -> Tariff:
        """The worst of a model and its fallbacks."""
        from saage.providers.anthropic import max_tokens_of

        read = written = 0
        for each in _models(spec):
            window = self.context_window(each) or ANY_CALL.input_tokens
            by_default = max_tokens_of(each) if service_of(each).protocol == "messages" else window
            read, written = max(read, window), max(written, each.max_tokens or by_default)
        listed = [(each, self._listing(each).result()) for each in _models(spec)]

        @lru_cache(maxsize=4)
        def price(usage: Usage) -> float:
            return max(cost_of(replace(usage, cost_usd=None), *model) or 0 for model in listed)

        return Tariff(Usage(read, written, cache_write_tokens=read), price)

    def warm(self, specs: Iterable[ProviderSpec]) -> None:
        """Start loading what these will need. A fallback's SDK waits until it is needed."""
        real = [spec for spec in specs if _models(spec)]
        for spec in real:  # first, because `has_price` and `context_window` wait for them
            for each in _models(spec):
                self._listing(each)
        for spec in real:
            if not is_plugin(spec):
                self._endpoint(spec)

    def keys(self) -> dict[str, str]:
        """Every provider key that is known, by its variable's name."""
        return self._keyring.known()

    async def aclose(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)
        # One that is still loading has made no connection.
        for endpoint in self._endpoints.values():
            if endpoint.done() and not endpoint.cancelled() and not endpoint.exception():
                await endpoint.result().aclose()

    def _model(self, spec: ProviderSpec) -> ServiceModel | PluginModel:
        from saage.providers.model import PluginModel, ServiceModel
        from saage.providers.ollama import Ollama

        if is_plugin(spec):
            return PluginModel(spec, self._plugin(spec))
        endpoint, listing = partial(self._endpoint, spec), partial(self._listing, spec)
        ollama = self._ollamas.setdefault((spec.base_url, spec.model), Ollama())
        return ServiceModel(spec, endpoint, listing, self._warn, self._safe, ollama)

    def _plugin(self, spec: ProviderSpec) -> Provider:
        if (name := repr(spec)) not in self._plugins:
            self._keyring.check_plugin(spec)
            provider = plugins.create("provider", str(spec.type), spec)
            if not hasattr(provider, "complete"):
                raise UsageError(f"the provider plug-in '{spec.type}' has no `complete` method")
            self._plugins[name] = provider
        return self._plugins[name]

    def _listing(self, spec: ProviderSpec) -> Future[Listing]:
        name = (spec.type, spec.model, repr(spec.options))
        if name not in self._listings:
            if service_of(spec).price_list:  # for other types the list is never imported
                self._listings[name] = self._loader.submit(listing_of, spec)
            else:
                self._listings[name] = Future()
                self._listings[name].set_result(Listing())
        return self._listings[name]

    def _endpoint(self, spec: ProviderSpec) -> Future[Endpoint]:
        name = (*_account(spec), spec.base_url, spec.api_key_env, spec.timeout, repr(spec.headers))
        if name not in self._endpoints:
            key, headers = self._keyring.key_for(spec), self._keyring.headers_for(spec)
            self._endpoints[name] = self._loader.submit(
                _open, spec, key, headers, self._login(spec)
            )
        return self._endpoints[name]

    def _login(self, spec: ProviderSpec) -> Login | None:
        if not service_of(spec).extra or self._keyring.key_for(spec):
            return None
        return self._logins.setdefault(_account(spec), Login(spec))

    def _safe(self, error: Exception) -> str:
        """A server's words, short and without keys. Masked first: a cut could split a key."""
        masker = Masker(self.keys())
        for login in self._logins.values():
            masker.add(login.secrets().items())
        return " ".join(head_and_tail(masker.text(str(error)), LONGEST_ERROR).split())


def _check_types(flags: ProviderSpec) -> None:
    """For settings from a Python caller or a ledger. Those in a file are checked as it is read."""
    if flags.type is not None and (problem := type_problem(flags.type)):
        raise UsageError(f"the provider {problem}")
    for fallback in flags.fallback:
        _check_types(fallback)


def _models(spec: ProviderSpec) -> tuple[ProviderSpec, ...]:
    return () if spec.type in NOT_SERVICES else (spec, *spec.fallback)


def _account(spec: ProviderSpec) -> tuple[str | None, ...]:
    return spec.type, spec.region, spec.project, spec.resource


def _open(
    spec: ProviderSpec, key: str | None, headers: dict[str, str], login: Login | None
) -> Endpoint:
    from saage.providers.sdk_client import Endpoint

    try:
        return Endpoint(spec, key, headers, login)
    except Exception as error:  # each library has its own error for these
        raise CallError(
            "rejected", f"the proxy or certificate settings cannot be used: {error!r}"
        ) from None


def choose(config: ProviderSpec | None, *above: ProviderSpec | None) -> ProviderSpec:
    """Merge the layers, weakest first. The fallbacks come back complete and in one flat list."""
    spec = _merge([layer for layer in (config, *above) if layer])
    if spec.type is None:
        raise UsageError(
            "no provider is chosen",
            cli=": pass --provider and --model, pin `provider:` in the flow, "
            "or run `saage setup` to save a default",
            web=", and there is no default",
            field="provider",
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
    meant_for = None  # a layer with no type applies to the type beneath it
    for layer in layers:
        meant_for = layer.type or meant_for
        given = {key: value for key, value in asdict(layer).items() if value not in (None, {}, ())}
        if meant_for not in (None, chosen):
            given = {key: value for key, value in given.items() if key in _ANY_TYPE}
        if "model" in given and merged.get("model", given["model"]) != given["model"]:
            merged = {key: value for key, value in merged.items() if key not in _ONE_MODEL}
        for key in given.keys() & {"options", "headers"}:
            given[key] = merged.get(key, {}) | given[key]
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
    for name in PLACES:
        if getattr(spec, name) and name not in service_of(spec).places:
            raise UsageError(f"{where} takes no `{name}`")
    if not is_plugin(spec):
        _check_request(spec, where)
    elif spec.headers:
        raise UsageError(f"{where} takes no `headers`; a plug-in's settings go under `options`")
    # The value is not shown, because the usual mistake is to paste the key itself.
    if spec.api_key_env and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", spec.api_key_env):
        raise UsageError(f"{where}: `api_key_env` takes the name of a variable, not the key")
    _check_numbers(spec, where)


def _check_request(spec: ProviderSpec, where: str) -> None:
    if not spec.model:
        raise UsageError(
            f"{where} has no model",
            cli=f": pass --model, or set `model` next to `type: {spec.type}` "
            "in the flow or in config.yaml",
            field="model",
        )
    _check_places(spec, where)
    for name, value in spec.headers.items():  # a value is not shown, since it may be a secret
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise UsageError(f"{where}: a header's name has only letters, digits and dashes")
        if not (value.isascii() and value.isprintable()):
            raise UsageError(
                f"{where}: the header {name} contains a line break or a non-ASCII character"
            )
    if not _is_web_address(url_of(spec)):
        raise UsageError(
            f"{where}: the base URL {shown(url_of(spec))!r} is not a web address; "
            f"write it like {service_of(spec).url}"
        )
    if reserved := sorted(_RESERVED_OPTIONS.intersection(spec.options)):
        raise UsageError(f"{where}: saage sets `{reserved[0]}` itself; remove it from `options`")


def _check_places(spec: ProviderSpec, where: str) -> None:
    service = service_of(spec)
    for name, variables in service.places.items():
        value = place_of(spec, name)
        # These become parts of a host's name or of a path.
        shape = r"[\w-]+([.:][\w-]+)*" if name == "project" else r"[\w-]+"
        if value and not re.fullmatch(shape, value, re.ASCII):
            raise UsageError(f"{where}: {value!r} is not the name of a {name}")
        if not value and (name == "region" or f"{{{name}}}" in url_of(spec)):
            raise UsageError(
                f"{where} has no {name}: set {[*variables, service.url_variable][0]}, or set "
                f"`{name}` next to `type: {spec.type}` in config.yaml",
                cli=", or run `saage setup`",
                field="provider",
            )


def _check_numbers(spec: ProviderSpec, where: str) -> None:
    retry = spec.retry or Retry()
    try:
        seconds(retry.base_delay), seconds(retry.max_delay), seconds(retry.outage)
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
