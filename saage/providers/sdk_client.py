"""Streams one request through an official SDK. Slow to import and to construct."""

from __future__ import annotations

import os
import re
import socket
import ssl
from collections.abc import Iterator
from functools import partial
from typing import Any

import anyio
import httpx2
import msgspec

from saage.config import ProviderSpec
from saage.providers.catalog import key_variable_of, place_of, service_of, split_query, url_of
from saage.providers.errors import CallError, error_from, unreadable
from saage.providers.logins import Access, Login
from saage.providers.wire import DONE, Json, RawReply, Reader, encode
from saage.threads import in_daemon_thread
from saage.values import seconds

# Our bodies are written for these. Left to the SDKs, they would change with an upgrade.
ANTHROPIC_VERSION = "2026-10-21"
AZURE_VERSION = "v1"
TOTAL_SECONDS = 3600
IDLE_SECONDS = 600  # a reasoning model, or a local one reading a long prompt, is silent for minutes
CONNECT_SECONDS = 20
LINGER_SECONDS = 1  # for a server to hang up, once it has said everything
LARGEST_EVENT = 64 * 2**20
_NO_KEY = "none"  # left unset, the SDK would take one from the environment
# What reading a stream raises when its JSON has an unexpected shape.
_UNREADABLE = (msgspec.DecodeError, LookupError, TypeError, AttributeError, ValueError)


class Endpoint:
    """One base URL and key.

    Each call in flight has a client to itself, kept for the next call. One shared client would
    do, but its pool looks at every connection whenever any request starts or ends.
    """

    def __init__(
        self, spec: ProviderSpec, key: str | None, headers: dict[str, str], login: Login | None
    ) -> None:
        self._url, self._login = url_of(spec), login
        self._sdk: Any
        if service_of(spec).protocol == "messages":
            import anthropic

            self._sdk, (name, self._settings) = anthropic, _anthropic_client(spec, key)
        else:
            import openai

            self._sdk, (name, self._settings) = openai, _openai_client(spec, key)
        self._client_class = getattr(self._sdk, name)
        self._rewrites_body = spec.type in ("bedrock", "vertex")  # the model moves into the path
        self._bad_frames: tuple[type[Exception], ...] = ()
        if spec.type == "bedrock":
            from botocore.eventstream import ParserError

            self._bad_frames = (ParserError,)
        self._total = TOTAL_SECONDS if spec.timeout is None else seconds(spec.timeout)
        self._idle = IDLE_SECONDS if spec.timeout is None else self._total
        self._settings |= {
            "max_retries": 0,
            "timeout": httpx2.Timeout(self._idle, connect=CONNECT_SECONDS),
        }
        self._headers = self._usual_headers(spec, key) | headers
        # Loading certificates is slow, so it is done once, and not at all for plain HTTP.
        secure = self._url.lower().startswith("https")
        self._tls = (
            httpx2.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        self._clients: list[Any] = []
        self._free = [self._new_client()]
        anyio.run(anyio.sleep, 0)  # imports its asyncio backend here, not on the event loop

    async def stream(self, path: str, body: Json, reader: Reader) -> RawReply:
        """Post `body` and read the whole reply. Raises `CallError`."""
        # The SDK's own encoder is slower, and refuses a file name that is not UTF-8.
        content = encode(body)
        client = self._free.pop() if self._free else self._new_client()
        try:
            was_streamed = await self._exchange(client, path, content, reader)
            if (raw := reader.raw_reply()) is None:
                raise unreadable("the reply ended early")
            return raw._replace(was_streamed=was_streamed)
        except self._sdk.APIStatusError as error:
            raise error_from(error.body, error.status_code, error.response.headers) from None
        except (self._sdk.APIConnectionError, httpx2.RequestError, OSError) as error:
            raise self._lost(error) from None
        except _UNREADABLE as error:
            raise unreadable(f"the reply could not be read ({error!r})") from None
        finally:
            self._free.append(client)

    async def get(self, path: str) -> Any:
        """What the server has at `path`, beside its /v1, asked without the key. None if refused."""
        url = split_query(self._url)[0].removesuffix("/v1") + path
        try:
            async with httpx2.AsyncClient(verify=self._tls) as http:
                response = await http.get(url)
        except httpx2.RequestError:
            return {}  # no refusal, so it is worth asking again
        return _parsed(response.text) if response.is_success else None

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.pop().close()

    async def _exchange(self, client: Any, path: str, body: bytes, reader: Reader) -> bool:
        """Whether the reply came as a stream."""
        closed = False
        with anyio.move_on_after(self._total) as limit:
            response = await self._post(client, path, body)
            try:
                if "text/event-stream" not in response.headers.get("content-type", ""):
                    await _read_document(response, reader)
                    return False
                # Read on to the very end, or the connection cannot be used again.
                async for event in httpx2.EventSource(response, LARGEST_EVENT):
                    if not closed and (closed := _feed(event, reader)):
                        limit.deadline = anyio.current_time() + LINGER_SECONDS
            except (self._sdk.APIConnectionError, httpx2.TransportError):
                if not closed:
                    raise
            except self._bad_frames as error:
                raise ValueError(error) from None
            finally:
                await response.aclose()
        if limit.cancelled_caught and not closed:
            raise CallError("outage", f"no whole reply within {self._total:g} s (see `timeout`)")
        return True

    async def _post(self, client: Any, path: str, body: bytes) -> httpx2.Response:
        if self._login is None:
            return await self._send(client, path, body, Access())
        access = await in_daemon_thread(self._login.access)
        try:
            return await self._send(client, path, body, access)
        except (self._sdk.AuthenticationError, self._sdk.PermissionDeniedError):
            renewed = await in_daemon_thread(partial(self._login.access, refused=access))
            if renewed == access:
                raise
            return await self._send(client, path, body, renewed)

    async def _send(self, client: Any, path: str, body: bytes, access: Access) -> httpx2.Response:
        for name, value in access.client_settings.items():
            setattr(client, name, value)
        headers = self._headers | (self._bearer(access.token) if access.token else {})
        payload: Json = {"content": body}
        if self._rewrites_body:
            payload = {"body": {"anthropic_version": ANTHROPIC_VERSION} | msgspec.json.decode(body)}
        response: httpx2.Response = await client.post(
            path, cast_to=httpx2.Response, options={"headers": headers}, stream=True, **payload
        )
        return response

    def _lost(self, error: BaseException) -> CallError:
        cause = error.__cause__ if isinstance(error, self._sdk.APIConnectionError) else error
        if isinstance(cause, httpx2.ReadTimeout):
            return CallError(
                "outage", f"the server was silent for {self._idle:g} s (see `timeout`)"
            )
        lost = CallError(
            "outage", f"{type(cause).__name__}: {str(cause) or 'the connection failed'}"
        )
        causes = list(_causes(error))
        lost.is_absent = any(map(_is_absence, causes))
        lost.is_passing = not any(isinstance(x, ssl.SSLCertVerificationError) for x in causes)
        return lost

    def _new_client(self) -> Any:
        # Redirects are not followed: the conversation goes only where the user sent it.
        http = httpx2.AsyncClient(verify=self._tls, limits=httpx2.Limits(keepalive_expiry=60))
        self._clients.append(self._client_class(http_client=http, **self._settings))
        return self._clients[-1]

    def _usual_headers(self, spec: ProviderSpec, key: str | None) -> dict[str, Any]:
        service, headers = service_of(spec), dict[str, Any]()
        # Cancel what the SDK takes from the environment, except where it was meant to go.
        if spec.type != self._sdk.__name__ or self._url != url_of(ProviderSpec(type=spec.type)):
            lines = os.environ.get(f"{self._sdk.__name__.upper()}_CUSTOM_HEADERS", "").split("\n")
            names = [line.partition(":")[0].strip().lower() for line in lines if ":" in line]
            headers = dict.fromkeys(
                [*names, "openai-organization", "openai-project"], self._sdk.omit
            )
            headers["authorization"] = self._sdk.omit
            if key:
                headers |= _key_headers(spec, key)
        token_variable = service.token_variable
        if key and token_variable and str(key_variable_of(spec)).endswith(token_variable):
            headers |= self._bearer(key)
        if service.protocol == "messages" and not self._rewrites_body:
            headers["anthropic-version"] = ANTHROPIC_VERSION
        return headers

    def _bearer(self, token: str) -> dict[str, Any]:
        no_keys = dict.fromkeys(("x-api-key", "api-key"), self._sdk.omit)
        return no_keys | {"authorization": f"Bearer {token}"}


def _key_headers(spec: ProviderSpec, key: str) -> dict[str, str]:
    if spec.type == "foundry":
        return {"x-api-key": key, "api-key": key}
    return {"api-key": key} if spec.type == "azure" else {"authorization": f"Bearer {key}"}


def _anthropic_client(spec: ProviderSpec, key: str | None) -> tuple[str, Json]:
    """The name of the SDK's class, and its arguments."""
    url, query = split_query(url_of(spec))
    settings: Json = {"base_url": url, "default_query": query, "open_telemetry": False}
    if spec.type == "bedrock":
        settings |= {"api_key": key, "aws_region": place_of(spec, "region")}
        return "AsyncAnthropicBedrock", settings | {"middleware": [_pass_on]}
    if spec.type == "vertex":
        settings |= {"region": place_of(spec, "region"), "project_id": place_of(spec, "project")}
        return "AsyncAnthropicVertex", settings
    settings["base_url"] = url.removesuffix("/v1/messages").removesuffix("/v1")
    settings["api_key"] = key or _NO_KEY
    return "AsyncAnthropicFoundry" if spec.type == "foundry" else "AsyncAnthropic", settings


async def _pass_on(request: Any, call_next: Any) -> Any:
    """With any middleware, the SDK turns AWS's binary frames into server-sent events."""
    return await call_next(request)


def _openai_client(spec: ProviderSpec, key: str | None) -> tuple[str, Json]:
    url, query = split_query(url_of(spec))
    settings = {"base_url": url, "default_query": query, "api_key": key or _NO_KEY}
    if spec.type != "azure":
        return "AsyncOpenAI", settings
    # Azure's portal shows a resource's root, or a whole URL. Dated versions have no /v1.
    version = query.get("api-version", AZURE_VERSION)
    root = re.sub(r"/openai(/(v1|responses|deployments)(/.*)?)?$", "", url)
    url = f"{root}/openai" if version[:1].isdigit() else f"{root}/openai/v1"
    return "AsyncAzureOpenAI", settings | {"base_url": url, "api_version": version}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    if error is not None:
        yield error
        for cause in getattr(error, "exceptions", None) or [error.__cause__ or error.__context__]:
            yield from _causes(cause)


def _is_absence(error: BaseException) -> bool:
    """A mistyped region or host gives EAI_NONAME; a name server that is away, EAI_AGAIN."""
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_NONAME
    return isinstance(error, ConnectionRefusedError)


def _feed(event: httpx2.ServerSentEvent, reader: Reader) -> bool:
    """True for the event that closes the stream."""
    if event.event == "error":
        raise error_from(_parsed(event.data))
    if event.data == "[DONE]":
        reader.feed(DONE)
        return True
    return bool(event.data) and reader.feed(msgspec.json.decode(event.data))


async def _read_document(response: httpx2.Response, reader: Reader) -> None:
    """A 200 that is no stream: an error, a whole reply, or some other site's page."""
    await response.aread()
    document = _parsed(response.text)
    if not isinstance(document, dict):
        raise unreadable(f"the answer is not a model's reply: {document}")
    reader.whole(document)


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
