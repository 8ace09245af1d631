"""Routes for a chat. It is launched as the flow `chat`, and gets its messages by `say`."""

from __future__ import annotations

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from saage import api
from saage.server.replies import NotFound, as_json
from saage.server.routes.jobs import get_job
from saage.server.state import State
from saage.views.chat import ChatView

router = APIRouter()


class InterruptRequest(BaseModel, extra="forbid"):
    force: bool = False


@router.get("/jobs/{job_id}/chat")
def get_chat(state: State, job_id: str, after: int = Query(0, ge=0)) -> Response:
    with state.runs.get(job_id).view() as view:
        chat = ChatView(view.report, view.folder)
        if not chat.has_begun:
            raise NotFound(f"run {job_id} has begun no chat")
        return as_json([chat.exchange(number) for number in range(after + 1, chat.count + 1)])


@router.post("/jobs/{job_id}/interrupt")
def interrupt_chat(state: State, job_id: str, body: InterruptRequest | None = None) -> Response:
    with state.jobs.steering(job_id), state.listing.handing_over(job_id):
        api.interrupt_chat(job_id, detach=True, force=bool(body and body.force))
    return get_job(state, job_id)
