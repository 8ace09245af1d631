"""A run's page, and its report and log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from saage.server.replies import Have, NotFound, as_page, templates
from saage.server.run_cache import QUICK_BYTES
from saage.server.state import State
from saage.views.climb_csv import as_csv
from saage.views.log import LogText, RunLog
from saage.views.report import Report
from saage.views.report_html import report_page

router = APIRouter()

_ENTRIES, _LATEST_LINES = 300, 24  # of a step's transcript, and of a command that is running
_BLOCK_CHARS = 64 * 1024
_REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox"


@router.get("/jobs/{job_id}")
def run(
    state: State,
    job_id: str,
    step: str = "",
    tab: Literal["", "log", "step", "climb", "details"] = "",
    have: Have = "",
) -> Response:
    cached, detail = state.runs.get(job_id), None
    size = state.listing.ledger_bytes(job_id)
    if not (have or cached.is_folded) and size > QUICK_BYTES:  # this page asks again, and waits
        return as_page("reading.html", info=state.listing.info(job_id), size=size)
    with cached.view() as view:
        job, nodes = view.summary(), view.graph.nodes(step)
        all_climbs = view.report.climbs()
        with suppress(NotFound):  # it has yet to start, or is about to be done again
            detail = view.step(step) if step else None
    # A first experiment must not take the log away from someone who is reading it.
    shows_climb = all_climbs and ("log" not in have or "climb-" in have)
    left_out, so_far = 0, ""
    if detail is not None:
        left_out = len(detail.entries[2:-_ENTRIES])
        del detail.entries[2:-_ENTRIES]  # the first two are its instructions and its task
        if detail.status == "running" and detail.type == "command":
            so_far = "\n".join(cached.log.printed_by(detail.path).splitlines()[-_LATEST_LINES:])
        if so_far:  # in place of the note that there is no result yet
            detail.entries = [entry for entry in detail.entries if entry.kind != "note"]
    return as_page(
        "run.html",
        job=job,
        out_of_reach=state.remote_runs.problems.get(job_id) if job.status == "running" else None,
        nodes=nodes,
        selected=step,
        step=detail,
        left_out=left_out,
        so_far=so_far,
        climbs=all_climbs,
        tab=tab or ("step" if step else "climb" if shows_climb else "log"),
        have=have.split(),
    )


@router.get("/jobs/{job_id}/report")
def report(state: State, job_id: str) -> Response:
    state.listing.info(job_id)
    pieces = report_page(Report(state.listing.folder(job_id)))
    headers = {"Content-Security-Policy": _REPORT_POLICY}
    return StreamingResponse(_in_blocks(pieces), 200, headers, "text/html")


@router.get("/jobs/{job_id}/experiments.csv")
def experiments(state: State, job_id: str) -> Response:
    with state.runs.get(job_id).view() as view:
        rows = as_csv(job_id, view.report.climbs())
    return Response(rows.encode(errors="replace"), media_type="text/csv")


@router.get("/jobs/{job_id}/log.txt")
def whole_log(state: State, job_id: str) -> Response:
    state.runs.get(job_id).summary()  # refuses a damaged ledger before the answer has begun
    lines = LogText().lines(RunLog(state.listing.folder(job_id)).read())
    return StreamingResponse(_in_blocks(line.text for line in lines), media_type="text/plain")


@router.get("/static/report.css")
def report_styles() -> Response:
    return Response(templates().get_template("report.css").render(), media_type="text/css")


def _in_blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    """Joined, since each item of a streamed answer costs a switch of threads."""
    block: list[str] = []
    size = 0
    for piece in pieces:
        block.append(piece)
        if (size := size + len(piece)) >= _BLOCK_CHARS:
            yield "".join(block).encode(errors="replace")
            block, size = [], 0
    yield "".join(block).encode(errors="replace")
