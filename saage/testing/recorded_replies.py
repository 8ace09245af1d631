"""Converts the model's replies and the user's answers in a real run to script.yaml's format."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from saage.runs import effect_kinds, paths
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Reply
from saage.runs.records import Effect, Retired
from saage.spec.script_yaml import keys_for

_CLOSING = re.compile(rf"(?<={paths.FINALLY})\d+")
_SCRIPTED = (
    effect_kinds.MODEL,
    effect_kinds.TOOL,
    effect_kinds.ANSWER,
    effect_kinds.HEARD,
    effect_kinds.MESSAGE,
)


def transcript(reader: LedgerReader) -> dict[str, Any]:
    """The `replies`, `gates` and `answers` that a replay of the run needs."""
    replies: dict[str, list[Any]] = {}
    gates: dict[str, list[Any]] = {}
    answers: list[tuple[float, str]] = []  # each with its time
    questions: set[str] = set()
    for effect, later in _current_effects(reader):
        step = _CLOSING.sub("1", effect.step)  # a replay runs `finally` once
        if effect.kind == effect_kinds.MODEL:
            reply = effect_kinds.MODEL.read(effect)
            if kept := _unless_replaced(reply, later):
                replies.setdefault(step, []).append(_scripted(kept))
            asking = (i for i, call in enumerate(reply.calls) if call.name == "ask_user")
            questions.update(f"{effect.path}/tool[{index}]" for index in asking)
        elif effect.kind == effect_kinds.ANSWER and not effect.part:
            answer = effect_kinds.ANSWER.read(effect)
            gates[step] = [{"approved": answer.approved} | _filled(note=answer.note)]
        elif effect.path in questions and not effect_kinds.is_failed_call(effect):
            answers.append((effect.clock, effect_kinds.TOOL.read(effect)))
        elif effect.kind == effect_kinds.MESSAGE:
            message = effect_kinds.MESSAGE.read(effect)
            if message.text and not message.is_prompt:
                answers.append((effect.clock, message.text))
    in_order = [text for _, text in sorted(answers)]
    return _filled(replies=_keyed(replies), gates=_keyed(gates), answers=in_order)


def _current_effects(reader: LedgerReader) -> Iterable[tuple[Effect, list[Effect]]]:
    """Each effect with those after it in its step.

    Leaves out the effects of steps that were run again, and of an earlier `finally`.
    """
    runs: dict[str, list[Effect]] = {}
    for record in reader:
        if isinstance(record, Effect) and record.kind in _SCRIPTED:
            runs.setdefault(record.step, []).append(record)
        elif isinstance(record, Retired):
            gone = set(record.steps)
            runs = {step: run for step, run in runs.items() if not paths.within_any(step, gone)}
    latest = {_CLOSING.sub("1", step): run for step, run in runs.items()}
    return ((effect, run[i + 1 :]) for run in latest.values() for i, effect in enumerate(run))


def _unless_replaced(reply: Reply, later: list[Effect]) -> Reply | None:
    """Drop a final reply that a message or a resume overrode, since a replay would stop there."""
    if not any(effect.kind == effect_kinds.MODEL for effect in later):
        return reply
    if calls := tuple(call for call in reply.calls if call.name != "give_up"):
        return replace(reply, calls=calls)
    is_replaced = reply.calls or (reply.stop == "end" and later[0].kind == effect_kinds.HEARD)
    return None if is_replaced else reply


def _scripted(reply: Reply) -> str | dict[str, Any]:
    if not reply.calls and reply.stop == "end":
        return reply.text
    calls = [{call.name: call.arguments} for call in reply.calls]
    return _filled(text=reply.text, calls=calls, stop=reply.stop != "end" and reply.stop)


def _keyed(by_path: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """By id if a step ran once, or else by path, so that the order of branches does not matter."""
    runs = Counter(keys_for(path)[-1] for path in by_path)
    place = {step_id: number for number, step_id in enumerate(runs)}
    keyed = {}
    for path in sorted(by_path, key=lambda p: (place[keys_for(p)[-1]], paths.natural_order(p))):
        step_id = keys_for(path)[-1]
        keyed[step_id if runs[step_id] == 1 else path] = by_path[path]
    return keyed


def _filled(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}
