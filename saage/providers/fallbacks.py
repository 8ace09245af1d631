"""A model and its fallbacks as one provider, which waits for an outage of them all to pass."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from itertools import count

from msgspec.structs import replace

from saage.config import ProviderSpec, Retry
from saage.errors import Halt
from saage.providers.base import ContextOverflow, Conversation
from saage.providers.catalog import is_plugin, name_and_url, name_of
from saage.providers.errors import CallError
from saage.providers.keys import key_advice
from saage.providers.model import PluginModel, ServiceModel
from saage.runs.messages import Reply
from saage.values import duration, seconds

# A model that is down goes to the back for this long, so that every turn does not wait for it.
REST_SECONDS = 300

Model = ServiceModel | PluginModel
Failures = list[tuple[Model, CallError]]


class FallbackChain:
    def __init__(
        self, models: Sequence[Model], warn: Callable[[str], None], safe: Callable[[CallError], str]
    ) -> None:
        self._first = models[0]
        self._rests_until = dict.fromkeys(models, 0.0)
        self._warn, self._safe = warn, safe
        self._patience = seconds((models[0].spec.retry or Retry()).outage)
        self._down_since: float | None = None

    async def complete(self, conversation: Conversation) -> Reply:
        found = await self._ask_each(conversation)
        if isinstance(found, list):
            found = await self._outlast(conversation, found)
        if self._down_since is not None:
            lasted, self._down_since = duration(time.monotonic() - self._down_since), None
            self._warn(f"{found.model} answers again, after an outage of {lasted}")
        return found

    async def _ask_each(self, conversation: Conversation) -> Reply | Failures:
        now, failures, refusal = time.monotonic(), Failures(), None
        waiting = sorted(self._rests_until, key=lambda model: self._rests_until[model] > now)
        while waiting:
            model = waiting.pop(0)
            try:
                reply = await model.complete(conversation)
            except CallError as error:
                failures.append((model, error))
                problem = self._described(model, error)
                if error.kind == "overflow":
                    raise ContextOverflow(problem) from None
                # A fallback's own mistake must not keep the call from the models that work.
                if model is self._first and error.kind not in ("outage", "quota"):
                    break
                if waiting:
                    self._rests_until[model] = time.monotonic() + max(REST_SECONDS, error.wait)
            else:
                if refusal is not None:  # it was paid for too
                    paid = refusal.usage
                    reply = replace(reply, usage=reply.usage + paid, refused_tokens=paid.tokens)
                if reply.stop != "refused":
                    return reply
                refusal, problem = reply, f"{name_of(model.spec)} refused to answer"
            if waiting:
                self._warn(f"{problem}; falling back to {name_of(waiting[0].spec)}")
        return refusal or failures

    async def _outlast(self, conversation: Conversation, failures: Failures) -> Reply:
        waits, began = conversation.waits, time.monotonic()
        with waits.off_the_clock():
            for rounds in count(1):
                waited = time.monotonic() - min(began, self._down_since or began)
                passing = [
                    (model, error)
                    for model, error in failures
                    if isinstance(model, ServiceModel) and model.may_recover(error)
                    if waited + error.wait < self._patience
                ]
                if not (passing and waits.is_patient):
                    break
                model = passing[0][0]
                if all(each.pace.is_down for each, _ in passing):  # else this call was unlucky
                    waits.tell_of_outage(self._announced(*passing[0]))
                delay = model.pace.delay(rounds) * random.uniform(0.25, 0.5)
                await waits.sleep(min(delay, self._patience - waited))
                if isinstance(found := await self._ask_each(conversation), Reply):
                    return found
                failures = found
        lines = [self._described(*failure) for failure in failures]
        if rounds > 1:
            lines.append(f"It was tried again for {duration(waited)} (retry.outage).")
        message = "\n".join([*lines, _advice(failures[-1][1], failures[-1][0].spec)])
        resume = ", then continue with `saage resume`."
        raise Halt("provider", message, conversation.step, cli=resume, web=".")

    def _announced(self, model: Model, error: CallError) -> str:
        patience = duration(self._patience)
        text = f"{self._described(model, error)}; waiting for up to {patience} for it to recover"
        if self._down_since is None:
            self._down_since = time.monotonic()
            self._warn(f"at {time.strftime('%H:%M')}, {text}")
        return text

    def _described(self, model: Model, error: CallError) -> str:
        return f"{name_and_url(model.spec)}: {self._safe(error)}"


def _advice(error: CallError, spec: ProviderSpec) -> str:
    if is_plugin(spec):
        fix = "Check the plug-in and its settings"
    elif error.kind == "key":
        fix = key_advice(spec)
    elif error.kind == "quota":
        fix = "Add credit or raise the account's spending limit"
    elif error.kind == "rejected":
        fix = "Check the model's name, the base URL and the provider's settings"
    elif error.wait:
        fix = f"Wait {error.wait:,.0f} s, as the provider asks"
    else:
        fix = "Check that the server is up and can be reached"
    return fix
