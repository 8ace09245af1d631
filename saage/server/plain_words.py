"""Turns plain words into a flow and its knobs. It only proposes: a person launches."""

from __future__ import annotations

import asyncio
import json
from typing import Any

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from saage import api
from saage.api.flows import typed_values
from saage.config import ProviderSpec, load_config, load_credentials
from saage.engine.captures import fitting_json
from saage.errors import Halt, UsageError
from saage.providers.base import ContextOverflow, Conversation
from saage.providers.pool import Providers
from saage.runs.messages import UserMessage
from saage.spec.knob_types import read_untyped
from saage.values import plain

_PATIENCE_SECONDS = 90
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


def propose(text: str, flows: list[api.FlowInfo], provider: ProviderSpec | None) -> Proposal:
    """It blocks, and loads a provider's SDK, so call it on a thread."""
    usable = {flow.name: flow for flow in flows if not flow.errors}
    described = [
        {"name": f.name, "about": f.description, "knobs": f.knobs} for f in usable.values()
    ]
    system = _INSTRUCTIONS.format(
        schema=json.dumps(_SCHEMA), flows=msgspec.json.encode(described).decode()
    )
    conversation = Conversation("launcher", system, [UserMessage(text)], schema=_SCHEMA)
    answer, misfit = fitting_json([asyncio.run(_ask(conversation, provider))], _SCHEMA)
    if misfit:
        raise HTTPException(502, f"the model's answer cannot be used: {misfit}")
    note = answer["note"]
    if answer["flow"] not in usable:
        raise UsageError(f"no flow fits those words. {note}".strip())
    flow = usable[answer["flow"]]
    types = {knob.name: knob.type for knob in flow.knobs}
    values = {
        knob["name"]: knob["value"] if types[knob["name"]] else read_untyped(knob["value"])
        for knob in answer["knobs"]
        if knob["name"] in types
    }
    if unknown := [repr(knob["name"]) for knob in answer["knobs"] if knob["name"] not in types]:
        note = f"{note} Left out, since the flow has no such knob: {', '.join(unknown)}.".strip()
    return Proposal(flow.name, plain(typed_values(flow, values)), note)


async def _ask(conversation: Conversation, provider: ProviderSpec | None) -> str:
    providers = Providers(
        provider or ProviderSpec(), load_config(), load_credentials, lambda _: None
    )
    try:
        try:
            if (spec := providers.choose(None, None, None)).type == "scripted":
                raise UsageError("the scripted provider cannot read plain words")
        except UsageError as error:
            hint = "Run `saage setup`, or set `parser_provider` in server.yaml"
            raise HTTPException(503, f"Plain words need a model. {hint}.\n({error})") from None
        reply = await asyncio.wait_for(
            providers.get(spec).complete(conversation), _PATIENCE_SECONDS
        )
    except (Halt, ContextOverflow, asyncio.TimeoutError) as error:
        raise HTTPException(502, f"the model did not answer: {str(error) or 'timed out'}") from None
    finally:
        await providers.aclose()
    return reply.text
