"""Routes for a job's changes to files: read them, compare them, undo them and apply them."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Any

from fastapi import APIRouter, Response
from msgspec import Struct
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from saage import api
from saage.server import reviews
from saage.server.replies import as_json
from saage.server.routes.fields import StepName
from saage.server.state import ServerState, State

router = APIRouter()


class UndoRequest(BaseModel, extra="forbid"):
    step: StepName = ""
    keep: list[Annotated[str, Field(pattern=r"^[^\x00]+$")]] = []
    keep_conflicts: bool = False
    redo: bool | None = None  # if given, a request that is sent twice cannot reverse itself


@router.get("/jobs/{job_id}/diff")
def get_diff(
    state: State, job_id: str, step: str = "", stat: bool = False, binary: bool = True
) -> Response:
    changes = reviews.changes_of(state, job_id, step)
    diff = _diff.__wrapped__ if state.listing.info(job_id).target else _diff  # a box is ahead of us
    return _as_job(diff(state, job_id, changes, stat, binary))


@router.get("/jobs/{job_id}/compare/{other}")
def compare_jobs(
    state: State, job_id: str, other: str, stat: bool = False, binary: bool = True
) -> Response:
    state.listing.info(other)
    with state.jobs.steering(job_id):
        return as_json(api.compare_runs(job_id, other, stat=stat, binary=binary).as_json())


@router.post("/jobs/{job_id}/undo")
def undo_job(state: State, job_id: str, body: UndoRequest | None = None) -> Response:
    options: dict[str, Any] = (body or UndoRequest()).model_dump()
    step = reviews.step_name(state, job_id, options.pop("step"))
    with state.jobs.steering(job_id):
        return _as_job(api.undo_run(job_id, step or None, **options))


@router.post("/jobs/{job_id}/apply")
def apply_job(state: State, job_id: str) -> Response:
    with state.jobs.steering(job_id):
        return _as_job(api.apply_run(job_id))


@lru_cache(4)
def _diff(
    state: ServerState, job_id: str, changes: reviews.Changes, stat: bool, binary: bool
) -> api.Diff:
    """A script that polls gets the same one until the changes, or their undoing, move on."""
    with state.jobs.steering(job_id):
        return api.diff_run(job_id, changes.name or None, stat=stat, binary=binary)


def _as_job(found: Struct) -> Response:
    facts = asdict(found)
    return as_json({"job_id": facts.pop("run_id"), **facts})
