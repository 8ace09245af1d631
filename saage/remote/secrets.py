"""Which secrets a run needs on the box, and their values at each start."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from saage.config import ProviderSpec, credentials_path, load_config, load_credentials
from saage.errors import UsageError
from saage.notify.addresses import portable
from saage.providers import sent_prices
from saage.providers.catalog import (
    SERVICES,
    header_variables,
    key_variable_of,
    place_of,
    service_of,
    url_of,
)
from saage.providers.keys import Keyring, uses_login
from saage.remote.protocol import Secrets
from saage.values import plain


class Needs(Struct, frozen=True):
    """The stored names of a run's secrets. Its only values are those of `--env NAME=value`."""

    keys: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    mcp_servers: tuple[str, ...] = ()
    config: str | None = None
    prices: dict[str, sent_prices.SentPrice] = {}

    def with_env(self, pairs: Iterable[str]) -> Needs:
        """A bare NAME is a secret, whose value is in no argument and no file."""
        secrets, variables = dict.fromkeys(self.secrets), dict(self.variables)
        for pair in pairs:
            name, equals, value = pair.partition("=")
            if not (name.isascii() and name.isidentifier()) or name == "SAAGE_HOME":
                raise UsageError(f"--env {name}: write NAME=value or NAME, for any but SAAGE_HOME")
            if equals:
                variables[name] = value
            else:
                secrets[name] = None
                variables.pop(name, None)
        return replace(self, secrets=tuple(secrets), variables=variables)

    def with_providers(self, specs: Iterable[ProviderSpec]) -> Needs:
        keys, variables = dict.fromkeys(self.keys), dict(self.variables)
        for spec in _with_fallbacks(specs):
            service = service_of(spec)
            keys |= dict.fromkeys(header_variables(spec))
            # A cloud login grants far more than model access, so it is never sent.
            if (name := key_variable_of(spec)) and not uses_login(spec):
                keys[name] = None
            if (name := service.url_variable) and os.environ.get(name):
                variables.setdefault(name, os.environ[name])
            for place, names in service.places.items():
                if names and (value := place_of(ProviderSpec(type=spec.type), place)):
                    variables.setdefault(names[0], value)
        return replace(self, keys=tuple(keys), variables=variables)

    def with_prices(self, specs: Iterable[ProviderSpec]) -> Needs:
        prices = sent_prices.prices_to_send(_with_fallbacks(specs))
        return replace(self, prices=self.prices | prices)

    def environment(self, *, insist: bool) -> dict[str, str]:
        credentials = cache(load_credentials)
        values = dict(self.variables)
        if self.prices:
            values[sent_prices.VARIABLE] = msgspec.json.encode(self.prices).decode()
        with suppress(UsageError):  # `gather` reports a config that cannot be read
            values |= portable(load_config(Path(self.config) if self.config else None).notify)[1]
        saved = Keyring((), credentials).known() if self.keys else {}
        for name in self.keys:
            values.setdefault(name, os.environ.get(name, "").strip() or saved.get(name, ""))
        for name in self.secrets:
            values.setdefault(name, os.environ.get(name) or credentials().secrets.get(name, ""))
        missing = [name for name in (*self.keys, *self.secrets) if not values[name]]
        if missing and insist:
            raise UsageError(
                f"the run needs {', '.join(missing)}, which the remote machine does not keep. "
                f"Export each, or add it to {credentials_path()}"
            )
        return {name: value for name, value in values.items() if name not in missing}

    def gather(self, *, insist: bool = True) -> Secrets:
        environment = self.environment(insist=insist)
        settings, urls = "{}", dict[str, str]()
        with nullcontext() if insist else suppress(UsageError):
            config = load_config(Path(self.config) if self.config else None)
            notify, urls = portable(config.notify)
            config = replace(config, notify=notify)
            servers = {n: s for n, s in config.mcp_servers.items() if n in self.mcp_servers}
            written = msgspec.to_builtins(replace(config, mcp_servers=servers), enc_hook=plain)
            settings = json.dumps(written, ensure_ascii=False)
        return Secrets(
            environment=environment,
            key_names=tuple(name for name in (*self.keys, *urls) if name not in self.secrets),
            masked=tuple(
                name for name in (*self.keys, *self.secrets, *urls) if name in environment
            ),
            config=settings,
        )


def loopback_urls(specs: Iterable[ProviderSpec]) -> set[str]:
    hosts = (urlsplit(url_of(spec)) for spec in _with_fallbacks(specs))
    local = ("localhost", "127.0.0.1", "::1")
    return {url.netloc.rpartition("@")[2] for url in hosts if url.hostname in local}


def _with_fallbacks(specs: Iterable[ProviderSpec]) -> list[ProviderSpec]:
    return [each for spec in specs for each in (spec, *spec.fallback) if each.type in SERVICES]
