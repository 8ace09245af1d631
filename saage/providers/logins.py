"""A cloud's usual credentials, for a provider that has no key. Everything here may block."""

from __future__ import annotations

import errno
import logging
import socket
import subprocess
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from saage.config import ProviderSpec
from saage.providers.catalog import place_of, service_of
from saage.providers.errors import CallError

_NETWORK = (ConnectionError, TimeoutError, socket.gaierror, subprocess.TimeoutExpired)


class Access(NamedTuple):
    """What one call needs: a bearer token, or AWS keys to sign with."""

    token: str | None = None
    client_settings: dict[str, str | None] = {}  # noqa: RUF012


_Source = Callable[[], Access]  # it caches, and renews what is about to expire


class Login:
    def __init__(self, spec: ProviderSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()  # so that a fan-out signs in once
        self._source: _Source | None = None
        self._latest = Access()

    def access(self, refused: Access | None = None) -> Access:
        """Raises `CallError`. After a refusal it reloads the login, which may have been renewed."""
        with self._lock:
            try:
                if self._source is None or refused == self._latest:
                    self._source = _SOURCES[str(service_of(self._spec).extra)](self._spec)
                self._latest = self._source()
            except Exception as error:  # each library has many of its own
                self._source = None
                message = f"cannot sign in: {error or type(error).__name__}"
                raise CallError("outage" if _is_passing(error) else "key", message) from None
            return self._latest

    def secrets(self) -> dict[str, str]:
        """For masking, since a server may quote the request that it refuses."""
        token, settings = self._latest
        found = {name: settings.get(name) for name in ("aws_secret_key", "aws_session_token")}
        found[f"{self._spec.type}_token"] = token
        return {name.upper(): value for name, value in found.items() if value}


def _is_passing(error: BaseException | None) -> bool:
    while error:
        has_no_route = getattr(error, "errno", None) in (errno.ENETUNREACH, errno.EHOSTUNREACH)
        if isinstance(error, _NETWORK) or has_no_route or getattr(error, "retryable", False):
            return True
        error = error.__cause__ or error.__context__
    return False


def _aws(spec: ProviderSpec) -> _Source:
    import boto3

    credentials = boto3.Session(region_name=place_of(spec, "region")).get_credentials()
    if credentials is None:
        raise LookupError("no AWS credentials were found")

    def access() -> Access:
        keys = credentials.get_frozen_credentials()
        settings = {
            "api_key": None,  # the SDK would take an empty variable for one
            "aws_access_key": keys.access_key,
            "aws_secret_key": keys.secret_key,
            "aws_session_token": keys.token,
        }
        return Access(None, settings)

    return access


def _google(spec: ProviderSpec) -> _Source:
    import google.auth
    from google.auth.transport.requests import Request

    credentials: Any
    credentials, its_project = google.auth.default(
        ["https://www.googleapis.com/auth/cloud-platform"]
    )
    if not (project := place_of(spec, "project") or its_project):
        raise LookupError("the login has no project; set `project` or ANTHROPIC_VERTEX_PROJECT_ID")

    def access() -> Access:
        if not credentials.valid:
            credentials.refresh(partial(Request(), timeout=30))
        return Access(credentials.token, {"project_id": project})

    return access


def _entra(spec: ProviderSpec) -> _Source:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    # With no handler, it would print each error that it also raises.
    logging.getLogger("azure.identity").addHandler(logging.NullHandler())
    scope = "https://cognitiveservices.azure.com/.default"
    token = get_bearer_token_provider(DefaultAzureCredential(), scope)
    return lambda: Access(token())


_SOURCES = {"bedrock": _aws, "vertex": _google, "azure": _entra}
