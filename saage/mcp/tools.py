"""The tools. Each docstring is what the agent reads. A job is a run in a process of its own."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Annotated, Any, TypeVar

from mcp.server.mcpserver import Context
from pydantic import Field

from saage import api, testing
from saage.api.flows import typed_values
from saage.mcp import results
from saage.mcp.results import Result

T = TypeVar("T")

Flow = Annotated[str, Field(description="A name from list_flows, or a flow's absolute path.")]
JobId = Annotated[str, Field(description="As launch_flow gave it, or any run's id.")]

_LOOK_SECONDS = 0.5
_LOOKS_TO_A_HEARTBEAT = 20  # clients end a call that stays silent


async def list_flows() -> Result:
    """List the flows that can be launched by name: the project's, the user's and the built-in
    ones. validate_flow gives a flow's knobs in full."""
    return {"folder": os.getcwd()} | results.flows(await asyncio.to_thread(api.list_flows))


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
    change files, so launch only what your user asked for. It goes on if you disconnect. Then ask
    your user whether to wait for it; if so, call wait_for_job once. Do not poll."""
    knobs = typed_values(await asyncio.to_thread(api.describe_flow, flow), overrides or {})
    launching = api.launch_flow_async(flow, knobs=knobs, workspace=workspace or None)
    return {"job_id": await asyncio.shield(launching)}


async def wait_for_job(job_id: JobId, context: Context) -> Result:
    """Block until the job ends or reaches a gate, and get its result. This can take hours and
    costs no tokens, so ask your user first, then call it once, in place of polling job_status. If
    the call is cut off, the job goes on: call it again. Only a person can answer a gate."""
    folder = api.find_run(job_id)
    waiting = api.wait_for_run_async(folder.id)
    return results.job(await _with_progress(context, waiting, lambda: results.position(folder)))


async def job_status(job_id: JobId) -> Result:
    """One look at a job, for when your user asks how it is going. Never call this in a loop:
    wait_for_job does the waiting."""
    return results.job(await asyncio.to_thread(api.get_run, job_id))


async def job_logs(
    job_id: JobId,
    step: Annotated[
        str | None, Field(description="Only this step: an id, or a path such as fix[2]/tests.")
    ] = None,
    lines: Annotated[int, Field(ge=1, description="How many lines, from the end.")] = 60,
) -> Result:
    """The end of a job's log: its steps, what its commands printed and what its agents said, up
    to 12,000 characters. Use it to learn why a step failed, not to watch a job."""
    return await asyncio.to_thread(results.log_end, api.find_run(job_id), step or None, lines)


async def cancel_job(job_id: JobId, context: Context) -> Result:
    """Stop a job and its commands, and run its `finally` steps. Files stay as they are."""
    cancelling = asyncio.shield(api.cancel_run_async(job_id, detach=True))
    return results.job(await _with_progress(context, cancelling, lambda: "cancelling"))


async def resume_job(
    job_id: JobId,
    force: Annotated[
        bool, Field(description="Go on although the flow's definition has changed.")
    ] = False,
    from_step: Annotated[
        str | None, Field(description="Redo this step and all after it. Files are not rewound.")
    ] = None,
) -> Result:
    """Continue a failed, interrupted or cancelled job in the background, without repeating
    finished work. Prefer it to launching the flow anew. It does not answer a gate."""
    resuming = api.resume_run_async(job_id, detach=True, force=force, from_step=from_step or None)
    run = await asyncio.shield(resuming)
    return {"job_id": run.run_id, "status": run.status}


async def validate_flow(flow: Flow) -> Result:
    """Check a flow without running it. Gives every problem as file:line: message, and the flow's
    knobs with their types and defaults."""
    return results.validity(await asyncio.to_thread(api.describe_flow, flow))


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
        return {"passed": False, "problems": results.short(failed.problems, 6000), **kept}
    seen = {"outputs": results.short(run.outputs, 3000)}
    return {"passed": True, **seen, "warnings": results.short(run.warnings, 1000)}


async def _with_progress(context: Context, work: Awaitable[T], news: Callable[[], str]) -> T:
    # A task of its own is cancelled once, so it can still await its own clean-up.
    task, told = asyncio.ensure_future(work), None
    try:
        for look in count():
            if task.done():
                break
            if (latest := news()) != told or look % _LOOKS_TO_A_HEARTBEAT == 0:
                await context.report_progress(look * _LOOK_SECONDS, message=latest or None)
                told = latest
            await asyncio.wait([task], timeout=_LOOK_SECONDS)
        return task.result()
    finally:
        task.cancel()
