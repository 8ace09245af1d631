"""Routes that list flows and start one."""

from __future__ import annotations

from functools import partial
from typing import Annotated

from anyio import from_thread
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, JsonValue

from saage.server import plain_words
from saage.server.replies import as_json
from saage.server.routes.fields import Budget, ModelName, ProviderName
from saage.server.state import State

router = APIRouter()


class Words(BaseModel, extra="forbid"):
    text: Annotated[str, Field(min_length=1, max_length=20_000)]


class LaunchRequest(BaseModel, extra="forbid"):
    flow: str
    overrides: dict[str, JsonValue] = {}
    from_form: bool = False
    provider: ProviderName | None = None
    model: ModelName | None = None
    budget: Budget = {}


@router.get("/flows")
def list_flows(state: State) -> Response:
    return as_json(state.jobs.flows())


@router.post("/parse")
def parse_words(state: State, body: Words, request: Request) -> Response:
    flows = [each.info for each in state.jobs.flow_list.all() if not each.is_chat]
    has_left = partial(from_thread.run, request.is_disconnected)
    return as_json(plain_words.propose(body.text, flows, state.settings.parser_provider, has_left))


@router.post("/jobs", status_code=201)
def launch_job(state: State, body: LaunchRequest) -> Response:
    options = body.model_dump(include={"provider", "model", "budget", "from_form"})
    return as_json({"job_id": state.jobs.launch(body.flow, body.overrides, **options)}, 201)
