"""Home and History."""

from __future__ import annotations

import math
from collections import Counter
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Body, Query, Response

from saage.server import attention
from saage.server.pages.flows import flows_part
from saage.server.replies import Have, as_json, as_page
from saage.server.run_list import matching
from saage.server.state import State
from saage.views.gates import was_approved

router = APIRouter()

_ON_HOME, _FAILED, _RECENT, _PER_PAGE = 20, 10, 8, 50


@router.get("/")
def home(state: State, have: Have = "", again: str = "") -> Response:
    infos, parts = state.listing.newest_first(), set(have.split())
    waiting, running = matching(infos, "waiting"), matching(infos, "running")
    waiting.sort(key=lambda info: info.updated_at, reverse=True)  # an old run may ask again
    # A card that is on the page stays answerable, however many have come since.
    asking = [i for n, i in enumerate(waiting) if n < _ON_HOME or f"gates-{i.run_id}" in parts]
    failed = attention.needing(infos)
    shown = {info.run_id for info in failed[:_FAILED]}
    ended = (i for i in infos if i.status not in ("waiting", "running") and i.run_id not in shown)
    return as_page(
        "home.html",
        asking=state.runs.summaries(asking),
        failed=failed[:_FAILED],
        running=state.runs.summaries(running[:_ON_HOME]),
        counts={"waiting": len(waiting), "failed": len(failed), "running": len(running)},
        recent=list(islice(ended, _RECENT)),
        **flows_part(state, have, again),
    )


@router.post("/dismiss")
def dismiss_failures(state: State, until: Annotated[float, Body(embed=True)]) -> Response:
    attention.dismiss(state.listing.newest_first(), until)
    return as_json({})


@router.get("/jobs/{job_id}/receipt")
def receipt(state: State, job_id: str, gate: str) -> Response:
    """For a card that was not answered on the page that shows it."""
    state.listing.info(job_id)
    return as_json({"approved": was_approved(state.listing.folder(job_id), gate)})


@router.get("/history")
def history(
    state: State,
    status: str = "",
    flow: str = "",
    q: str = "",
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    everything = state.listing.newest_first()
    of_any_status = matching(everything, "", flow, q)
    infos = matching(of_any_status, status)
    last = max(math.ceil(len(infos) / _PER_PAGE), 1)
    start = (min(page, last) - 1) * _PER_PAGE
    return as_page(
        "history.html",
        infos=infos[start : start + _PER_PAGE],
        counts=Counter(each for info in of_any_status for each in info.statuses),
        total=len(of_any_status),
        flows=sorted({info.flow for info in everything} - {""}),
        filters={"status": status, "flow": flow, "q": q},
        paging={"page": min(page, last), "last": last, "start": start, "total": len(infos)},
    )
