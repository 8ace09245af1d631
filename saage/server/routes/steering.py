"""Routes that steer a job. Each answers with the job."""

from __future__ import annotations

import secrets
from typing import Annotated

import anyio
from anyio import to_thread
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, JsonValue

from saage import api
from saage.server.knob_fields import changed_values
from saage.server.replies import as_json
from saage.server.routes.fields import Budget, ModelName, ProviderName, StepName
from saage.server.routes.jobs import get_job
from saage.server.state import State

router = APIRouter()

_CANCEL_SECONDS = 10


class Resume(BaseModel, extra="forbid"):
    from_step: StepName | None = None
    more: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    keep_files: bool = False
    force: bool = False
    budget: Budget = {}


class FinishRequest(BaseModel, extra="forbid"):
    step: StepName | None = None
    force: bool = False
    budget: Budget = {}


class ForkRequest(BaseModel, extra="forbid"):
    step: StepName
    overrides: dict[str, JsonValue] = {}  # a text is read as its knob's type
    provider: ProviderName | None = None
    model: ModelName | None = None
    budget: Budget = {}


class SayRequest(BaseModel, extra="forbid"):
    text: str
    to: StepName | None = None
    answers: bool = True  # a question that waits
    force: bool = False


class AnswerRequest(BaseModel, extra="forbid"):
    gate: str | None = None
    note: Annotated[str, Field(max_length=100_000)] = ""
    force: bool = False


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(state: State, job_id: str) -> Response:
    def cancel() -> None:
        with state.runs.get(job_id).cancelling():
            state.jobs.cancel(job_id)

    with anyio.move_on_after(_CANCEL_SECONDS):  # a long `finally` goes on without us
        await to_thread.run_sync(cancel, abandon_on_cancel=True)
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


@router.post("/jobs/{job_id}/finish")
def finish_loop(state: State, job_id: str, body: FinishRequest | None = None) -> Response:
    with state.jobs.steering(job_id), state.listing.handing_over(job_id):
        api.finish_run(job_id, detach=True, **(body or FinishRequest()).model_dump())
    return get_job(state, job_id)


@router.post("/jobs/{job_id}/fork", status_code=201)
def fork_job(state: State, job_id: str, body: ForkRequest) -> Response:
    """Answers with the new job."""
    with state.runs.get(job_id).view() as view:
        knobs = changed_values(view.knob_fields(), body.overrides)
    fork_id, options = secrets.token_hex(5), body.model_dump(exclude={"overrides"})
    with state.jobs.steering(job_id), state.listing.handing_over(fork_id):
        api.fork_run(job_id, run_id=fork_id, knobs=knobs, detach=True, **options)
    return as_json(state.runs.get(fork_id).summary(), 201)
