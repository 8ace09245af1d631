"""Calls to one model, with their retries and price."""

from __future__ import annotations

import asyncio
import random
import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from saage.config import ProviderSpec, Retry
from saage.errors import Halt
from saage.providers.anthropic import Messages
from saage.providers.base import ContextOverflow, Conversation, Provider, Waits
from saage.providers.catalog import service_of
from saage.providers.errors import CallError
from saage.providers.ollama import Ollama
from saage.providers.openai_chat import Chat
from saage.providers.openai_responses import Responses
from saage.providers.pace import LONGEST_WAIT, Pace
from saage.providers.prices import Listing, cost_of
from saage.providers.wire import (
    DraftingReader,
    Json,
    RawReply,
    RequestState,
    Wire,
    encode,
    finish,
    usage_from,
)
from saage.runs.messages import Reply, ToolResult, Usage

if TYPE_CHECKING:
    from saage.providers.sdk_client import Endpoint

T = TypeVar("T")

_WIRES: dict[str, type[Wire]] = {"messages": Messages, "responses": Responses, "chat": Chat}
_ABOUT_SCHEMA = re.compile(r"schema|grammar|response_format", re.IGNORECASE)
_ABOUT_IMAGES = re.compile(r"image|vision|multi-?modal", re.IGNORECASE)
_TOOL_INDEX = re.compile(r"(?:.*function_declarations|\btools)[.\[](\d+)")
_ABOUT_REASONING = re.compile(r"thinking|signature|encrypted|reasoning", re.IGNORECASE)


class ServiceModel:
    """One model at a built-in service: a call with its retries and its price."""

    def __init__(
        self,
        spec: ProviderSpec,
        endpoint: Callable[[], Future[Endpoint]],
        listing: Callable[[], Future[Listing]],
        warn: Callable[[str], None],
        safe: Callable[[CallError], str],
        ollama: Ollama,
    ) -> None:
        self.spec = spec
        self._wire = _WIRES[service_of(spec).protocol](spec)
        self._endpoint, self._listing, self._warn = endpoint, listing, warn
        self._safe, self._ollama = safe, ollama
        self._retry = spec.retry or Retry()
        self.pace = Pace(self._retry)
        self._was_reached = False
        self._rejected_schemas: list[object] = []
        self._rejected_tools: frozenset[str] = frozenset()

    async def complete(self, conversation: Conversation) -> Reply:
        """Raises the last `CallError` once there is nothing more to try."""
        listing, endpoint = await _loaded(self._listing()), await _loaded(self._endpoint())
        try:
            reply = await self._with_retries(endpoint, conversation)
        except CallError as error:
            # A server whose model cannot see may just crash on an image, every time.
            sent = conversation.memo.get(self)
            if error.status != 500 or not (sent and sent.with_images):
                raise
            conversation.memo[self] = sent.anew(images_from=len(conversation.messages))
            try:
                reply = await self._attempt(endpoint, conversation)
            except CallError:
                conversation.memo[self] = sent  # so the images were not the cause
                raise
            self._warn_of(error, "continuing without its images")
        usage = replace(reply.usage, cost_usd=cost_of(reply.usage, self.spec, listing))
        return replace(reply, usage=usage, model=str(self.spec.model))

    def may_recover(self, error: CallError) -> bool:
        """Whether waiting can help. A server that was never there may have another address."""
        return error.kind == "outage" and error.is_passing and self._was_reached

    async def _with_retries(self, endpoint: Endpoint, conversation: Conversation) -> Reply:
        retrying = AsyncRetrying(
            retry=retry_if_exception(self._is_retryable),
            stop=stop_after_attempt(self._retry.max_attempts),
            wait=self._wait,
            sleep=partial(_sleep, conversation.waits),
            before_sleep=self._announce,
            reraise=True,
        )
        async for attempt in retrying:
            with attempt:
                return await self._paced_attempt(endpoint, conversation)
        raise AssertionError("the last attempt raises its error")

    async def _paced_attempt(self, endpoint: Endpoint, conversation: Conversation) -> Reply:
        async with self.pace.attempt(conversation.waits):
            try:
                reply = await self._attempt(endpoint, conversation)
            except CallError as error:
                self._was_reached |= not error.is_absent
                raise
        self._was_reached = True
        return reply

    def _is_retryable(self, error: BaseException) -> bool:
        if not isinstance(error, CallError) or self.pace.is_down:
            return False
        return error.kind == "outage" and error.wait <= LONGEST_WAIT

    async def _attempt(self, endpoint: Endpoint, conversation: Conversation) -> Reply:
        if self not in conversation.memo:
            conversation.memo[self] = RequestState(
                conversation.schema not in self._rejected_schemas,
                without_tools=self._rejected_tools,
            )
        state = conversation.memo[self]
        body = self._wire.body(conversation, state)
        draft = conversation.draft
        reader = DraftingReader(self._wire, draft) if draft else self._wire.reader()
        try:
            raw = await endpoint.stream(self._wire.path, body, reader)
        except CallError as error:
            if error.kind == "refused":
                return Reply(self._safe(error), stop="refused")
            conversation.memo[self] = self._simplified(conversation, state, error)
            return await self._attempt(endpoint, conversation)
        state.was_streamed, state.was_counted = raw.was_streamed, bool(raw.usage.tokens)
        if not raw.usage.tokens:
            raw = raw._replace(usage=_estimated(body, raw, conversation, state))
        elif self.spec.type == "local":
            if raw.is_from_ollama and await self._ollama.has_cut(endpoint, body, raw.usage):
                cut = f"Ollama cut the conversation to fit {self._ollama.context_length:,} tokens"
                self._warn(f"{self._wire.name}: {cut}; for more, raise OLLAMA_CONTEXT_LENGTH")
                raise CallError("overflow", cut)
            _check_nothing_was_dropped(raw.usage, state)
        return finish(raw, conversation, state, self._wire.name)

    def _simplified(
        self, conversation: Conversation, sent: RequestState, error: CallError
    ) -> RequestState:
        """The conversation without an extra that the server may have objected to."""
        rejected = error.kind == "rejected"
        if rejected and (need := self._wire.learn(str(error), sent)):
            if need == "no_effort":
                self._warn_of(error, "continuing without `effort`")
            return sent.anew()
        if rejected and (tool := _mcp_tool_named(str(error), sent.tools)):
            self._warn_of(error, f"continuing without the tool {tool}")
            self._rejected_tools |= {tool}
            return sent.anew(without_tools=self._rejected_tools)
        may_be_images = error.kind in ("rejected", "key") or error.status == 500
        if sent.with_images and may_be_images and _ABOUT_IMAGES.search(str(error)):
            return self._with_fewer_images(sent, error)
        if rejected and sent.has_native and _ABOUT_REASONING.search(str(error)):
            # Reasoning is signed with what came before it, which masking or --force can change.
            self._warn_of(error, "continuing without its earlier reasoning")
            return sent.anew(native_from=len(conversation.messages))
        named = error.kind in ("rejected", "outage") and _ABOUT_SCHEMA.search(str(error))
        if sent.has_schema and (rejected or named):
            self._warn_of(error, "asking again without structured output")
            if named and conversation.schema not in self._rejected_schemas:
                self._rejected_schemas.append(conversation.schema)
            return sent.anew(with_schema=False)
        if sent.with_images and rejected:
            return self._with_fewer_images(sent, error)
        raise error

    def _with_fewer_images(self, sent: RequestState, error: CallError) -> RequestState:
        """Without the older half, since a server may take only a few; in the end, with none."""
        self._warn_of(error, "continuing without the images that it does not accept")
        return sent.anew(images_from=sent.with_images[(len(sent.with_images) - 1) // 2] + 1)

    def _wait(self, state: RetryCallState) -> float:
        delay = self.pace.delay(state.attempt_number)
        # Jitter comes on top of Retry-After too, or every waiting branch would return at once.
        return max(delay / 2, _last_error(state).wait) + random.uniform(0, delay / 2)

    def _announce(self, state: RetryCallState) -> None:
        attempt = f"attempt {state.attempt_number + 1} of {self._retry.max_attempts}"
        self._warn_of(_last_error(state), f"{attempt} in {state.upcoming_sleep:.1f} s")

    def _warn_of(self, error: CallError, action: str) -> None:
        self._warn(f"{self._wire.name}: {self._safe(error)}; {action}")


def _mcp_tool_named(message: str, tools: list[str]) -> str | None:
    """The tool that a server objects to, by its name or its index, if it is an MCP server's."""
    names = re.findall(r"mcp__[\w-]+", message)
    if index := _TOOL_INDEX.search(message):
        names += tools[int(index[1]) :][:1]
    return next((name for name in names if name in tools and name.startswith("mcp__")), None)


async def _sleep(waits: Waits, seconds: float) -> None:
    with waits.off_the_clock():
        await waits.sleep(seconds)


async def _loaded(future: Future[T]) -> T:
    # Shielded, because other calls wait for the same future.
    return future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))


def _last_error(state: RetryCallState) -> CallError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, CallError)
    return error


def _estimated(body: Json, raw: RawReply, conversation: Conversation, sent: RequestState) -> Usage:
    """Four characters a token, so that budgets also hold on a server that reports no usage."""
    written = len(raw.text) + sum(len(str(call.arguments)) for call in raw.calls)
    written += len(encode(raw.native)) if raw.native else 0  # its reasoning
    read = len(encode(body)) // 4
    for message in (conversation.messages[index] for index in sent.with_images):
        assert isinstance(message, ToolResult)
        read += sum(image.tokens - len(image.data) // 3 for image in message.images)  # not base64
    return usage_from(read, written // 4 + 1, 0, 0, raw.usage.cost_usd)


def _check_nothing_was_dropped(usage: Usage, state: RequestState) -> None:
    """A large silent cut shows in the count of any server, such as a gateway before Ollama."""
    if state.words > 1024 and 0 < usage.input_tokens < state.words:
        raise CallError(
            "overflow",
            f"the server read only {usage.input_tokens:,} tokens of {state.words:,} words; "
            "raise its context length, and set `context_window` to match",
        )


class PluginModel:
    """A plug-in's provider. Whatever goes wrong in it counts as an outage, so fallbacks apply."""

    def __init__(self, spec: ProviderSpec, provider: Provider) -> None:
        self.spec, self._provider = spec, provider

    async def complete(self, conversation: Conversation) -> Reply:
        try:
            reply = await self._provider.complete(conversation)
            usage = replace(reply.usage, cost_usd=cost_of(reply.usage, self.spec, Listing()))
            return replace(reply, usage=usage, model=reply.model or self.spec.model or "")
        except ContextOverflow:
            raise
        except Halt as halt:
            if halt.kind != "provider":
                raise
            raise CallError("outage", str(halt)) from None
        except Exception as error:
            raise CallError("outage", repr(error)) from None
