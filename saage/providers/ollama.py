"""Finds out when Ollama has cut a conversation. Its OpenAI route cannot be made to refuse one."""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING, Any

from saage.providers.openai_chat import Chat
from saage.providers.wire import Json, RawReply, encode
from saage.runs.messages import Usage

if TYPE_CHECKING:
    from saage.providers.sdk_client import Endpoint


class Ollama:
    """One model at a `local` server, which may turn out to be Ollama."""

    def __init__(self) -> None:
        self.context_length: int | None = None
        self._has_api = True  # a gateway may pass on only the OpenAI route

    async def has_cut(self, endpoint: Endpoint, body: Json, usage: Usage) -> bool:
        """Whether the reply to `body`, which has just come, was written without a part of it."""
        if self._has_api:  # asked each time, since the server may restart with another length
            loaded = await endpoint.get("/api/ps")
            self._has_api = loaded is not None
            self.context_length = _length_of(body["model"], loaded) or self.context_length
        length, read = self.context_length, usage.input_tokens
        if length is None or read > length:  # its MLX engine does not hold to the length
            return False
        if usage.tokens >= length:  # it cut the prompt to fit, or made room in mid-reply
            return True
        # No text has more tokens than bytes. Later versions cut to half, plus 2 or 3 tokens.
        if read - length // 2 in (2, 3) and len(encode(body)) > length:
            return True
        # It drops the oldest messages, and only until the rest fit.
        older = [m for m in body["messages"] if m["role"] != "system"][:-1]
        may_have_dropped = any(read + len(encode(message)) > length for message in older)
        return may_have_dropped and await _drops(endpoint, body, older[0])


def _length_of(model: str, loaded: Any) -> int | None:
    names = (model.lower(), f"{model.lower()}:latest")
    try:
        return next(
            int(m["context_length"]) for m in loaded["models"] if m["name"].lower() in names
        )
    except (StopIteration, LookupError, TypeError):
        return None


async def _drops(endpoint: Endpoint, body: Json, message: Json) -> bool:
    """Asks for the prompt that the model is given, which does not run the model."""
    mark = secrets.token_hex(4)  # the message's own words may come again later
    marked = message | {"content": mark + message["content"]}
    messages = [marked if each is message else each for each in body["messages"]]
    only_render = {"_debug_render_only": True, "stream": False, "max_tokens": 1}
    raw = await endpoint.stream(Chat.path, body | only_render | {"messages": messages}, _Prompt())
    return bool(raw.text) and mark not in raw.text


class _Prompt:
    """A `Reader`. Its text is empty if the server is too old to show the prompt."""

    _text = ""

    def feed(self, event: Json) -> bool:
        return False

    def whole(self, document: Json) -> None:
        self._text = document.get("_debug_info", {}).get("rendered_template", "")

    def raw_reply(self) -> RawReply:
        return RawReply(self._text, [], "end", Usage())
