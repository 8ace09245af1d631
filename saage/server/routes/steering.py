"""Routes that steer a job. Each answers with the job."""

from __future__ import annotations

from typing import Annotated

import anyio
from anyio import to_thread
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from saage.server.routes.fields import Budget, StepName
from saage.server.routes.jobs import get_job
from saage.server.state import State

router = APIRouter()

_CANCEL_SECONDS = 10


class Resume(BaseModel, extra="forbid"):
    from_step: StepName | None = None
    force: bool = False
    budget: Budget = {}


class SayRequest(BaseModel, extra="forbid"):
    text: str
    to: StepName | None = None
    force: bool = False


class AnswerRequest(BaseModel, extra="forbid"):
    gate: str | None = None
    note: Annotated[str, Field(max_length=100_000)] = ""
    force: bool = False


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


@router.post("/jobs/{job_id}/say")
def say_to_job(state: State, job_id: str, body: SayRequest) -> Response:
    state.jobs.say(job_id, **body.model_dump())
    return get_job(state, job_id)
