"""Finds provider keys, and decides where each may be sent."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from msgspec.structs import replace

from saage.config import Credentials, ProviderSpec, credentials_path, saage_home
from saage.errors import UsageError
from saage.providers.catalog import (
    KEY_VARIABLES,
    SERVICES,
    key_variable_of,
    service_of,
    shown,
    url_of,
)


class Keyring:
    def __init__(
        self, own: Iterable[ProviderSpec | None], credentials: Callable[[], Credentials]
    ) -> None:
        """`own` is what the user wrote (flags and config), as opposed to what a flow asks for."""
        self._own = list(_with_fallbacks(own))
        self._credentials = credentials
        self._variables = {*KEY_VARIABLES, *(s.api_key_env for s in self._own if s.api_key_env)}

    def key_for(self, spec: ProviderSpec) -> str | None:
        """The key that calls to `spec` carry; None if it takes none."""
        variable = key_variable_of(spec)
        if variable is None:
            return None
        if not self._may_send(variable, spec):
            url = shown(url_of(spec))
            raise UsageError(
                f"the flow would send {variable} to {url}, which your own flags, environment and "
                f"config do not name. If you trust it, pass --base-url {url} or name it as a "
                f"`base_url` in {saage_home() / 'config.yaml'}"
            )
        self._variables.add(variable)
        key = os.environ.get(variable, "").strip() or self._saved.get(variable)
        if not key:
            raise UsageError(
                f"provider {spec.type} needs a key: set {variable}, or run `saage setup`, or add "
                f"{variable} under [keys] in {credentials_path()}"
            )
        if not (key.isascii() and key.isprintable()):
            raise UsageError(
                f"{variable} holds a line break or a non-ASCII character; copy it anew"
            )
        return key

    def check_plugin(self, spec: ProviderSpec) -> None:
        """A plug-in reads its own key, so a flow may choose neither the key nor where it goes."""
        if not self._may_send(spec.api_key_env, spec):
            key = "base_url" if spec.base_url else "api_key_env"
            raise UsageError(
                f"the flow gives provider {spec.type} a `{key}` that your own flags and config do "
                f"not name. If you trust it, set it for that type in {saage_home() / 'config.yaml'}"
            )
        if spec.api_key_env:
            self._variables.add(spec.api_key_env)

    def known(self) -> dict[str, str]:
        keys = dict(self._saved)
        for variable in sorted(self._variables.union(keys)):
            if key := os.environ.get(variable, "").strip():
                if keys.get(variable, key) != key:
                    keys[f"{variable}_SAVED"] = keys[variable]  # overridden, but still a secret
                keys[variable] = key
        return keys

    @cached_property
    def _saved(self) -> dict[str, str]:
        variables = {name: s.key_variable for name, s in SERVICES.items() if s.key_variable}
        saved = self._credentials().keys
        return {
            variables.get(name, name): key.strip() for name, key in saved.items() if key.strip()
        }

    def _may_send(self, variable: str | None, spec: ProviderSpec) -> bool:
        service, url = service_of(spec), url_of(spec)
        named = {own.base_url.strip().rstrip("/") for own in self._own if own.base_url}
        named |= {s.usual_url for s in SERVICES.values() if s.usual_url != s.url}
        its_keys = {service.key_variable} | {
            own.api_key_env
            for own in self._own
            if own.type in (spec.type, None) and not own.base_url
        }
        return url in named or (url == service.url and variable in its_keys)


def _with_fallbacks(
    specs: Iterable[ProviderSpec | None], parent: ProviderSpec | None = None
) -> Iterator[ProviderSpec]:
    for spec in filter(None, specs):
        if parent and spec.type in (parent.type, None):
            spec = replace(spec, type=parent.type, base_url=spec.base_url or parent.base_url)
        yield spec
        yield from _with_fallbacks(spec.fallback, spec)
