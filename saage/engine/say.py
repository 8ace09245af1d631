"""`saage say` for a run on this machine: an answer to an agent's question, or else guidance."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence

from saage.engine.local_runs import read_result, resume_run, send_answer
from saage.engine.open_run import load_again
from saage.engine.options import Resume
from saage.engine.run_context import Hooks
from saage.errors import UsageError, did_you_mean
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.inbox import Answer
from saage.runs.result import OpenGate, OpenQuestion, RunResult, open_gates
from saage.spec import steps
from saage.spec.flow import Flow


async def say(
    folder: RunFolder,
    text: str,
    to: str | None,
    resume: Resume,
    hooks: Hooks,
    *,
    answers: bool = True,
    detach: bool = False,
) -> RunResult:
    """Only an answer, or a step to redo from, continues a run that has stopped."""
    history, redoes = History.read(folder), resume.from_step is not None
    if named := history.question_with_id(to):
        to = named.path
    is_cancelled = history.ended is not None and history.ended.status == "cancelled"
    waiting = open_gates(history) if answers and not (redoes or is_cancelled) else []
    if question := question_for(waiting, to):
        asked = history.intents[question.path]
        return await send_answer(folder, asked, Answer(True, text), resume, hooks, detach=detach)
    if to is not None:
        _check_target(folder, history, to, resume, hooks)
    id_ = folder.inbox.queue(text, to or "")
    try:
        if redoes:
            return await resume_run(folder, resume, hooks, detach=detach)
        # Only now, since the run may have completed meanwhile.
        result = read_result(folder)
        if result.status == "completed" and id_ in folder.inbox.queued():
            raise UsageError(
                f"run {folder.id} has completed, so no agent would get the message.",
                cli=f" To redo a part of it with the message, add --from STEP{_such_as(history)}.",
            )
    except UsageError:
        folder.inbox.dequeue(id_)  # a message that was refused must not act later
        raise
    return result


def question_for(gates: Sequence[OpenGate], to: str | None) -> OpenQuestion | None:
    """The question that a message to `to` answers, if there is one."""
    questions = [gate for gate in gates if isinstance(gate, OpenQuestion)]
    fitting = [q for q in questions if to in (q.path, q.step)]
    fitting = fitting or [q for q in questions if to is None or paths.is_under(q.step, to)]
    if len(fitting) > 1:
        is_apart = len({q.step for q in fitting}) == len(fitting)
        names = ", ".join(shlex.quote(q.step if is_apart else q.path) for q in fitting)
        raise UsageError(
            "several agents are waiting for an answer; ",
            cli=f"name one with --to: {names}",
            web=f"say which one it is for: {names}",
            field="to",
        )
    return fitting[0] if fitting else None


def _such_as(history: History) -> str:
    agents = [path for path, state in history.steps.items() if state.started.type == "agent"]
    return f", such as --from {shlex.quote(agents[-1])}" if agents else ""


def _check_target(
    folder: RunFolder, history: History, to: str, resume: Resume, hooks: Hooks
) -> None:
    begun = (path for path, state in history.steps.items() if state.started.type == "agent")
    if any(paths.is_under(path, to) for path in begun):
        return
    try:
        flow = load_again(folder, history, resume, hooks)
    except UsageError:
        return  # it may need a Python caller's tools; a message that nobody gets is reported
    agents = list(_agents(flow, (*flow.spec.workflow, *flow.spec.cleanup), paths.ROOT))
    if not any(paths.is_under(path, re.sub(r"\[\d+\]", "", to)) for path in agents):
        ids = list(dict.fromkeys(id_ for path in agents for id_ in path.split("/")))
        others = f"; there are: {', '.join(ids[:20])}" if ids else ""
        hint = did_you_mean(to, (*ids, *agents)) or others
        raise UsageError(f"flow {flow.name} has no agent step at or inside '{to}'{hint}")


def _agents(flow: Flow, body: Sequence[steps.Step], prefix: str) -> Iterator[str]:
    """The paths of the agent steps, without the numbers of passes and items."""
    for step in body:
        path = paths.join(prefix, step.id)
        if isinstance(step, steps.Agent):
            yield path
        if isinstance(step, steps.SubFlow):
            inner = flow.subflows[step.flow]
            yield from _agents(inner, (*inner.spec.workflow, *inner.spec.cleanup), path)
        yield from _agents(flow, tuple(step.children()), path)
