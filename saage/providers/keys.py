"""Finds provider keys, and decides where each may be sent."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from msgspec.structs import replace

from saage.config import Credentials, ProviderSpec, credentials_path, load_credentials, saage_home
from saage.errors import UsageError
from saage.providers.catalog import (
    HEADER_VARIABLE,
    KEY_VARIABLES,
    SERVICES,
    exported,
    header_variables,
    key_variable_of,
    missing_extra,
    place_of,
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
        self._variables.update(*map(header_variables, self._own))

    def key_for(self, spec: ProviderSpec) -> str | None:
        """The key that calls to `spec` carry; None if it takes none, or uses a cloud's login."""
        variable, is_cloud = key_variable_of(spec), bool(service_of(spec).extra)
        self._check_places(spec)
        if (variable or is_cloud) and not self._may_send(variable, spec):
            what = spec.api_key_env or (f"your {spec.type} credentials" if is_cloud else variable)
            raise _not_trusted(spec, str(what))
        key = self._value(variable) if variable else None
        if variable and not key and (spec.api_key_env or not is_cloud):
            how = f"add {variable} under [keys] in {credentials_path()}"
            raise UsageError(
                f"provider {spec.type} needs a key: ",
                cli=f"set {variable}, or run `saage setup`, or {how}",
                web=how,
                field="provider",
            )
        if advice := missing_extra(spec, has_key=bool(key)):
            raise UsageError(advice, field="provider")
        return key

    def headers_for(self, spec: ProviderSpec) -> dict[str, str]:
        """With their variables filled in. A header can redirect a gateway, or hold a secret."""
        for name, value in spec.headers.items():
            if name.lower() == "anthropic-beta" and not HEADER_VARIABLE.search(value):
                continue
            givers = [own for own in self._of_type(spec) if own.headers.get(name) == value]
            if not givers:
                raise _not_named(spec, f"a header {name}")
            is_meant = _is_usual(spec) and any(_goes_direct(own, spec) for own in givers)
            if not (is_meant or self._is_named(spec)):
                raise _not_trusted(spec, f"your header {name}")

        def filled(found: re.Match[str]) -> str:
            if value := self._value(found[1]):
                return value
            raise UsageError(
                f"the headers of provider {spec.type} need {found[1]}: export it, or add it "
                f"under [keys] in {credentials_path()}"
            )

        return {n.lower(): HEADER_VARIABLE.sub(filled, v).strip() for n, v in spec.headers.items()}

    def check_plugin(self, spec: ProviderSpec) -> None:
        """A plug-in reads its own key, so a flow may choose neither the key nor where it goes."""
        if not self._may_send(spec.api_key_env, spec):
            raise _not_named(spec, "a `base_url`" if spec.base_url else "an `api_key_env`")
        if spec.api_key_env:
            self._variables.add(spec.api_key_env)

    def known(self) -> dict[str, str]:
        keys = dict(self._saved)
        for variable in sorted(self._variables.union(keys)):
            if key := exported(variable):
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
        service, specs = service_of(spec), self._of_type(spec)
        its_keys = {service.key_variable}
        its_keys |= {own.api_key_env for own in specs if _goes_direct(own, spec)}
        if all(_goes_direct(own, spec) for own in (ProviderSpec(), *specs)):  # else a gateway's
            its_keys.add(service.token_variable)
        return self._is_named(spec) or (_is_usual(spec) and variable in its_keys)

    def _is_named(self, spec: ProviderSpec) -> bool:
        """A cloud's login opens far more than a model, so its URL must be named for that type."""
        if service_of(spec).extra:
            specs, services = self._of_type(spec), [service_of(spec)]
        else:
            specs, services = self._own, [s for s in SERVICES.values() if not s.extra]
        named = {own.base_url.strip().rstrip("/") for own in specs if own.base_url}
        named |= {s.exported_url for s in services if s.exported_url not in ("", s.url)}
        return url_of(spec) in named

    def _of_type(self, spec: ProviderSpec) -> list[ProviderSpec]:
        return [own for own in self._own if own.type in (spec.type, None)]

    def _check_places(self, spec: ProviderSpec) -> None:
        usual = ProviderSpec(type=spec.type)
        for name in service_of(spec).places:
            named = {None, *(getattr(own, name) for own in self._of_type(spec))}
            if (value := getattr(spec, name)) not in named and value != place_of(usual, name):
                raise _not_named(spec, f"the {name} {value!r}")

    def _value(self, variable: str) -> str | None:
        self._variables.add(variable)
        key = exported(variable) or self._saved.get(variable)
        if key and not (key.isascii() and key.isprintable()):
            raise UsageError(
                f"{variable} contains a line break or a non-ASCII character; copy it again"
            )
        return key


def uses_login(spec: ProviderSpec) -> bool:
    """Whether it is a cloud for which the user has given no key."""
    if spec.api_key_env or not service_of(spec).extra:
        return False
    return key_variable_of(spec) not in Keyring((), load_credentials).known()


def key_advice(spec: ProviderSpec) -> str:
    variable = key_variable_of(spec)
    if uses_login(spec):
        key = f", or give a key in {variable}" if variable else ""
        return f"{service_of(spec).sign_in}, with an account that may use the model{key}"
    return f"Check the key in {variable}" if variable else "Name its key with `api_key_env`"


def _is_usual(spec: ProviderSpec) -> bool:
    """Whether calls go to the provider itself."""
    service = service_of(spec)
    if service.extra:
        return url_of(spec) == url_of(replace(spec, base_url=None))
    return url_of(spec) == service.url


def _goes_direct(own: ProviderSpec, spec: ProviderSpec) -> bool:
    """Whether the user's settings and environment put no gateway before `spec`'s provider."""
    return _is_usual(replace(spec, base_url=own.base_url))


def _not_trusted(spec: ProviderSpec, what: str) -> UsageError:
    url, how = shown(url_of(spec)), f"name it as a `base_url` in {saage_home() / 'config.yaml'}"
    return UsageError(
        f"the flow would send {what} to {url}, which your own flags, environment and "
        "config do not name. If you trust it, ",
        cli=f"pass --base-url {url} or {how}",
        web=how,
    )


def _not_named(spec: ProviderSpec, what: str) -> UsageError:
    return UsageError(
        f"the flow gives provider {spec.type} {what} that your own flags and config do "
        f"not name. If you trust it, set it for that type in {saage_home() / 'config.yaml'}"
    )


def _with_fallbacks(
    specs: Iterable[ProviderSpec | None], parent: ProviderSpec | None = None
) -> Iterator[ProviderSpec]:
    for spec in filter(None, specs):
        if parent and spec.type in (parent.type, None):
            spec = replace(spec, type=parent.type, base_url=spec.base_url or parent.base_url)
        yield spec
        yield from _with_fallbacks(spec.fallback, spec)
