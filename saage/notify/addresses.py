"""Where messages go, and where their links lead."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from saage.config import (
    Credentials,
    Notify,
    load_config,
    load_credentials,
    saage_home,
    secret_value,
    variable_in,
)

WRITTEN_OUT = "NOTIFY_URL_"  # with a number, the name of a URL that is not given as a variable


class Addresses:
    """The URLs of `notify`, each of which is a secret."""

    def __init__(self, notify: Notify) -> None:
        self.urls: dict[str, str] = {}  # by a name that may be shown
        self.unset: list[str] = []
        for number, written in enumerate(notify.urls, 1):
            name = variable_in(written) or f"URL {number} ({written.partition(':')[0]})"
            if url := secret_value(written, load_credentials):
                self.urls[name] = url
            else:
                self.unset.append(f"{name} is not set, in the environment or under [secrets]")


def secrets_of(
    extra: str | None, notify: Notify | None, credentials: Callable[[], Credentials]
) -> dict[str, str]:
    """Every URL to mask, by variable, including those that the config file `extra` overrides."""
    overridden = load_config().notify if extra else None
    written = dict.fromkeys(url for each in (notify, overridden) if each for url in each.urls)
    return {
        variable_in(url) or f"{WRITTEN_OUT}{number}": value
        for number, url in enumerate(written, 1)
        if (value := secret_value(url, credentials))
    }


def portable(notify: Notify | None) -> tuple[Notify | None, dict[str, str]]:
    """For another machine: the setting with each URL as a variable, and those variables."""
    if notify is None:
        return None, {}
    written = {variable_in(u) or f"SAAGE_NOTIFY_{n}": u for n, u in enumerate(notify.urls, 1)}
    values = {name: secret_value(url, load_credentials) for name, url in written.items()}
    moved = replace(notify, urls=tuple(f"${n}" for n in written), server_url=server_url(notify))
    return moved, {name: value for name, value in values.items() if value}


def address_file() -> Path:
    """Holds the address of this user's server while it runs."""
    return saage_home() / "server.address"


def server_url(notify: Notify) -> str | None:
    with suppress(OSError, ValueError):
        return (notify.server_url or address_file().read_text()).rstrip("/")
    return None
