"""Routes that list jobs, and read or follow one."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import asdict

from saage.server import streams
from saage.server.replies import as_json
from saage.server.run_list import matching
from saage.server.state import State

router = APIRouter()

_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

LastEventId = Annotated[str, Header()]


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
