"""`saage mcp`: the tools through which coding agents run flows.

The agent reads each tool's docstring. A job is a run in a background process. Every result goes
into a model's context, so its size is limited.
"""

import asyncio
import json
import os
import shlex
from collections.abc import Awaitable, Callable, Mapping
from functools import wraps
from itertools import count, islice
from typing import Annotated, Any, TypeVar

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from msgspec import to_builtins
from pydantic import Field

from saage import __version__, api, testing, values
from saage.api.flows import typed_values
from saage.errors import Halt, UsageError
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.result import OpenGate, OpenQuestion
from saage.runs.run_list import read_info
from saage.values import head_and_tail, plain
from saage.views.log import LogText, RunLog

T = TypeVar("T")
Result = dict[str, Any]
_Tool = Callable[..., Awaitable[Result]]

_INSTRUCTIONS = (
    "saage runs flows: loops of commands and LLM agents whose control flow is code. A job is one "
    "run of a flow, in the background. After launch_flow, ask your user whether to wait, and if so "
    "call wait_for_job once; never poll. Gates and agents' questions are for people: show them to "
    "the user, and never answer them yourself, by any means. "
    "After writing a flow, call validate_flow and test_flow."
)

Flow = Annotated[str, Field(description="A name from list_flows, or a flow's absolute path.")]
JobId = Annotated[str, Field(description="As launch_flow gave it, or any run's id.")]

_POLL_SECONDS = 0.5
_POLLS_PER_HEARTBEAT = 20  # clients end a call that stays silent

_LOG_CHARACTERS = 12_000
_MOST_FLOWS = 100
_CUTS = ((6000, 200), (2000, 50), (500, 20), (150, 10), (80, 5))  # characters of a text, entries
_ENGINE_NAMES = ("flow_dir", "venv", "python", "run", "step_metrics", "workspace")
_NEXT = {
    "running": "Call wait_for_job once, if your user wants to wait. Do not poll.",
    "failed": "Read `error`, and job_logs for its step. Fix the cause, then resume_job.",
    "interrupted": "Its process has stopped. resume_job continues from the same place.",
    "waiting": "It was answered or stopped at a gate. resume_job continues it.",
}
_AT_A_GATE = (
    "A person must answer this. Show your user its prompt and the commands for it, to run in "
    "their own terminal. Never run those yourself. Once they have answered, call wait_for_job."
)
_BUDGET = "The budget is used up. Only your user may raise it: saage resume {} --budget KEY=LIMIT"


def build_server() -> MCPServer:
    server = MCPServer("saage", instructions=_INSTRUCTIONS, version=__version__, log_level="ERROR")
    reading: list[_Tool] = [
        list_flows,
        validate_flow,
        wait_for_job,
        job_status,
        job_logs,
        job_diff,
    ]
    acting: list[_Tool] = [launch_flow, cancel_job, finish_job, resume_job, say_to_job, test_flow]
    for tool in (*reading, *acting):
        server.add_tool(
            _with_errors_shown(tool),
            description=" ".join((tool.__doc__ or "").split()),
            annotations=ToolAnnotations(read_only_hint=tool in reading),
        )
    return server


def _with_errors_shown(tool: _Tool) -> _Tool:
    """The SDK hides the message of any other exception."""

    @wraps(tool)
    async def call(**arguments: Any) -> Result:
        for name, value in arguments.items():
            if isinstance(value, str) and "\0" in value:
                raise ToolError(f"`{name}` contains a NUL character")
        try:
            return await tool(**arguments)
        except (UsageError, Halt, OSError) as error:
            raise ToolError(head_and_tail(str(error), 6000)) from None

    return call


async def list_flows() -> Result:
    """List the flows that can be launched by name: the project's, the user's and the built-in
    ones. validate_flow gives a flow's knobs in full."""
    return {"folder": os.getcwd()} | _flow_list(await asyncio.to_thread(api.list_flows))


async def launch_flow(
    flow: Flow,
    overrides: Annotated[
        dict[str, Any] | None,
        Field(description="Knobs, by name. Each value is taken as it is, never as a file to read."),
    ] = None,
    workspace: Annotated[
        str | None,
        Field(description="The absolute path of the folder to work in, if not the flow's own."),
    ] = None,
) -> Result:
    """Start a flow as a background job, and get its job_id at once. A job can spend money and
    change files, so launch only what your user asked for. It survives a disconnect. Then ask
    your user whether to wait for it; if so, call wait_for_job once. Do not poll."""
    knobs = typed_values(await asyncio.to_thread(api.describe_flow, flow), overrides or {})
    launching = api.launch_flow_async(flow, knobs=knobs, workspace=workspace or None)
    return {"job_id": await asyncio.shield(launching)}


async def wait_for_job(job_id: JobId, context: Context) -> Result:
    """Block until the job ends or reaches a gate, and get its result. This can take hours and
    costs no tokens, so ask your user first, then call it once, in place of polling job_status. If
    the call is cut off, the job continues: call it again. Only a person can answer a gate."""
    folder = api.find_run(job_id)
    waiting = api.wait_for_run_async(folder.id)
    return _job_result(await _with_progress(context, waiting, lambda: _position(folder)))


async def job_status(job_id: JobId) -> Result:
    """One look at a job, for when your user asks how it is going. Never call this in a loop:
    wait_for_job does the waiting."""
    return _job_result(await asyncio.to_thread(api.get_run, job_id))


async def job_logs(
    job_id: JobId,
    step: Annotated[
        str | None, Field(description="Only this step: an id, or a path such as fix[2]/tests.")
    ] = None,
    lines: Annotated[int, Field(ge=1, description="How many lines, from the end.")] = 60,
) -> Result:
    """The end of a job's log: its steps, what its commands printed and what its agents said, up
    to 12,000 characters. Use it to learn why a step failed, not to watch a job."""
    return await asyncio.to_thread(_log_end, api.find_run(job_id), step or None, lines)


async def job_diff(
    job_id: JobId,
    step: Annotated[
        str | None, Field(description="Only this step: an id, or a path such as fix[2]/implement.")
    ] = None,
    stat: Annotated[bool, Field(description="Only count the changed lines of each file.")] = False,
) -> Result:
    """What a job has changed in its workspace so far, as a patch of up to 30,000 characters. The
    user's own edits are not in it."""
    diff = await asyncio.to_thread(api.diff_run, job_id, step or None, stat=stat, binary=False)
    patch = head_and_tail(diff.patch.encode(errors="replace").decode(), 30_000)
    return {"files": short(diff.files, 4000), "patch": patch, "notes": diff.notes}


async def cancel_job(job_id: JobId, context: Context) -> Result:
    """Stop a job and its commands, and run its `finally` steps. Files stay as they are."""
    cancelling = asyncio.shield(api.cancel_run_async(job_id, detach=True))
    return _job_result(await _with_progress(context, cancelling, lambda: "cancelling"))


async def finish_job(
    job_id: JobId,
    step: Annotated[
        str | None, Field(description="The loop's id or path, if not the outermost running one.")
    ] = None,
) -> Result:
    """End a job's climb or counting loop early: a climb's best result is merged, and the flow
    continues. A stopped job is resumed in the background, and its commands then run even if the
    budget is used up, so call this only if your user asks. It does not answer a gate."""
    run = await asyncio.shield(api.finish_run_async(job_id, step or None, detach=True))
    return {"job_id": run.run_id, "status": run.status}


async def resume_job(
    job_id: JobId,
    force: Annotated[
        bool, Field(description="Continue even if the flow's definition has changed.")
    ] = False,
    from_step: Annotated[
        str | None,
        Field(description="Redo this step and all after it, and rewind their changes to files."),
    ] = None,
    more: Annotated[
        int | None,
        Field(description="More rounds for its last climb, even if the job has completed."),
    ] = None,
) -> Result:
    """Continue a failed, interrupted or cancelled job in the background, without repeating
    finished work. Prefer it to launching the flow again. It does not answer a gate."""
    resuming = api.resume_run_async(
        job_id, detach=True, force=force, from_step=from_step or None, more=more
    )
    run = await asyncio.shield(resuming)
    return {"job_id": run.run_id, "status": run.status}


async def say_to_job(
    job_id: JobId,
    text: Annotated[str, Field(description="What your user wants the job's agents to know.")],
    step: Annotated[
        str | None,
        Field(description="Only for this agent step, or those inside it: an id or path."),
    ] = None,
) -> Result:
    """Pass your user's guidance to a job's agents: running ones get it at their next model call,
    or else the next one does, also after resume_job. It answers no gate and no agent's question."""
    run = await asyncio.to_thread(api.get_run, job_id)
    for gate in run.gates if run.status in ("running", "waiting", "interrupted") else ():
        if not step or paths.is_under(gate.path, step):
            raise UsageError(
                f"nothing was sent: the job waits at {gate.path}, which only a person may answer. "
                "job_status gives its prompt, and the command for your user to run."
            )
    run = await asyncio.shield(api.say_async(run.run_id, text, step or None, answers=False))
    return {"job_id": run.run_id, "status": run.status}


async def validate_flow(flow: Flow) -> Result:
    """Check a flow without running it. Gives every problem as file:line: message, and the flow's
    knobs with their types and defaults."""
    return _validity(await asyncio.to_thread(api.describe_flow, flow))


async def test_flow(
    flow: Flow,
    context: Context,
    script: Annotated[
        str | None, Field(description="The path of a script other than the flow's script.yaml.")
    ] = None,
) -> Result:
    """Run a flow in a scratch copy, with its model's replies taken from its script.yaml, and check
    what that expects. It needs no key and costs nothing, but the flow's commands really run."""
    checking = testing.check_flow_async(flow, script=script or None)
    try:
        run = await _with_progress(context, checking, lambda: "testing")
    except testing.FlowTestFailed as failed:
        kept = {"kept_in": str(failed.scratch)} if failed.scratch else {}
        return {"passed": False, "problems": short(failed.problems, 6000), **kept}
    seen = {"outputs": short(run.outputs, 3000)}
    return {"passed": True, **seen, "warnings": short(run.warnings, 1000)}


async def _with_progress(context: Context, work: Awaitable[T], status: Callable[[], str]) -> T:
    # As a separate task it is cancelled only once, so it can still await its clean-up.
    task, reported = asyncio.ensure_future(work), None
    try:
        for poll in count():
            if task.done():
                break
            if (latest := status()) != reported or poll % _POLLS_PER_HEARTBEAT == 0:
                await context.report_progress(poll * _POLL_SECONDS, message=latest or None)
                reported = latest
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        return task.result()
    finally:
        task.cancel()


def short(value: Any, room: int) -> Any:
    """`value` in about `room` characters of JSON, with a mark wherever something was cut."""
    for characters, entries in _CUTS:
        cut = _cut(value, characters, entries, depth=8)
        if len(text := json.dumps(cut, ensure_ascii=False)) <= room:
            return cut
    return head_and_tail(text, room)


def _cut(value: Any, characters: int, entries: int, depth: int) -> Any:
    if isinstance(value, str):
        return head_and_tail(value, characters)
    if not isinstance(value, (Mapping, list, tuple)) or not value:
        return plain(value)
    if not depth:
        entries = 0
    more = f"[... cut: {len(value) - entries:,} more ...]" if len(value) > entries else None
    if isinstance(value, Mapping):
        pairs = islice(values.entries(value), entries)
        kept = {str(key): _cut(item, characters, entries, depth - 1) for key, item in pairs}
        return kept | ({"...": more} if more else {})
    items = [_cut(item, characters, entries, depth - 1) for item in value[:entries]]
    return [*items, more] if more else items


def _flow_list(found: list[api.FlowInfo]) -> Result:
    rows = [
        _without_empty(
            name=flow.name,
            description=head_and_tail(flow.description, 200),
            required=[knob.name for knob in flow.knobs if knob.required][:20],
            knobs=[knob.name for knob in flow.knobs if not knob.required][:20],
            error=head_and_tail(flow.errors[0], 200) if flow.errors else None,
        )
        for flow in found[:_MOST_FLOWS]
    ]
    return _without_empty(flows=rows, more=short([flow.name for flow in found[_MOST_FLOWS:]], 3000))


def _validity(flow: api.FlowInfo) -> Result:
    knobs = [_without_empty(**to_builtins(knob)) for knob in flow.knobs]
    return _without_empty(
        valid=not flow.errors,
        path=flow.path,
        errors=short(flow.errors, 6000),
        warnings=short(flow.warnings, 2000),
        knobs=short(knobs, 6000),
    )


def _job_result(run: api.RunResult) -> Result:
    usage, is_over = run.usage, run.status in ("completed", "failed", "cancelled")
    gates = [] if is_over else [_gate(run.run_id, gate) for gate in run.gates[:5]]
    stored = run.as_json()  # so that only the output that is shown is read
    shared, outputs = stored["shared"], stored["outputs"]
    store = {name: v for name, v in shared.items() if name not in _ENGINE_NAMES}
    results = store.pop("results", None)
    advice = _AT_A_GATE if gates else _NEXT.get(run.status)
    if run.error and run.error.kind == "budget":
        advice = _BUDGET.format(run.run_id)
    return _without_empty(
        job_id=run.run_id,
        status=run.status,
        position=None if run.status == "completed" else _position(api.find_run(run.run_id)),
        error=run.error and short(run.error.as_json(), 3000),
        gates=gates,
        more_gates=len(run.gates[5:]) if gates and run.gates[5:] else None,
        outputs=short(outputs, 6000),
        store=short(store, 2000),
        # Steps' results are only a fallback, for a flow with no outputs.
        results=None if outputs else short(results, 3000),
        tolerated=short([failure.as_json() for failure in run.tolerated], 1500),
        warnings=short(run.warnings, 1000),
        usage={"tokens": usage.tokens, "cost_usd": usage.cost_usd},
        workspace=short(shared.get("workspace"), 500),
        next=advice,
    )


def _position(folder: RunFolder) -> str:
    info = read_info(folder)
    return info.position if info else ""


def _gate(run_id: str, gate: OpenGate) -> Result:
    path, prompt = gate.path, head_and_tail(gate.prompt, 3000)
    if isinstance(gate, OpenQuestion):
        return {"asked_by": gate.step, "prompt": prompt, "answer": gate.command}
    return {
        "gate": path,
        "prompt": prompt,
        "approve": shlex.join(["saage", "approve", run_id, path]),
        "reject": shlex.join(["saage", "reject", run_id, path, "--note", "WHY"]),
    }


def _log_end(folder: RunFolder, step: str | None, lines: int) -> Result:
    log, tail, size = RunLog(folder, step), "", 0
    for piece in LogText().lines(log.read()):
        tail, size = (tail + piece.text)[-_LOG_CHARACTERS:], size + len(piece.text)
    log.require_step()
    tail = "".join(tail.splitlines(keepends=True)[-lines:])
    whole = shlex.join(["saage", "logs", folder.id, *filter(None, [step])])
    result = {"job_id": folder.id, "log": tail}
    if size > len(tail):
        result["cut"] = f"{size - len(tail):,} earlier characters; `{whole}` prints all"
    return result


def _without_empty(**fields: Any) -> Result:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
