"""One model at one provider: a call with its retries and its price."""

from __future__ import annotations

import asyncio
import random
import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from saage.config import ProviderSpec, Retry
from saage.errors import Halt
from saage.providers.anthropic import Messages
from saage.providers.base import ContextOverflow, Conversation, Provider
from saage.providers.errors import Fault
from saage.providers.openai_chat import Chat
from saage.providers.openai_responses import Responses
from saage.providers.prices import Listing, cost_of
from saage.providers.protocol import Json, RequestState, Wire, encode
from saage.providers.replies import Draft, counted, finish
from saage.runs.messages import Reply, Usage
from saage.values import seconds

if TYPE_CHECKING:
    from saage.providers.client import Endpoint

T = TypeVar("T")

LONGEST_WAIT = 3600  # a longer Retry-After counts as an outage at once
_WIRES: dict[str | None, type[Wire]] = {"anthropic": Messages, "openai": Responses}
_ABOUT_SCHEMA = re.compile(r"schema|grammar|response_format", re.IGNORECASE)
_ABOUT_REASONING = re.compile(r"thinking|signature|encrypted|reasoning", re.IGNORECASE)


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
            raise Fault("outage", str(halt)) from None
        except Exception as error:
            raise Fault("outage", repr(error)) from None


class ServiceModel:
    """One model at a built-in service: a call with its retries and its price."""

    def __init__(
        self,
        spec: ProviderSpec,
        endpoint: Callable[[], Future[Endpoint]],
        listing: Callable[[], Future[Listing]],
        warn: Callable[[str], None],
        safe: Callable[[Fault], str],
    ) -> None:
        self.spec = spec
        self._wire = _WIRES.get(spec.type, Chat)(spec)
        self._endpoint, self._listing, self._warn = endpoint, listing, warn
        self._safe = safe
        self._retry = spec.retry or Retry()
        self._rejected_schemas: list[object] = []

    async def complete(self, conversation: Conversation) -> Reply:
        """Raises the last `Fault` once there is nothing more to try."""
        listing, endpoint = await _loaded(self._listing()), await _loaded(self._endpoint())
        retrying = AsyncRetrying(
            retry=retry_if_exception(_passes),
            stop=stop_after_attempt(self._retry.max_attempts),
            wait=self._wait,
            sleep=asyncio.sleep,
            before_sleep=self._announce,
            reraise=True,
        )
        reply: Reply = await retrying(self._attempt, endpoint, conversation)
        usage = replace(reply.usage, cost_usd=cost_of(reply.usage, self.spec, listing))
        return replace(reply, usage=usage, model=str(self.spec.model))

    async def _attempt(self, endpoint: Endpoint, conversation: Conversation) -> Reply:
        if self not in conversation.memo:
            conversation.memo[self] = RequestState(
                conversation.schema not in self._rejected_schemas
            )
        state = conversation.memo[self]
        body = self._wire.body(conversation, state)
        try:
            draft = await endpoint.stream(self._wire.path, body, self._wire.reader())
        except Fault as fault:
            if fault.kind == "refused":
                return Reply(self._safe(fault), stop="refused")
            conversation.memo[self] = self._plainer(conversation, state, fault)
            return await self._attempt(endpoint, conversation)
        if not draft.usage.tokens:
            draft = draft._replace(usage=_estimated(body, draft))
        elif self.spec.type == "local":
            _check_nothing_was_dropped(draft.usage, state)
        return finish(draft, conversation, state.call_ids, self._wire.name)

    def _plainer(
        self, conversation: Conversation, sent: RequestState, fault: Fault
    ) -> RequestState:
        """The conversation without an extra that the server may have objected to."""
        rejected = fault.kind == "rejected"
        if rejected and sent.has_native and _ABOUT_REASONING.search(str(fault)):
            # Reasoning is signed with what came before it, which masking or --force can change.
            self._tell(fault, "going on without its earlier reasoning")
            return RequestState(sent.with_schema, native_from=len(conversation.messages))
        named = fault.kind in ("rejected", "outage") and _ABOUT_SCHEMA.search(str(fault))
        if sent.has_schema and (rejected or named):
            self._tell(fault, "asking again without structured output")
            if named and conversation.schema not in self._rejected_schemas:
                self._rejected_schemas.append(conversation.schema)
            return RequestState(False, sent.native_from)
        raise fault

    def _wait(self, state: RetryCallState) -> float:
        doubled = seconds(self._retry.base_delay) * 2.0 ** min(state.attempt_number - 1, 60)
        delay = min(doubled, seconds(self._retry.max_delay))
        # Jitter comes on top of Retry-After too, or every waiting branch would return at once.
        return max(delay / 2, _fault_in(state).wait) + random.uniform(0, delay / 2)

    def _announce(self, state: RetryCallState) -> None:
        attempt = f"attempt {state.attempt_number + 1} of {self._retry.max_attempts}"
        self._tell(_fault_in(state), f"{attempt} in {state.upcoming_sleep:.1f} s")

    def _tell(self, fault: Fault, action: str) -> None:
        self._warn(f"{self._wire.name}: {self._safe(fault)}; {action}")


async def _loaded(future: Future[T]) -> T:
    # Shielded, because other calls wait for the same future.
    return future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))


def _passes(error: BaseException) -> bool:
    return isinstance(error, Fault) and error.kind == "outage" and error.wait <= LONGEST_WAIT


def _fault_in(state: RetryCallState) -> Fault:
    fault = state.outcome and state.outcome.exception()
    assert isinstance(fault, Fault)
    return fault


def _estimated(body: Json, draft: Draft) -> Usage:
    """Four characters a token, so that budgets still bite on a server that counts nothing."""
    written = len(draft.text) + sum(len(str(call.arguments)) for call in draft.calls)
    return counted(len(encode(body)) // 4, written // 4 + 1, 0, 0, draft.usage.cost_usd)


def _check_nothing_was_dropped(usage: Usage, state: RequestState) -> None:
    """Ollama cuts a long prompt without a word. Only its token count gives that away."""
    if 1024 < usage.input_tokens < state.words:
        raise Fault(
            "overflow",
            f"the server read only {usage.input_tokens:,} tokens of {state.words:,} words; "
            "raise its context length, and set `context_window` to match",
        )
