"""A model that reads its replies from script.yaml. Tools, commands and files stay real."""

from __future__ import annotations

import json
import zlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import msgspec

from saage.errors import Halt
from saage.providers.base import Conversation
from saage.runs import paths
from saage.runs.messages import Reply, ToolCall, Usage
from saage.runs.records import Effect, Record, Retired
from saage.spec.script_yaml import Script, ScriptedReply, keys_for
from saage.values import plain


class ScriptedProvider:
    def __init__(self, script: Script, file: Path, earlier: Iterable[Record] = ()) -> None:
        """`earlier` is the run's ledger so far, which tells what has been said already."""
        self._file = file
        used, given_up = _spent(earlier)
        self._queues: dict[str, deque[Reply]] = {}
        for key, scripted in script.replies.items():
            replies = [_reply(key, number, reply) for number, reply in enumerate(scripted)]
            # A failed step that runs again uses its remaining replies, then its old ones.
            replies.sort(key=lambda reply: reply.native in given_up)
            self._queues[key] = deque(reply for reply in replies if reply.native not in used)

    async def complete(self, conversation: Conversation) -> Reply:
        keys = keys_for(conversation.step)
        for key in keys:
            if queue := self._queues.get(key):
                return queue.popleft()
        message = f"{self._file} has no reply left for {conversation.step}"
        raise Halt("provider", f"{message}; add one under `replies: {keys[-1]}:`")


def _reply(key: str, number: int, scripted: ScriptedReply) -> Reply:
    calls = tuple(
        ToolCall(f"call_{number}_{index}", name, plain(arguments or {}))
        for index, call in enumerate(scripted.calls)
        for name, arguments in call.items()
    )
    answer = "" if scripted.json is ... else json.dumps(plain(scripted.json))
    spent = scripted.usage
    return Reply(
        text="\n".join(filter(None, (answer, scripted.text))),
        calls=calls,
        stop=scripted.stop,
        usage=Usage(spent.input_tokens, spent.output_tokens, cost_usd=float(spent.cost_usd)),
        model="scripted",
        # With its content, so that a reply that was edited since counts as unused.
        native=f"{key}#{number}#{zlib.crc32(ascii(scripted).encode()):x}",
    )


def _spent(records: Iterable[Record]) -> tuple[set[str], set[str]]:
    """The replies that the run has used, and those of failed steps that are to run again."""
    used: dict[str, str] = {}  # reply: step
    given_up: set[str] = set()
    for record in records:
        if isinstance(record, Effect) and record.kind == "model":
            reply = msgspec.json.decode(record.value, type=Reply)
            if reply.model == "scripted":
                used[reply.native] = record.step
        elif isinstance(record, Retired):
            steps = set(record.steps)
            gone = [slot for slot, step in used.items() if paths.within_any(step, steps)]
            for slot in gone:
                del used[slot]
            if record.since is None:
                given_up.update(gone)
    return set(used), given_up
