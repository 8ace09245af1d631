"""The JSON API. A route that is not `async` runs on a thread, so it may read a ledger."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import anyio
from anyio import to_thread
from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import asdict
from pydantic import AfterValidator, BaseModel, Field, JsonValue

from saage.config.provider import provider_types, type_problem
from saage.server import plain_words, streams
from saage.server.replies import as_json
from saage.server.run_list import matching
from saage.server.state import State

router = APIRouter(prefix="/api")

_CANCEL_SECONDS = 10
_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

Budget = dict[Literal["usd", "tokens", "seconds"], float | str]
LastEventId = Annotated[str, Header()]


def _known_provider(name: str) -> str:
    if problem := type_problem(name):
        raise ValueError(problem)
    return name


ProviderName = Annotated[
    str,
    AfterValidator(_known_provider),
    Field(json_schema_extra=lambda schema: schema.update(enum=[*provider_types()])),
]


class Words(BaseModel, extra="forbid"):
    text: Annotated[str, Field(min_length=1, max_length=20_000)]


class LaunchRequest(BaseModel, extra="forbid"):
    flow: str
    overrides: dict[str, JsonValue] = {}
    provider: ProviderName | None = None
    model: Annotated[str, Field(max_length=200)] | None = None
    budget: Budget = {}


class Resume(BaseModel, extra="forbid"):
    from_step: Annotated[str, Field(max_length=2000)] | None = None
    force: bool = False
    budget: Budget = {}


class AnswerRequest(BaseModel, extra="forbid"):
    gate: str | None = None
    note: Annotated[str, Field(max_length=100_000)] = ""
    force: bool = False


@router.get("/flows")
def list_flows(state: State) -> Response:
    return as_json(state.jobs.flows())


@router.post("/parse")
def parse_words(state: State, body: Words) -> Response:
    return as_json(
        plain_words.propose(body.text, state.jobs.flows(), state.settings.parser_provider)
    )


@router.post("/jobs", status_code=201)
def launch_job(state: State, body: LaunchRequest) -> Response:
    options = body.model_dump(include={"provider", "model", "budget"})
    return as_json({"job_id": state.jobs.launch(body.flow, body.overrides, **options)}, 201)


@router.get("/jobs")
def list_jobs(
    state: State,
    status: str = "",
    flow: str = "",
    q: str = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    infos = matching(state.listing.newest_first(), status, flow, q)
    rows = [asdict(info) for info in infos[offset : offset + limit]]
    for row in rows:
        del row["commands_running"]  # the listing does not look for them
        row["tolerated_count"] = row.pop("tolerated")  # as a single job names it
    response = as_json([{"job_id": row.pop("run_id"), **row} for row in rows])
    response.headers["X-Total-Count"] = str(len(infos))
    return response


@router.get("/jobs/{job_id}")
def get_job(state: State, job_id: str) -> Response:
    return as_json(state.runs.get(job_id).summary())


@router.get("/jobs/{job_id}/graph")
def get_graph(state: State, job_id: str, step: str = "") -> Response:
    with state.runs.get(job_id).view() as run:
        return as_json(run.graph.nodes(step))


@router.get("/jobs/{job_id}/step")
def get_step(state: State, job_id: str, path: str) -> Response:
    with state.runs.get(job_id).view() as run:
        return as_json(run.step(path))


@router.get("/jobs/{job_id}/climbs")
def get_climbs(state: State, job_id: str) -> Response:
    with state.runs.get(job_id).view() as run:
        return as_json(run.report.climbs())


@router.get("/jobs/{job_id}/logs", response_class=StreamingResponse, responses=_STREAM)
def follow_log(
    state: State,
    job_id: str,
    after: str = "",
    tail: bool = False,
    last_event_id: LastEventId = "",
) -> Response:
    return streams.log_stream(
        state.runs.get(job_id).log, last_event_id or after, tail, state.replays
    )


@router.get("/jobs/{job_id}/ledger", response_class=StreamingResponse, responses=_STREAM)
def follow_ledger(
    state: State, job_id: str, after: str = "", last_event_id: LastEventId = ""
) -> Response:
    return streams.ledger_stream(state.listing, job_id, last_event_id or after)


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(state: State, job_id: str) -> Response:
    with anyio.move_on_after(_CANCEL_SECONDS):  # a long `finally` goes on without us
        await to_thread.run_sync(state.jobs.cancel, job_id, abandon_on_cancel=True)
    return await to_thread.run_sync(get_job, state, job_id)


@router.post("/jobs/{job_id}/resume")
def resume_job(state: State, job_id: str, body: Resume | None = None) -> Response:
    state.jobs.resume(job_id, **(body or Resume()).model_dump())
    return get_job(state, job_id)


@router.post("/jobs/{job_id}/approve")
def approve_gate(state: State, job_id: str, body: AnswerRequest | None = None) -> Response:
    state.jobs.answer(job_id, approved=True, **(body or AnswerRequest()).model_dump())
    return get_job(state, job_id)


@router.post("/jobs/{job_id}/reject")
def reject_gate(state: State, job_id: str, body: AnswerRequest | None = None) -> Response:
    state.jobs.answer(job_id, approved=False, **(body or AnswerRequest()).model_dump())
    return get_job(state, job_id)
