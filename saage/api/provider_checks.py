"""`saage doctor --live`: a few small calls that show whether agents can work on a provider."""

from __future__ import annotations

import asyncio
import io
import json
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from saage.api.doctor import Finding, Note
from saage.config import ProviderSpec, Retry, load_config, load_credentials
from saage.errors import Halt, UsageError
from saage.harness.tools.catalog import builtin_tools
from saage.masking import Masker
from saage.providers.base import ContextOverflow, Conversation
from saage.providers.catalog import NOT_SERVICES, name_and_url
from saage.providers.pool import Providers
from saage.providers.wire import RequestState
from saage.runs.messages import Image, Message, Reply, ToolResult, Usage, UserMessage
from saage.values import cost, counted, one_line, printable, seconds

MAX_TOKENS = 2000
CALL_SECONDS = 300  # a local server may have to load the model
PAUSE_SECONDS = 0.5
LONG_WORDS = 4300  # some hosted models cache nothing under 4,096 tokens

_SYSTEM = "You are an assistant. Be brief."
# The arithmetic prompts a model to reason, if it can. Any path is accepted.
_TASK = "Read the file note-N.txt, where N is 17 times 23. Then tell me what it says."
_FILE = "The animal of the day is the purple walrus.\n" * 8
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FILLER = "one day the old man took his boat out to sea and came home with no fish"
_REASONING = re.compile(r"thinking|thought|reasoning")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_RAISE_CONTEXT = (
    "Agents need more. Raise OLLAMA_CONTEXT_LENGTH for Ollama, or --ctx-size for llama.cpp, "
    "and set `context_window` to match"
)
_TEMPLATE = "Use a model whose chat template has tools (llama.cpp needs --jinja)"


class _Failed(Exception):
    """The feature does not work, or the call failed."""


class _TooLong(_Failed):
    pass


async def examine_provider(flags: ProviderSpec, config: Path | None) -> AsyncIterator[Finding]:
    """Checks the provider that a run would get, then each of its fallbacks."""
    warnings: list[str] = []
    providers = Providers(flags, load_config(config), load_credentials, warnings.append)
    async with aclosing(providers):
        try:
            chosen = providers.choose(None, None, None)
        except UsageError as error:
            yield Finding("error", "provider", str(error))
            return
        if chosen.type in NOT_SERVICES:
            raise UsageError(
                f"--live checks a model service, and saage calls none for `{chosen.type}`. "
                "Name one with --provider and --model, or try a small flow with `saage run`"
            )
        masker, spent = Masker(providers.keys()), Usage()
        for index, spec in enumerate((replace(chosen, fallback=()), *chosen.fallback)):
            yield Finding("ok", "fallback" if index else "provider", name_and_url(spec))
            checks = _Checks(providers, spec, masker, warnings)
            async for finding in checks.run():
                yield finding._replace(detail=printable(masker.text(finding.detail)))
            spent += checks.spent
        yield Finding("ok", "spent", f"{counted(spent.tokens, 'token')}, {cost(spent.cost_usd)}")


class _Checks:
    """The checks of one model. Each returns what works, or raises `Note` or `_Failed`."""

    def __init__(
        self, providers: Providers, spec: ProviderSpec, masker: Masker, warnings: list[str]
    ) -> None:
        self._providers, self._spec, self._masker = providers, spec, masker
        self._warnings = warnings
        self._bounded = _bounded(spec)
        self._model = providers.get(self._bounded)
        self._tools = (builtin_tools()["read_file"].schema,)
        self._is_counted = True  # whether the server has reported its usage every time
        self.spent = Usage()

    async def run(self) -> AsyncIterator[Finding]:
        needed = {
            "reply": self._reply,
            "tool call": self._tool_call,
            "tool result": self._tool_result,
            "reasoning": self._reasoning,
        }
        optional = {
            "schema": self._schema,
            "image": self._image,
            "context": self._context,
            "cache": self._cache,
            "usage": self._usage,
            "price": self._price,
        }
        for subject, check in (needed | optional).items():
            try:
                finding = Finding("ok", subject, await check())
            except Note as note:
                finding = Finding("note", subject, str(note))
            except _Failed as failure:
                finding = Finding("error" if subject in needed else "note", subject, str(failure))
            yield finding
            # A provider drops what a server refuses, and only warns.
            while self._warnings:
                yield Finding("note", subject, self._warnings.pop(0))
            if finding.level == "error":
                return  # the other checks would only cost more

    async def _reply(self) -> str:
        conversation = _conversation(UserMessage("Say OK."))
        self._first = reply = await self._ask(conversation)
        if reply.stop == "refused" or not reply.text.strip():
            raise _Failed(self._why_unfinished(reply) or "it is empty; check the model's name")
        if not _sent(conversation).was_streamed:
            raise Note(
                "it came in one piece, so a long one may time out. "
                "Turn streaming on in the server or gateway, or raise `timeout`"
            )
        return "streamed"

    async def _tool_call(self) -> str:
        self._talk = _conversation(UserMessage(_TASK), tools=self._tools)
        self._call = reply = await self._ask(self._talk)
        if reply.calls and all(call.malformed is None for call in reply.calls):
            return f"it called {self._quoted(reply.calls[0].name)}"
        if reply.calls:
            raise _Failed("its arguments are not a JSON object. Try a stronger model")
        if reply.stop == "malformed":
            raise _Failed(
                f"the server did not turn the model's text into a call: {self._quoted(reply.text)}."
                " Turn on its tool parser (llama.cpp: --jinja; vLLM: --tool-call-parser)"
            )
        if self._was_read(self._tools[0].description, self._first, reply) is False:
            raise _Failed(f"the server does not show tools to the model. {_TEMPLATE}")
        raise _Failed(
            self._why_unfinished(reply)
            or f"the server took the tool, but the model answered {self._quoted(reply.text)} "
            "without it. Try a stronger model"
        )

    async def _tool_result(self) -> str:
        self._talk.messages += [ToolResult(call.id, _FILE) for call in self._call.calls]
        reply = await self._ask(self._talk)
        if "walrus" in reply.text.lower():
            return "the model read it"
        was_read = self._was_read(_FILE, self._call, reply)
        if was_read is False:
            raise _Failed(f"the server does not show results to the model. {_TEMPLATE}")
        if problem := self._why_unfinished(reply):
            raise _Failed(problem)
        did = "called a tool again" if reply.calls else f"answered {self._quoted(reply.text)}"
        if was_read:
            raise Note(f"the server passed it on, but the model {did}. It may be too weak")
        raise _Failed(f"the model {did}: it is too weak, or the server drops results")

    async def _reasoning(self) -> str:
        native = self._call.native
        if not (native and _REASONING.search(repr(native))):
            if self._spec.effort:
                raise Note("not checked: the model gave none, though `effort` is set")
            return "the model gave none, so there is none to send back"
        if _sent(self._talk).native_from:
            raise _Failed(
                "the server refuses its own reasoning, so agents would lose it at every turn. "
                "If there is a gateway in between, use the `type` of the model's maker"
            )
        return "sent back, and accepted"

    async def _schema(self) -> str:
        # The prompt does not ask for JSON, so only a server that applies the schema gives it.
        conversation = _conversation(UserMessage("Name the capital of France."), schema=_SCHEMA)
        reply = await self._ask(conversation)
        if _has_city(reply.text):
            return "the server enforces it"
        raise Note(
            self._why_unfinished(reply)
            or f"the server {'ignores' if _sent(conversation).has_schema else 'does not take'} it. "
            "saage still checks each answer, and asks again, which costs more calls"
            + ("" if self._spec.type == "local" else ". For llama.cpp or Ollama, use `type: local`")
        )

    async def _image(self) -> str:
        if self._spec.vision is False:
            return "none are sent, since `vision` is false"
        picture = (_orange_square(),)
        results = [ToolResult(call.id, "A picture.", images=picture) for call in self._call.calls]
        question = UserMessage("What colour is that picture? Answer in one word.")
        conversation = _conversation(
            UserMessage(_TASK), self._call, *results, question, tools=self._tools
        )
        reply = await self._ask(conversation)
        if _sent(conversation).images_from:
            raise Note(
                "the server takes none. Set `vision: false` to avoid a failed call per image"
            )
        if "orange" not in reply.text.lower():
            raise Note(
                f"the server took an orange square, but the model said {self._quoted(reply.text)}. "
                "If it cannot see, set `vision: false`, so that agents know"
            )
        return "the model saw it"

    async def _context(self) -> str:
        self._long: Conversation | None = None
        window = self._providers.context_window(self._spec)
        # A length that Ollama chose by itself is tried in full, since it may be too small.
        stated = self._spec.context_window if self._spec.type == "local" else window
        words = min(LONG_WORDS, stated * 2 // 3) if stated else LONG_WORDS
        text = " ".join(islice(cycle(_FILLER.split()), words))
        conversation = _conversation(UserMessage(f"{text}\n\nIgnore those words, and say OK."))
        try:
            read = (await self._ask(conversation)).usage.input_tokens
        except _TooLong as error:
            raise Note(f"{words:,} words do not fit: {error}\n  {_RAISE_CONTEXT}") from None
        if self._is_counted and read < words:
            raise Note(f"the server cut {words:,} words to {read:,} tokens. {_RAISE_CONTEXT}")
        self._long = conversation
        if not window:
            raise Note(
                "its size is unknown, so saage cannot compact a conversation in time. "
                "Set `context_window` to the server's context length, in tokens"
            )
        return f"{window:,} tokens, of which {read:,} were tried"

    async def _cache(self) -> str:
        if not (self._long and self._is_counted):
            raise Note("not checked: that takes a long prompt, and the server's own token counts")
        self._long.messages.append(UserMessage("Say OK again."))
        usage = (await self._ask(self._long)).usage
        if usage.cache_read_tokens * 2 > usage.input_tokens:
            return f"{usage.cache_read_tokens:,} of {usage.input_tokens:,} tokens came from it"
        is_unmarked = self._spec.type == "local" and "claude" in str(self._spec.model).lower()
        raise Note(
            "the server reported no hit, so each turn may pay for the whole conversation. "
            + (
                "Claude caches only on request: use `type: anthropic` with this `base_url`"
                if is_unmarked
                else "Some servers cache only some requests, and some do not report it"
            )
        )

    async def _usage(self) -> str:
        if not self._is_counted:
            raise Note(
                "the server reports none, so budgets use an estimate. Have it honour "
                "`stream_options.include_usage`, and do not remove that in `options`"
            )
        return "reported by the server"

    async def _price(self) -> str:
        if not self._providers.has_price(self._spec):
            raise Note(
                "unknown, so a `usd` budget is refused. "
                "Set `price: {input: N, output: N}`, in USD per million tokens"
            )
        return "your own" if self._spec.price else "in the price list"

    async def _ask(self, conversation: Conversation) -> Reply:
        """Adds the reply to the conversation."""
        limit = seconds(self._spec.timeout or CALL_SECONDS)
        try:
            reply = await asyncio.wait_for(self._complete(conversation), limit)
        except asyncio.TimeoutError:
            raise _Failed(f"no reply in {limit:g} s. For a slow server, raise `timeout`") from None
        except ContextOverflow as error:
            raise _TooLong(str(error)) from None
        except Halt as halt:
            raise _Failed(halt.web.replace("\n", "\n  ")) from None
        conversation.messages.append(reply)
        self.spent += reply.usage
        self._is_counted &= bool(reply.usage.tokens) and _sent(conversation).was_counted
        return reply

    async def _complete(self, conversation: Conversation) -> Reply:
        """Tries twice, since servers drop idle connections. A run's retries could wait an hour."""
        with suppress(Halt):
            return await self._model.complete(conversation)
        await asyncio.sleep(PAUSE_SECONDS)
        return await self._model.complete(conversation)

    def _was_read(self, text: str, before: Reply, after: Reply) -> bool | None:
        """Whether the prompt grew by as much as `text`. None if the server does not count."""
        growth = after.usage.input_tokens - before.usage.input_tokens
        return growth >= len(text.split()) if self._is_counted else None

    def _why_unfinished(self, reply: Reply) -> str | None:
        if reply.stop == "refused":
            return f"the model refused: {self._quoted(reply.text)}"
        if reply.stop == "empty":
            return "the model gave reasoning, and no answer"
        if reply.stop != "truncated":
            return None
        limit = self._bounded.max_tokens
        if limit == self._spec.max_tokens:
            return f"the reply was cut off; raise `max_tokens` from {limit:,}"
        return f"the reply was cut off; a check allows {limit:,} tokens, so try a lower `effort`"

    def _quoted(self, text: str) -> str:
        return repr(one_line(self._masker.text(text), 80))  # masked first: a cut could split a key


def _bounded(spec: ProviderSpec) -> ProviderSpec:
    """The same provider with short replies and one attempt, so that an outage fails quickly."""
    thinking = spec.options.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    most = MAX_TOKENS + (budget if isinstance(budget, int) else 0)  # it must exceed that budget
    options = {
        key: min(value, most) if key in _OUTPUT_LIMITS and isinstance(value, int) else value
        for key, value in spec.options.items()
    }
    # Some servers refuse a request whose prompt and `max_tokens` exceed the window together.
    usual = spec.context_window // 4 if spec.context_window else most
    retry = Retry(max_attempts=1, outage=0)
    max_tokens = min(spec.max_tokens or usual, most)
    return replace(spec, max_tokens=max_tokens, options=options, retry=retry)


def _conversation(*messages: Message, **rest: Any) -> Conversation:
    return Conversation("doctor", _SYSTEM, list(messages), **rest)


def _sent(conversation: Conversation) -> RequestState:
    """What happened in the last request. Plug-ins do not report this, so they get the defaults."""
    states = (state for state in conversation.memo.values() if isinstance(state, RequestState))
    return next(states, RequestState())


def _has_city(text: str) -> bool:
    try:
        return isinstance(json.loads(text)["city"], str)
    except (ValueError, LookupError, TypeError):
        return False


def _orange_square() -> Image:
    from PIL.Image import new

    new("RGB", (64, 64), (255, 128, 0)).save(file := io.BytesIO(), "png")
    return Image("image/png", file.getvalue(), 64 * 64)
