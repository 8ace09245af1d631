"""A run's page, and its report and log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct

from saage.server.knob_fields import KnobField
from saage.server.replies import Have, NotFound, as_page, templates
from saage.server.run_cache import QUICK_BYTES, RunView
from saage.server.state import State
from saage.views.climb_csv import as_csv
from saage.views.log import LogText, RunLog
from saage.views.report import Report, StepDetail
from saage.views.report_html import report_page
from saage.views.selection import in_latest_attempt, is_under_review, step_to_show
from saage.views.steering import fork_places, has_agent_to_come, listens

router = APIRouter()

_ENTRIES, _LATEST_LINES = 300, 24  # of a step's transcript, and of a command that is running
_BLOCK_CHARS = 64 * 1024
_REPORT_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox allow-downloads"
)


class _Selection(Struct):
    picked: str  # as the address has it
    shown: str  # the step to show for it
    has_moved: bool = False  # to a new attempt, so the address is out of date
    follows: bool = False  # it was the latest attempt when it was picked
    newer: str = ""  # the same step in the latest attempt, if a gate makes that matter
    detail: StepDetail | None = None
    items: dict[str, Any] = {}
    listens: bool = False
    fork_places: list[str] = []
    knobs: list[KnobField] = []  # for a fork, with this run's values; none if the page has them
    left_out: int = 0
    so_far: str = ""

    @property
    def version(self) -> str:
        """The page sends this `data-version` back for as long as it follows the latest attempt."""
        return f"follows-{quote(self.picked)}"

    @property
    def knobs_version(self) -> str:
        return f"knobs-{quote(self.shown)}"


@router.get("/jobs/{job_id}")
def run(
    state: State,
    job_id: str,
    step: str = "",
    tab: Literal["", "log", "step", "climb", "details"] = "",
    have: Have = "",
) -> Response:
    cached, had = state.runs.get(job_id), have.split()
    size = state.listing.ledger_bytes(job_id)
    if not (have or cached.is_folded) and size > QUICK_BYTES:  # this page asks again, and waits
        return as_page("reading.html", info=state.listing.info(job_id), size=size)
    with cached.view() as view:
        job, selection = view.summary(), _selection(view, step, had)
        nodes, all_climbs = view.graph.nodes(selection.shown), view.report.climbs()
        controls, has_snapshots = view.loop_controls(), view.folder.snapshots.exists()
        flow_path = view.report.history.created.flow_path
    if detail := selection.detail:
        selection.left_out = len(detail.entries[2:-_ENTRIES])
        del detail.entries[2:-_ENTRIES]  # the first two are its instructions and its task
        is_at_work = detail.status == "running" or detail.path in job.commands_running
        if is_at_work and detail.type == "command":
            lines = cached.log.printed_by(detail.path).splitlines()
            selection.so_far = "\n".join(lines[-_LATEST_LINES:])
        if selection.so_far:  # in place of the note that there is no result yet
            detail.entries = [entry for entry in detail.entries if entry.kind != "note"]
    # A first experiment must not take the log away from someone who is reading it.
    shows_climb = all_climbs and ("log" not in had or any(v.startswith("climb-") for v in had))
    unreachable = state.remote_errors.get(job_id) if job.status == "running" else None
    is_chat, listed = job.flow == "chat", state.settings.flow_files()
    return as_page(
        "run.html",
        job=job,
        out_of_reach=str(unreachable or ""),
        nodes=nodes,
        selection=selection,
        controls=controls,
        is_chat=is_chat,
        can_say=job.status != "completed" and not is_chat and has_agent_to_come(nodes),
        can_run_again=job.flow in listed or any(str(f) == flow_path for f in listed.values()),
        has_changes=has_snapshots or bool(job.target),
        climbs=all_climbs,
        tab=tab or ("step" if step else "climb" if shows_climb else "log"),
        have=had,
    )


def _selection(view: RunView, picked: str, have: list[str]) -> _Selection:
    """If a gate is involved, the selection moves on to the step's newest attempt.

    This prevents reviewing one attempt and approving another. With no gate, the selection stays.
    """
    report, tree = view.report, view.report.tree
    selection = _Selection(picked, step_to_show(tree, picked))
    latest = in_latest_attempt(tree, selection.shown)
    follows = latest == selection.shown or selection.version in have
    if follows and latest != selection.shown and is_under_review(report.history, picked, latest):
        selection = _Selection(latest, latest, has_moved=True)
    selection.follows = follows
    with suppress(NotFound):  # it has yet to start, or is about to be done again
        selection.detail = detail = view.step(selection.shown)
        latest = in_latest_attempt(tree, detail.path)
        selection.shown = detail.path
        if latest != detail.path and is_under_review(report.history, detail.path, latest):
            selection.newer = latest
        selection.items = report.items_around(detail.path)
        selection.listens = listens(report.history, detail)
        selection.fork_places = fork_places(report, view.folder, detail)
    if selection.fork_places and selection.knobs_version not in have:
        selection.knobs = view.knob_fields()
    return selection


@router.get("/jobs/{job_id}/report")
def report(state: State, job_id: str, download: bool = False) -> Response:
    state.listing.info(job_id)
    headers = {"Content-Security-Policy": _REPORT_POLICY}
    if download:
        headers["Content-Disposition"] = f'attachment; filename="saage-{quote(job_id)}.html"'
    pieces = report_page(Report(state.listing.folder(job_id)), "" if download else "?download=true")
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
