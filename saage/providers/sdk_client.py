"""Streams one request through an official SDK. Slow to import and to construct."""

from __future__ import annotations

import os
import ssl
from typing import Any

import anyio
import httpx2
import msgspec

from saage.config import ProviderSpec
from saage.providers.catalog import service_of, url_of
from saage.providers.errors import CallError, error_from
from saage.providers.wire import Json, RawReply, Reader, encode
from saage.values import seconds

TOTAL_SECONDS = 3600
IDLE_SECONDS = 600  # a reasoning model, or a local one reading a long prompt, is silent for minutes
CONNECT_SECONDS = 20
LINGER_SECONDS = 1  # for a server to hang up, once it has said everything
LARGEST_EVENT = 64 * 2**20
# What reading a stream raises when its JSON has an unexpected shape.
_UNREADABLE = (msgspec.DecodeError, LookupError, TypeError, AttributeError, ValueError)


class Endpoint:
    """One base URL and key.

    Each call in flight has a client to itself, kept for the next call. One shared client would
    do, but its pool looks at every connection whenever any request starts or ends.
    """

    def __init__(self, spec: ProviderSpec, key: str | None) -> None:
        self._url = url_of(spec)
        self._sdk: Any
        self._client_class: Any
        if spec.type == "anthropic":
            import anthropic

            self._sdk, self._client_class = anthropic, anthropic.AsyncAnthropic
            self._settings: dict[str, Any] = {"open_telemetry": False}
            self._settings["base_url"] = self._url.removesuffix("/v1")
        else:
            import openai

            self._sdk, self._client_class = openai, openai.AsyncOpenAI
            self._settings = {"base_url": self._url}
        self._total = TOTAL_SECONDS if spec.timeout is None else seconds(spec.timeout)
        self._idle = IDLE_SECONDS if spec.timeout is None else self._total
        self._settings |= {
            "api_key": key or "none",  # left unset, the SDK would take one from the environment
            "max_retries": 0,
            "timeout": httpx2.Timeout(self._idle, connect=CONNECT_SECONDS),
        }
        self._options = {"headers": self._headers(spec, key)}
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
                raise CallError("outage", "the reply ended early")
            return raw._replace(was_streamed=was_streamed)
        except self._sdk.APIStatusError as error:
            raise error_from(error.body, error.status_code, error.response.headers) from None
        except (self._sdk.APIConnectionError, httpx2.RequestError, OSError) as error:
            raise self._lost(error) from None
        except _UNREADABLE as error:
            raise CallError("outage", f"the reply could not be read ({error!r})") from None
        finally:
            self._free.append(client)

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.pop().close()

    async def _exchange(self, client: Any, path: str, body: bytes, reader: Reader) -> bool:
        """Whether the reply came as a stream."""
        closed = False
        with anyio.move_on_after(self._total) as limit:
            response = await client.post(
                path, cast_to=httpx2.Response, content=body, options=self._options, stream=True
            )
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
            finally:
                await response.aclose()
        if limit.cancelled_caught and not closed:
            raise CallError("outage", f"no whole reply within {self._total:g} s (see `timeout`)")
        return True

    def _lost(self, error: BaseException) -> CallError:
        cause = error.__cause__ if isinstance(error, self._sdk.APIConnectionError) else error
        if isinstance(cause, httpx2.ReadTimeout):
            return CallError(
                "outage", f"the server was silent for {self._idle:g} s (see `timeout`)"
            )
        return CallError(
            "outage", f"{type(cause).__name__}: {str(cause) or 'the connection failed'}"
        )

    def _new_client(self) -> Any:
        # Redirects are not followed: the conversation goes only where the user sent it.
        http = httpx2.AsyncClient(verify=self._tls, limits=httpx2.Limits(keepalive_expiry=60))
        self._clients.append(self._client_class(http_client=http, **self._settings))
        return self._clients[-1]

    def _headers(self, spec: ProviderSpec, key: str | None) -> dict[str, Any]:
        """Cancel what the SDK takes from the environment, except where it was meant to go."""
        service = service_of(spec)
        if service.url_variable and self._url == service.usual_url:
            return {}
        lines = os.environ.get(f"{self._sdk.__name__.upper()}_CUSTOM_HEADERS", "").split("\n")
        names = [line.partition(":")[0].strip().lower() for line in lines if ":" in line]
        headers = dict.fromkeys([*names, "openai-organization", "openai-project"], self._sdk.omit)
        return headers | {"authorization": f"Bearer {key}" if key else self._sdk.omit}


def _feed(event: httpx2.ServerSentEvent, reader: Reader) -> bool:
    """True for the event that closes the stream."""
    if event.event == "error":
        raise error_from(_parsed(event.data))
    return event.data == "[DONE]" or (
        bool(event.data) and reader.feed(msgspec.json.decode(event.data))
    )


async def _read_document(response: httpx2.Response, reader: Reader) -> None:
    """A 200 that is no stream: an error, a whole reply, or some other site's page."""
    await response.aread()
    document = _parsed(response.text)
    if not isinstance(document, dict):
        raise CallError("outage", f"the answer is not a model's reply: {document}")
    reader.whole(document)


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
