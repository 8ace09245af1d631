"""The commands that drive a run in this process: run, resume, finish, fork, approve and say."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import click

from saage import api
from saage.api.runs import remote_progress
from saage.cli import output
from saage.cli.options import (
    complete_flow,
    complete_run_id,
    force_option,
    json_option,
    mode_option,
    model_options,
    new_knobs,
    optional_run_argument,
    resume_options,
    run_argument,
    start_knobs,
    together,
)
from saage.cli.output import print_json, until_pipe_closes
from saage.cli.progress import Progress
from saage.cli.summary import stopped_climbs, summary
from saage.engine.local_runs import read_result
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.narration import order_line
from saage.runs.result import OpenMessage, RunResult
from saage.spec.catalog import WORKFLOW_FILE
from saage.values import printable

_EXIT_CODES = {"completed": 0, "running": 0, "waiting": 3}


_display_options = together(
    json_option("Print the result as one JSON object."),
    click.option("-v", "--verbose", is_flag=True, help="Also show output and results."),
    click.option("-q", "--quiet", is_flag=True, help="Show only what went wrong."),
)


@click.command()
@click.argument("flow", shell_complete=complete_flow)
@click.argument("prompt", required=False)
@start_knobs
@click.option("--workspace", metavar="DIR", help="Where tools and commands run.")
@click.option("--venv", metavar="DIR", help="The virtualenv to put on PATH.")
@model_options
@mode_option
@click.option("--run-id", metavar="ID", help="Name the run.")
@click.option("--worktree", is_flag=True, help="Work on a copy; merge it with `saage apply`.")
@click.option("--detach", is_flag=True, help="Run in the background, and print the run's id.")
@_display_options
def run(flow: str, prompt: str | None, detach: bool, **options: Any) -> None:
    """Run FLOW (a file, a folder or a name). PROMPT sets the knob `prompt`.

    \b
    Example:
      saage run flows/story_writer --provider scripted --set iterations=2
    """
    options["knobs"] = {} if prompt is None else {"prompt": prompt}
    if not detach:
        _drive(partial(api.run_flow, flow), **options)
        return
    as_json, quiet, _ = options.pop("as_json"), options.pop("quiet"), options.pop("verbose")
    run_id = api.launch_flow(flow, **options)
    if not quiet:
        click.echo(f"Started. Follow it with: saage logs -f {run_id}", err=True)
    if as_json:
        print_json(api.get_run(run_id).as_json())
    else:
        click.echo(run_id)


@click.command()
@optional_run_argument
@resume_options
@model_options
@click.option("--detach", is_flag=True, help="Continue in the background.")
@_display_options
def resume(run_id: str | None, **options: Any) -> None:
    """Continue RUN where it stopped. RUN defaults to the latest stopped, unfinished run.

    \b
    Example:
      saage resume 3fa9 --budget usd=10
    """
    _continue(run_id, partial(api.resume_run, run_id), **options)


@click.command()
@run_argument
@click.argument("step", required=False)
@force_option
@new_knobs
@model_options
@click.option("--detach", is_flag=True, help="Continue in the background.")
@_display_options
def finish(run_id: str, step: str | None, **options: Any) -> None:
    """End RUN's climb or counting loop early. The steps after it then run.

    STEP names the loop. A stopped run is resumed, and its commands run even if its budget is
    used up.

    \b
    Example:
      saage finish 3fa9
    """
    remote_progress.set(output.say)
    if api.get_run(run_id).status != "running" and not options["detach"]:
        _continue(run_id, partial(api.finish_run, run_id, step), **options)
        return
    as_json, quiet, _ = options.pop("as_json"), options.pop("quiet"), options.pop("verbose")
    folder = api.find_run(run_id)
    earlier = History.read(folder).orders
    options["detach"] = True  # in case it has just stopped
    result = api.finish_run(run_id, step, **options)
    if not quiet:
        history = History.read(folder)
        for order in history.orders[len(earlier) :]:
            click.echo(order_line(order, history), err=True)
        is_on = result.status in ("running", "completed")
        then = "Follow it: saage logs -f" if is_on else "It has stopped. Continue it: saage resume"
        click.echo(f"{then} {folder.id}", err=True)
    if as_json:
        print_json(result.as_json())


@click.command()
@click.argument("first", metavar="RUN", shell_complete=complete_run_id)
@click.argument("step")
@new_knobs
@model_options
@click.option("--run-id", metavar="ID", help="Name the new run.")
@click.option("--detach", is_flag=True, help="Run in the background.")
@_display_options
def fork(first: str, step: str, **options: Any) -> None:
    """Start a new run from just before a STEP or turn of RUN.

    The new run works in a worktree, with the files as they were. Earlier steps are not run again.

    \b
    Example:
      saage fork 3fa9 'fix[2]/implement/turn[7]' --model opus
    """
    _drive(partial(api.fork_run, first, step), **options)


def _answer_command(name: str, approved: bool, example: str) -> click.Command:
    @click.command(
        name,
        help=f"{name.title()} the gate that RUN waits at, and continue the run.\n\n"
        f"\b\nExample:\n  saage {name} 3fa9 --note '{example}'",
    )
    @run_argument
    @click.argument("gate", required=False)
    @click.option("--note", default="", metavar="TEXT", help="Saved as the gate's result.")
    @force_option
    @_display_options
    def command(run_id: str, gate: str | None, note: str, **options: Any) -> None:
        _continue(run_id, partial(api.answer_gate, run_id, approved, gate, note), **options)

    return command


approve = _answer_command("approve", True, "looks right")
reject = _answer_command("reject", False, "use the staging bucket")


@click.command()
@run_argument
@click.argument("text")
@click.option("--to", metavar="STEP", help="Only for this agent step, or those inside this step.")
@click.option("--from", "from_step", metavar="STEP", help="Also redo this step and all after it.")
@force_option
@_display_options
def say(run_id: str, text: str, to: str | None, **options: Any) -> None:
    """Send a message to RUN's agents. If none is running, the next one gets it.

    If an agent has asked a question, or the run is a chat, TEXT answers it and the run continues.

    \b
    Example:
      saage say 3fa9 'Leave the public API as it is' --to implement
    """
    from saage.engine.steering import chat_for, question_for

    if (folder := api.find_run(run_id)).is_remote:
        before, is_for_chat = api.get_run(run_id), False
    else:
        history = History.read(folder)
        before, is_for_chat = RunResult.of(history), bool(chat_for(history, to))
    waiting = [] if before.status == "cancelled" else before.gates
    if options["from_step"] is not None or is_for_chat or question_for(waiting, to):
        _continue(run_id, partial(api.say, run_id, text, to), **options)
        return
    result = api.say(run_id, text, to, answers=False)
    if not options["quiet"]:
        click.echo(_when_it_arrives(result), err=True)
    if options["as_json"]:
        print_json(result.as_json())


def _when_it_arrives(result: RunResult) -> str:
    run = result.run_id
    if result.status in ("running", "completed"):
        return f"Sent. See which agent gets it: saage logs -f {run}"
    if result.status == "waiting":
        return f"Kept for the next agent. The run still waits for an answer: saage report {run}"
    return f"Kept for the next agent. Continue the run: saage resume {run}"


def _continue(run_id: str | None, action: Callable[..., RunResult], **options: Any) -> None:
    if run_id is not None and (folder := api.find_run(run_id)).is_remote:
        _follow(folder, action, **options)
    else:
        _drive(action, **options)


def _follow(
    folder: RunFolder,
    action: Callable[..., RunResult],
    as_json: bool,
    verbose: bool,
    quiet: bool,
    detach: bool = False,
    **options: Any,
) -> None:
    """A remote run sends no events to this process, so its log is shown in their place."""
    from saage.cli.remote import showing_progress

    remote_progress.set(output.say)
    with showing_progress(folder.id, follow=not detach):
        action(detach=True, **options)
    result = api.get_run(folder.id) if as_json else read_result(folder)
    if as_json:
        print_json(result.as_json())
    if not detach:
        for line in stopped_climbs(folder):
            output.say(line)
        sys.exit({"completed": 0, "waiting": 3}.get(result.status, 1))


def _drive(
    action: Callable[..., RunResult], as_json: bool, verbose: bool, quiet: bool, **options: Any
) -> None:
    progress = Progress(verbose=verbose, quiet=quiet)
    try:
        with progress:
            result = action(
                on_open=progress.open, on_event=progress.show, person=progress.person, **options
            )
        code = _EXIT_CODES.get(result.status, 1)
    except api.Interrupted as interrupt:
        if progress.history is None:
            raise
        result, code = RunResult.of(progress.history), 128 + interrupt.signal_number
    # The answer of a WORKFLOW.md or a chat is its main output, so print it in full to stdout.
    answer = None if as_json else _answer(result, progress.history)
    if not (as_json or progress.person or progress.history is None):  # a person has seen it
        answer = next((g.prompt for g in result.gates if isinstance(g, OpenMessage)), answer)
    shown = result if answer is None else replace(result, outputs={})
    progress.finish(summary(shown, progress.history, brief=quiet))
    if as_json:
        print_json(result.as_json())
    elif answer is not None:
        with until_pipe_closes():
            click.echo(printable(answer))
    sys.exit(code)


def _answer(result: RunResult, history: History | None) -> str | None:
    path = (history and history.created.flow_path) or ""
    return result.outputs.get("answer") if os.path.basename(path) == WORKFLOW_FILE else None
