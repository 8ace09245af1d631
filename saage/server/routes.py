"""The JSON API. A route that is not `async` runs on a thread, so it may read a ledger."""

from __future__ import annotations

from fastapi import APIRouter, Response
from pydantic import BaseModel, JsonValue

from saage.server.replies import as_json
from saage.server.site import ThisSite

router = APIRouter(prefix="/api")


class Launch(BaseModel, extra="forbid"):
    flow: str
    overrides: dict[str, JsonValue] = {}


@router.get("/flows")
def list_flows(site: ThisSite) -> Response:
    return as_json(site.jobs.flows())


@router.post("/jobs", status_code=201)
def launch_job(site: ThisSite, body: Launch) -> Response:
    return as_json({"job_id": site.jobs.launch(body.flow, body.overrides)}, 201)
