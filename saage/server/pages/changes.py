"""The pages that review a run's changes and compare two runs, and the parts that they fetch."""

from __future__ import annotations

import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response

from saage.api.changes import side_of
from saage.errors import UsageError
from saage.runs.ledger import LedgerReader
from saage.runs.records import RunCreated
from saage.server.replies import Conflict, Have, NotFound, as_page
from saage.server.reviews import Subject, changes_of, patch_of, step_for_gate, version_of
from saage.server.run_list import ListedRun, matching
from saage.server.state import ServerState, State
from saage.views.diff import FileDiff, Patch, Row

router = APIRouter()

_FILES = 100  # to a page
_FIRST_ROWS, _PAGE_ROWS, _PAGE_CHARS = 400, 1500, 200_000  # of a file, and of all, sent at once
_SEARCHED_FOR_FORKS, _OFFERED = 500, 20

Count = Annotated[int, Query(ge=0)]


class Listing(NamedTuple):
    """One page of a diff's files."""

    patch: Patch
    lines_at: str  # the address of more rows
    files: list[FileDiff]
    first_rows: dict[int, list[Row]]  # by file; the others are fetched as they come into view
    found: int  # how many match the filter
    start: int


@router.get("/jobs/{job_id}/changes")
def changes(
    state: State,
    job_id: str,
    step: str = "",
    gate: str = "",
    q: str = "",
    page: Count = 1,
    have: Have = "",
) -> Response:
    with state.runs.get(job_id).view() as view:
        job = view.summary()
        name = step or step_for_gate(view.report.history, gate)
    found = changes_of(state, job_id, name)
    subject = Subject(job_id, found.name) if found.is_recorded else None
    return as_page(
        "changes.html",
        job=job,
        changes=found,
        gate_id=gate,
        gate=next((card for card in job.gates if card.id == gate), None),
        address={"step": step, "gate": gate},
        **_review(state, subject, found.version, q, page, have),
    )


@router.get("/compare")
def compare(
    state: State, a: str = "", b: str = "", q: str = "", page: Count = 1, have: Have = ""
) -> Response:
    if not (a or b):
        raise NotFound("there is nothing to compare: choose Compare on a run's page")
    if not (a and b):
        info = state.listing.info(a or b)
        return as_page("compare_with.html", run=info, q=q, groups=_candidates(state, info, q))
    sides = []
    for run_id in (a, b):
        with state.runs.get(run_id).view() as view:
            sides.append(side_of(view.report.history, view.report.status == "running"))
    subject = Subject(a, other=b)
    return as_page(
        "compare.html",
        runs=[(state.runs.get(run_id).summary(), changes_of(state, run_id)) for run_id in (a, b)],
        facts=sides[0].beside(sides[1]),
        address={"a": a, "b": b},
        **_review(state, subject, version_of(state, subject), q, page, have),
    )


@router.get("/jobs/{job_id}/changes/files")
def files(state: State, job_id: str, step: str = "") -> Response:
    """For a page that shows a step's changes among other things."""
    found = changes_of(state, job_id, step)
    subject = Subject(job_id, found.name)
    listing = _listing(state, subject, found.version) if found.is_recorded else None
    return as_page("diff_part.html", listing=listing, job_id=job_id, step=step)


@router.get("/jobs/{job_id}/changes/lines")
def lines(
    state: State,
    job_id: str,
    version: str,
    file: Count,
    start: Count,
    end: Count,
    line: Count = 0,
    step: str = "",
    other: str = "",
) -> Response:
    """Fills the gap from row `start` to `end`: from its top, or from just above `line`."""
    subject = Subject(job_id, step, other)
    if file >= len((patch := patch_of(state, subject, version)).files):
        raise NotFound("the diff has no such file")
    found = patch.files[file]
    end = min(end, len(found.rows))
    first = max(start, min(found.row_of(line), end) - 5) if line else start
    return as_page(
        "diff_part.html",
        lines_at=_lines_at(subject, version),
        file=found,
        start=start,
        first=first,
        rows=found.part(first, end),
        end=end,
    )


def _review(
    state: ServerState, subject: Subject | None, newest: str, q: str, page: int, have: str
) -> dict[str, Any]:
    """A refreshing page keeps the version that it shows, and learns if there is a newer one."""
    held = (part.split("-") for part in have.split())
    version = next((parts[1] for parts in held if parts[0] == "diff" and parts[1:]), newest)
    view = zlib.crc32(ascii((q, page)).encode())
    listing, problem = None, ""
    if subject and f"diff-{version}-{view}" not in have.split():
        try:
            listing = _listing(state, subject, version, q, page)
        except Conflict as error:
            if version != newest:  # the old version is no longer cached
                return _review(state, subject, newest, q, page, "")
            problem = error.web
    return {
        "listing": listing,
        "problem": problem,
        "part": f"diff-{version}-{view}" if subject and not problem else "",
        "is_stale": version != newest,
        "q": q,
        "per_page": _FILES,
    }


def _listing(
    state: ServerState, subject: Subject, version: str, q: str = "", page: int = 1
) -> Listing:
    patch, words = patch_of(state, subject, version), q.lower().split()[:10]
    found = [file for file in patch.files if all(word in file.path.lower() for word in words)]
    start = max(min(page - 1, (len(found) - 1) // _FILES), 0) * _FILES
    shown, first_rows, rows, chars = found[start : start + _FILES], {}, 0, 0
    for file in shown:
        if rows >= _PAGE_ROWS or chars >= _PAGE_CHARS:
            break
        first_rows[file.number] = part = file.part(0, _FIRST_ROWS)
        rows, chars = rows + len(part), chars + sum(len(row.text) for row in part)
    return Listing(patch, _lines_at(subject, version), shown, first_rows, len(found), start)


def _lines_at(subject: Subject, version: str) -> str:
    query = {"version": version, "step": subject.step, "other": subject.other}
    return f"/jobs/{subject.run_id}/changes/lines?{urlencode(query)}"


def _candidates(state: ServerState, run: ListedRun, q: str) -> dict[str, list[ListedRun]]:
    """The runs to offer for comparison, by heading. Remote runs cannot be compared."""
    everything = state.listing.newest_first()
    infos = [
        info
        for info in matching(everything, q=q)
        if info.run_id != run.run_id and not info.target and info.status != "damaged"
    ]
    same_flow = [info for info in infos if info.flow == run.flow]
    origins = _origins(state, run.run_id, run.started_at)
    family = {run.run_id, *origins}
    groups = {
        "It was forked from": [info for info in infos if info.run_id in origins],
        "Forks": [
            info
            for info in same_flow[:_SEARCHED_FOR_FORKS]
            if info.run_id not in family
            and family.intersection(_origins(state, info.run_id, info.started_at))
        ],
    }
    family.update(info.run_id for info in groups["Forks"])
    groups[f"Other runs of {run.flow}"] = [i for i in same_flow if i.run_id not in family]
    groups["Other flows"] = [i for i in infos if i.flow != run.flow and i.run_id not in family]
    return {title: found[:_OFFERED] for title, found in groups.items() if found}


@lru_cache(4 * _SEARCHED_FOR_FORKS)
def _origins(state: ServerState, run_id: str, _started_at: float) -> tuple[str, ...]:
    """The runs that it descends from. A pruned run's id may come again, with another time."""
    with suppress(UsageError, OSError):
        created = next(iter(LedgerReader(state.listing.folder(run_id))), None)
        if isinstance(created, RunCreated) and created.fork:
            return created.fork.runs
    return ()
