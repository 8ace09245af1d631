"""Turns a request in plain words into a flow and its knobs, which the user then confirms."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection
from typing import Any, cast

import anyio
import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from saage import api
from saage.api.flows import Knob
from saage.config import ProviderSpec, load_config, load_credentials
from saage.engine.captures import fitting_json
from saage.errors import Halt, UsageError
from saage.providers.base import ContextOverflow, Conversation
from saage.providers.pool import Providers
from saage.runs.messages import Reply, UserMessage
from saage.server.knob_fields import KnobField
from saage.spec.knob_types import Input, KnobType
from saage.values import as_text, one_line, plain

_PATIENCE_SECONDS = 90
_LONGEST_NOTE = 300
_TEXT = {"type": "string"}
_KNOB = {
    "type": "object",
    "properties": {"name": _TEXT, "value": _TEXT},
    "required": ["name", "value"],
}
_SCHEMA = {
    "type": "object",
    "properties": {"flow": _TEXT, "knobs": {"type": "array", "items": _KNOB}, "note": _TEXT},
    "required": ["flow", "knobs", "note"],
}
# Not every server enforces the schema.
_USABLE = {
    "type": "object",
    "properties": {"flow": {"type": ["string", "null"]}},
    "required": ["flow"],
}
_INSTRUCTIONS = """\
The user wants to start one of the flows below. Pick it, and set only the knobs that their words
give a value for. Write each value as text; a list or a mapping as JSON. If no flow fits, leave
"flow" empty. In "note", say in one sentence what you could not place; otherwise leave it empty.

Answer with JSON alone, under this schema:
{schema}

The flows:
{flows}"""


class Proposal(Struct):
    flow: str
    overrides: dict[str, Any]
    note: str
    texts: dict[str, str] = {}  # each of `overrides` as a form shows it
    doubts: dict[str, str] = {}  # by knob, why its value was left out


def propose(
    text: str,
    flows: list[api.FlowInfo],
    provider: ProviderSpec | None,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Proposal:
    """It blocks, and loads a provider's SDK, so call it on a thread."""
    usable = {flow.name: flow for flow in flows if not flow.errors}
    described = [
        {"name": f.name, "about": f.description, "knobs": f.knobs} for f in usable.values()
    ]
    system = _INSTRUCTIONS.format(
        schema=json.dumps(_SCHEMA), flows=msgspec.json.encode(described).decode()
    )
    conversation = Conversation("launcher", system, [UserMessage(text)], schema=_SCHEMA)
    reply = asyncio.run(_ask(conversation, provider, is_cancelled))
    answer, misfit = fitting_json([reply], _USABLE)
    # A small model may ramble in its note until it is cut off.
    if misfit and not (answer := fitting_json([reply + '"}'], _USABLE)[0]):
        raise HTTPException(502, f"the model's answer cannot be used: {misfit}")
    note = one_line(as_text(answer.get("note") or ""), _LONGEST_NOTE)
    if (name := _respelled(answer["flow"] or "", usable)) not in usable:
        raise UsageError(f"no flow fits those words. {note}".strip())
    return _proposal(usable[name], answer.get("knobs"), note)


def _proposal(flow: api.FlowInfo, said: object, note: str) -> Proposal:
    """Skips invalid values, and keeps the others."""
    if isinstance(said, list):
        named = (each for each in said if isinstance(each, dict) and "name" in each)
        said = {str(each["name"]): each.get("value") for each in named}
    knobs, proposal, unknown = {k.name: k for k in flow.knobs}, Proposal(flow.name, {}, note), []
    for written, value in said.items() if isinstance(said, dict) else ():
        if (name := _respelled(written, knobs)) not in knobs:
            unknown.append(repr(written))
        elif value not in (None, ""):
            field = _field(knobs[name])
            text = value if isinstance(value, str) else field.text_of(value)
            try:
                read = field.read(_respelled(text, field.choices))
            except ValueError as error:
                proposal.doubts[name] = f"Not filled in from your words: it {error}"
            else:
                proposal.overrides[name], proposal.texts[name] = plain(read), field.text_of(read)
    if unknown:
        left_out = f"Left out, since the flow has no such knob: {', '.join(unknown)}."
        proposal.note = f"{note} {left_out}".strip()
    return proposal


def _field(knob: Knob) -> KnobField:
    kind = cast("KnobType | None", knob.type)
    declared = Input(kind, choices=tuple(knob.choices)) if knob.choices else Input()
    return KnobField(knob.name, kind, default=knob.default, declared=declared)


def _respelled(word: str, known: Collection[str]) -> str:
    """The one known word that differs from it only in case or outer spaces, or else itself."""
    alike = [each for each in known if each.casefold() == word.strip().casefold()]
    return alike[0] if len(alike) == 1 else word


async def _ask(
    conversation: Conversation, provider: ProviderSpec | None, is_cancelled: Callable[[], bool]
) -> str:
    providers = Providers(
        provider or ProviderSpec(), load_config(), load_credentials, lambda _: None
    )
    try:
        try:
            if (spec := providers.choose(None, None, None)).type == "scripted":
                raise UsageError("the scripted provider cannot read plain words")
        except UsageError as error:
            hint = "Fill in a form yourself, or set `parser_provider` in server.yaml"
            raise HTTPException(503, f"Plain words need a model. {hint}.\n({error.web})") from None
        reply = await _unless_cancelled(providers.get(spec).complete(conversation), is_cancelled)
    except (Halt, ContextOverflow, TimeoutError) as error:
        why = error.web if isinstance(error, Halt) else str(error) or "timed out"
        raise HTTPException(502, f"the model did not answer: {why}") from None
    finally:
        await providers.aclose()
    return reply.text


async def _unless_cancelled(call: Awaitable[Reply], is_cancelled: Callable[[], bool]) -> Reply:
    """Cancelling closes the connection, which is what stops a model."""
    with anyio.fail_after(_PATIENCE_SECONDS), anyio.CancelScope() as scope:

        async def watch() -> None:
            while not is_cancelled():
                await asyncio.sleep(0.1)
            scope.cancel()

        watcher = asyncio.create_task(watch())
        try:
            return await call
        finally:
            watcher.cancel()
    raise UsageError("it was cancelled")
