"""What the real services reject, and how their prompt caches count."""

import hashlib
import json
import re

IDENTIFIER = re.compile(r"[A-Za-z0-9_-]{1,64}")
SMALLEST_CACHED = 1024
LOOKBACK = 20


class Rejected(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Rejected(message)


def blocks(request):
    """The prompt in the order in which it is cached: (block, whether it is a breakpoint)."""
    body = request.body
    found = [*body.get("tools", []), *body.get("system", []), {"text": body.get("instructions")}]
    for message in request.messages:
        content = message.get("content")
        if isinstance(content, list):
            found += [{**message, "content": None, **part} for part in content]
        else:
            found.append(message)
    return [
        (
            {key: value for key, value in block.items() if key != "cache_control"},
            "cache_control" in block,
        )
        for block in found
    ]


def prefixes(request):
    """For each block: a hash of the prompt up to it, its tokens so far, and its breakpoint."""
    digest, size = hashlib.sha256(request.body["model"].encode()), 0
    for block, marked in blocks(request):
        text = json.dumps(block)
        digest.update(text.encode())
        size += len(text)
        yield digest.hexdigest(), size // 4, marked


class Cache:
    def __init__(self):
        self._stored = set()

    def count(self, request):
        """Input tokens: in all, read from the cache, and written to it."""
        steps = list(prefixes(request))
        total = steps[-1][1]
        if request.protocol == "messages" or "claude" in request.body["model"]:
            return total, *self._at_breakpoints(steps)
        key = request.body.get("prompt_cache_key")
        read = max((size for digest, size, _ in steps if (key, digest) in self._stored), default=0)
        self._stored.update((key, digest) for digest, size, _ in steps if size >= SMALLEST_CACHED)
        return total, read // 128 * 128, 0

    def _at_breakpoints(self, steps):
        marks = [
            i for i, (_, size, marked) in enumerate(steps) if marked and size >= SMALLEST_CACHED
        ]
        searched = [step for i in marks for step in steps[max(i + 1 - LOOKBACK, 0) : i + 1]]
        read = max((size for digest, size, _ in searched if digest in self._stored), default=0)
        self._stored.update(steps[i][0] for i in marks)
        return read, (steps[marks[-1]][1] - read if marks else 0)


class Rules:
    def __init__(self):
        self._signed = {}

    def sign(self, request, thinking):
        """A signature that holds only for this thinking, from this model, after this history."""
        steps = list(prefixes(request))
        signature = hashlib.sha256(f"{steps[-1][0]}{thinking}".encode()).hexdigest()
        self._signed[signature] = (thinking, len(steps) - 1, steps[-1][0])
        return signature

    def check(self, request):
        body = request.body
        require(body.get("model"), "model is required")
        require(body.get("stream") is True, "the stand-in only streams")
        require(request.messages, "at least one message is required")
        require(body.get("tools") != [], "tools must not be empty")
        require(sum(marked for _, marked in blocks(request)) <= 4, "at most 4 cache breakpoints")
        if request.schema:
            _check_schema(request.schema, all_required=request.protocol != "messages")
        for tool in body.get("tools", []):
            schema = tool.get("input_schema") or tool.get("function", tool).get("parameters", {})
            require(not {"oneOf", "anyOf", "allOf"} & set(schema), "a union at a tool's top level")
            _check_items(schema)
        turns = list(getattr(self, f"_{request.protocol}")(request))
        _check_pairs(turns)

    def _verify(self, request, thinking, signature):
        signed, position, digest = self._signed.get(signature, (None, 0, None))
        history = [step[0] for step in prefixes(request)][position : position + 1]
        require(
            signed == thinking and history == [digest], "Invalid `signature` in `thinking` block"
        )

    def _messages(self, request):
        body = request.body
        require("max_tokens" in body, "max_tokens: Field required")
        require("temperature" not in body, "temperature is not supported")
        require(
            body.get("tool_choice", {}).get("type") not in ("any", "tool"), "forced tool_choice"
        )
        require(request.headers.get("anthropic-version"), "anthropic-version header is required")
        require(all(block["text"].strip() for block in body.get("system", [])), "empty system text")
        roles = [message["role"] for message in request.messages]
        require(roles == (["user", "assistant"] * len(roles))[: len(roles)], "roles must alternate")
        for message in request.messages:
            require(message["content"], "messages must have non-empty content")
            require(message["content"][-1]["type"] != "thinking", "final block cannot be thinking")
            for block in message["content"]:
                if block["type"] == "text":
                    require(block["text"].strip(), "text content blocks must be non-empty")
                    yield message["role"], None
                elif block["type"] == "thinking":
                    self._verify(request, block["thinking"], block["signature"])
                elif block["type"] == "tool_use":
                    require(IDENTIFIER.fullmatch(block["id"]), "tool_use.id: bad pattern")
                    yield _call(block["id"], block["name"], json.dumps(block["input"]))
                elif block["type"] == "tool_result":
                    require(block["content"] or not block.get("is_error"), "empty error result")
                    yield "result", block["tool_use_id"]

    def _responses(self, request):
        items = request.messages
        for item, following in zip(items, [*items[1:], {}], strict=True):
            kind = item.get("type", "message")
            require("chars" not in item, "Unknown parameter: 'chars'")
            if kind == "reasoning":
                follows = following.get("id") and following.get("type") != "reasoning"
                require(follows, "reasoning item was provided without its required following item")
                self._verify(request, item["summary"][0]["text"], item.get("encrypted_content"))
            elif kind == "function_call":
                require(len(item["call_id"]) <= 64, "call_id is too long")
                yield _call(item["call_id"], item["name"], item["arguments"])
            elif kind == "function_call_output":
                yield "result", item["call_id"]
            else:
                require(kind == "message", f"Invalid value: '{kind}'")
                yield item["role"], None

    def _chat(self, request):
        for message in request.messages:
            calls = message.get("tool_calls")
            require(calls != [], "tool_calls must not be empty")
            require(message.get("content") or calls, "a message needs content or tool_calls")
            for detail in message.get("reasoning_details", []):
                if "signature" in detail:
                    self._verify(request, detail["text"], detail["signature"])
            if message["role"] == "tool":
                parts = message["content"] if isinstance(message["content"], list) else []
                require(all(p["type"] == "text" for p in parts), "a tool message holds only text")
                yield "result", message["tool_call_id"]
            else:
                yield message["role"], None
            for each in calls or []:
                yield _call(each["id"], each["function"]["name"], each["function"]["arguments"])


def _call(call_id, name, arguments):
    require(IDENTIFIER.fullmatch(name), "a tool call's name has a bad pattern")
    try:
        require(isinstance(json.loads(arguments), dict), "arguments must be an object")
    except ValueError:
        raise Rejected("arguments must be valid JSON") from None
    return "call", call_id


def _check_pairs(turns):
    seen, unanswered = set(), set()
    for kind, call_id in turns:
        if kind == "call":
            require(call_id and call_id not in seen, "tool call ids must be unique")
            seen.add(call_id)
            unanswered.add(call_id)
        elif kind == "result":
            require(call_id in unanswered, f"the result for {call_id} follows no such call")
            unanswered.remove(call_id)
        elif kind == "user":
            require(not unanswered, "tool calls must be followed by their results")
    require(not unanswered, "tool calls must be followed by their results")


def _check_items(node):
    require(node.get("type") != "array" or "items" in node, "array schema missing items")
    children = [*node.get("properties", {}).values(), node.get("items"), *node.get("anyOf", [])]
    for child in children:
        if isinstance(child, dict):
            _check_items(child)


def _check_schema(node, all_required):
    is_ambiguous = "enum" in node and isinstance(node.get("type"), list)
    require(all_required or not is_ambiguous, "schema: enum does not match the declared type")
    require(not {"oneOf", "minimum", "maxLength"} & set(node), "schema: unsupported keyword")
    properties = node.get("properties", {})
    if node.get("type") == "object":
        require(node.get("additionalProperties") is False, "schema: objects must be closed")
        optional = set(properties) - set(node.get("required", []))
        require(not (all_required and optional), "schema: every property must be required")
    for child in filter(None, [*properties.values(), node.get("items"), *node.get("anyOf", [])]):
        _check_schema(child, all_required)
