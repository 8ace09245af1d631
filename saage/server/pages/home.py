"""Home and History."""

from __future__ import annotations

import math
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Response

from saage.server.replies import Have, as_page
from saage.server.run_list import matching
from saage.server.state import State
from saage.spec.catalog import origin

router = APIRouter()

_ON_HOME, _RECENT, _PER_PAGE = 20, 8, 50


@router.get("/")
def home(state: State, have: Have = "") -> Response:
    infos = state.listing.newest_first()
    waiting, running = matching(infos, "waiting"), matching(infos, "running")
    jobs = state.runs.summaries((*waiting[:_ON_HOME], *running[:_ON_HOME]))
    ended = (info for info in infos if info.status not in ("waiting", "running"))
    flows = None if "flows" in have.split() else state.jobs.flows()
    return as_page(
        "home.html",
        asking=[job for job in jobs if job.gates],
        running=[job for job in jobs if job.status == "running"],
        more={"waiting": len(waiting[_ON_HOME:]), "running": len(running[_ON_HOME:])},
        recent=list(islice(ended, _RECENT)),
        flows=flows,
        has_built_in=any(origin(Path(flow.path).parent) == "built-in" for flow in flows or ()),
        here_path=Path.cwd(),
        flow_paths=state.settings.flow_paths,
    )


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
        counts=Counter(info.status for info in of_any_status),
        flows=sorted({info.flow for info in everything} - {""}),
        filters={"status": status, "flow": flow, "q": q},
        paging={"page": min(page, last), "last": last, "start": start, "total": len(infos)},
    )
