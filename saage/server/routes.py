"""The JSON API. A route that is not `async` runs on a thread, so it may read a ledger."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import anyio
from anyio import from_thread, to_thread
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct
from msgspec.structs import asdict
from pydantic import AfterValidator, BaseModel, Field, JsonValue

from saage import api
from saage.config.provider import provider_types, type_problem
from saage.server import plain_words, reviews, streams
from saage.server.knob_fields import changed_values
from saage.server.replies import NotFound, as_json
from saage.server.run_list import matching
from saage.server.state import ServerState, State
from saage.views.chat import ChatView

router = APIRouter(prefix="/api")

_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_CANCEL_SECONDS = 10

LastEventId = Annotated[str, Header()]
Budget = dict[Literal["usd", "tokens", "seconds"], float | str]
ModelName = Annotated[str, Field(max_length=200)]
StepName = Annotated[str, Field(max_length=2000)]


def _known_provider(name: str) -> str:
    if problem := type_problem(name):
        raise ValueError(problem)
    return name


ProviderName = Annotated[
    str,
    AfterValidator(_known_provider),
    Field(json_schema_extra=lambda schema: schema.update(enum=[*provider_types()])),
]


class Words(BaseModel, extra="forbid"):
    text: Annotated[str, Field(min_length=1, max_length=20_000)]


class LaunchRequest(BaseModel, extra="forbid"):
    flow: str
    overrides: dict[str, JsonValue] = {}
    from_form: bool = False
    provider: ProviderName | None = None
    model: ModelName | None = None
    budget: Budget = {}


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


class UndoRequest(BaseModel, extra="forbid"):
    step: StepName = ""
    keep: list[Annotated[str, Field(pattern=r"^[^\x00]+$")]] = []
    keep_conflicts: bool = False
    redo: bool | None = None  # if given, a request that is sent twice cannot reverse itself


class InterruptRequest(BaseModel, extra="forbid"):
    force: bool = False


@router.get("/flows")
def list_flows(state: State) -> Response:
    return as_json([each.info for each in state.flows.all()])


@router.post("/parse")
def parse_words(state: State, body: Words, request: Request) -> Response:
    flows = [each.info for each in state.flows.all() if not each.is_chat]
    has_left = partial(from_thread.run, request.is_disconnected)
    return as_json(plain_words.propose(body.text, flows, state.settings.parser_provider, has_left))


@router.post("/jobs", status_code=201)
def launch_job(state: State, body: LaunchRequest) -> Response:
    options = body.model_dump(include={"provider", "model", "budget", "from_form"})
    return as_json({"job_id": state.jobs.launch(body.flow, body.overrides, **options)}, 201)


@router.get("/jobs")
def list_jobs(
    state: State,
    status: str = "",
    flow: str = "",
    q: str = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    infos = matching(state.listing.newest_first(), status, flow, q)
    rows = [asdict(info) for info in infos[offset : offset + limit]]
    for row in rows:
        del row["commands_running"]  # the listing does not look for them
        row["tolerated_count"] = row.pop("tolerated")  # as a single job names it
    response = as_json([{"job_id": row.pop("run_id"), **row} for row in rows])
    response.headers["X-Total-Count"] = str(len(infos))
    return response


@router.get("/jobs/{job_id}")
def get_job(state: State, job_id: str) -> Response:
    return as_json(state.runs.get(job_id).summary())


@router.get("/jobs/{job_id}/graph")
def get_graph(state: State, job_id: str, step: str = "") -> Response:
    with state.runs.get(job_id).view() as run:
        return as_json(run.graph.nodes(step))


@router.get("/jobs/{job_id}/step")
def get_step(state: State, job_id: str, path: str) -> Response:
    with state.runs.get(job_id).view() as run:
        return as_json(run.step(path))


@router.get("/jobs/{job_id}/climbs")
def get_climbs(state: State, job_id: str) -> Response:
    with state.runs.get(job_id).view() as run:
        return as_json(run.report.climbs())


@router.get("/jobs/{job_id}/logs", response_class=StreamingResponse, responses=_STREAM)
def follow_log(
    state: State,
    job_id: str,
    after: str = "",
    tail: bool = False,
    last_event_id: LastEventId = "",
) -> Response:
    return streams.log_stream(
        state.runs.get(job_id).log, last_event_id or after, tail, state.replays
    )


@router.get("/jobs/{job_id}/ledger", response_class=StreamingResponse, responses=_STREAM)
def follow_ledger(
    state: State, job_id: str, after: str = "", last_event_id: LastEventId = ""
) -> Response:
    return streams.ledger_stream(state.listing, job_id, last_event_id or after)


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(state: State, job_id: str) -> Response:
    def cancel() -> None:
        with state.runs.get(job_id).cancelling(), state.jobs.http_errors(job_id):
            api.cancel_run(job_id, detach=True)

    with anyio.move_on_after(_CANCEL_SECONDS):  # a long `finally` continues in the background
        await to_thread.run_sync(cancel, abandon_on_cancel=True)
    return await to_thread.run_sync(get_job, state, job_id)


def _steer(
    state: ServerState, call: Callable[..., object], job_id: str, body: BaseModel, **more: bool
) -> Response:
    state.jobs.steer(call, job_id, **body.model_dump(), **more)
    return get_job(state, job_id)


@router.post("/jobs/{job_id}/resume")
def resume_job(state: State, job_id: str, body: Resume | None = None) -> Response:
    return _steer(state, api.resume_run, job_id, body or Resume())


@router.post("/jobs/{job_id}/approve")
def approve_gate(state: State, job_id: str, body: AnswerRequest | None = None) -> Response:
    return _steer(state, api.answer_gate, job_id, body or AnswerRequest(), approved=True)


@router.post("/jobs/{job_id}/reject")
def reject_gate(state: State, job_id: str, body: AnswerRequest | None = None) -> Response:
    return _steer(state, api.answer_gate, job_id, body or AnswerRequest(), approved=False)


@router.post("/jobs/{job_id}/say")
def say_to_job(state: State, job_id: str, body: SayRequest) -> Response:
    return _steer(state, api.say, job_id, body)


@router.post("/jobs/{job_id}/finish")
def finish_loop(state: State, job_id: str, body: FinishRequest | None = None) -> Response:
    return _steer(state, api.finish_run, job_id, body or FinishRequest())


@router.post("/jobs/{job_id}/fork", status_code=201)
def fork_job(state: State, job_id: str, body: ForkRequest) -> Response:
    """Answers with the new job."""
    with state.runs.get(job_id).view() as view:
        knobs = changed_values(view.knob_fields(), body.overrides)
    fork_id, options = secrets.token_hex(5), body.model_dump(exclude={"overrides"})
    with state.jobs.http_errors(job_id), state.listing.handing_over(fork_id):
        api.fork_run(job_id, run_id=fork_id, knobs=knobs, detach=True, **options)
    return as_json(state.runs.get(fork_id).summary(), 201)


@router.get("/jobs/{job_id}/diff")
def get_diff(
    state: State, job_id: str, step: str = "", stat: bool = False, binary: bool = True
) -> Response:
    changes = reviews.changes_of(state, job_id, step)
    # not cached for a remote run
    diff = _diff.__wrapped__ if state.listing.info(job_id).target else _diff
    return _as_job(diff(state, job_id, changes, stat, binary))


@router.get("/jobs/{job_id}/compare/{other}")
def compare_jobs(
    state: State, job_id: str, other: str, stat: bool = False, binary: bool = True
) -> Response:
    state.listing.info(other)
    with state.jobs.http_errors(job_id):
        return as_json(api.compare_runs(job_id, other, stat=stat, binary=binary).as_json())


@router.post("/jobs/{job_id}/undo")
def undo_job(state: State, job_id: str, body: UndoRequest | None = None) -> Response:
    options: dict[str, Any] = (body or UndoRequest()).model_dump()
    step = reviews.step_name(state, job_id, options.pop("step"))
    with state.jobs.http_errors(job_id):
        return _as_job(api.undo_run(job_id, step or None, **options))


@router.post("/jobs/{job_id}/apply")
def apply_job(state: State, job_id: str) -> Response:
    with state.jobs.http_errors(job_id):
        return _as_job(api.apply_run(job_id))


@lru_cache(4)
def _diff(
    state: ServerState, job_id: str, changes: reviews.Changes, stat: bool, binary: bool
) -> api.Diff:
    """Cached until the changes or their undo state change, for scripts that poll."""
    with state.jobs.http_errors(job_id):
        return api.diff_run(job_id, changes.name or None, stat=stat, binary=binary)


def _as_job(found: Struct) -> Response:
    facts = asdict(found)
    return as_json({"job_id": facts.pop("run_id"), **facts})


@router.get("/jobs/{job_id}/chat")
def get_chat(state: State, job_id: str, after: int = Query(0, ge=0)) -> Response:
    with state.runs.get(job_id).view() as view:
        chat = ChatView(view.report, view.folder)
        if not chat.has_begun:
            raise NotFound(f"run {job_id} has begun no chat")
        return as_json([chat.exchange(number) for number in range(after + 1, chat.count + 1)])


@router.post("/jobs/{job_id}/interrupt")
def interrupt_chat(state: State, job_id: str, body: InterruptRequest | None = None) -> Response:
    return _steer(state, api.interrupt_chat, job_id, body or InterruptRequest())
