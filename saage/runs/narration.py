"""A run's records as lines for people. Live progress and `saage logs` both read from here."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from saage.runs import effect_kinds, paths
from saage.runs.history import History
from saage.runs.messages import ToolCall, Usage
from saage.runs.records import (
    Effect,
    Intent,
    Notice,
    Progress,
    Record,
    Retired,
    RunEnded,
    RunOpened,
    StepFinished,
    StepStarted,
)
from saage.values import cost, counted, duration, head_and_tail, listed, one_line

Tone = Literal["plain", "good", "bad", "warning", "faint"]

RUN_TONES: dict[str, Tone] = {"completed": "good", "failed": "bad", "running": "plain"}

_SHOWN_CHARS = 4000


class Line(NamedTuple):
    tone: Tone
    text: str
    step: str | None = None  # the step whose output may follow without a new heading


def narrate(record: Record, history: History, logs: Path | None = None) -> Iterator[Line]:
    """`history` must include `record`. With `logs`, output and results are shown too."""
    match record:
        case StepStarted(path=path) if record.id:
            yield Line("plain", f"> {path} ({record.type})", path)
        case StepFinished(path=path) if record.id:
            yield _finished(record, history.steps[path].usage)
        case Progress(iteration=int(number)):
            of = "" if record.total is None else f" of {record.total}"
            yield Line("plain", f"  {record.path}: iteration {number}{of}")
        case Progress():
            yield Line("plain", f"  {record.path}: {counted(record.total or 0, 'item')}")
        case Intent(kind=effect_kinds.QUESTION):
            prompt = effect_kinds.QUESTION.read(record)
            yield Line("warning", f"? {record.step} is waiting: {prompt}")
        case Intent(kind=effect_kinds.COMMAND_LINE, part="") if logs:
            yield from _quoted(f"$ {effect_kinds.COMMAND_LINE.read(record).shown}")
        case Effect(kind=effect_kinds.HEARD):
            for text in history.said.texts(record):
                yield Line("plain", f"  {record.step}: got your message: {one_line(text, 200)}")
        case Effect(kind=effect_kinds.ORDER):
            yield Line("plain", order_line(record, history))
        case Effect():
            yield from _effect(record, _who(record, history), logs)
        case Notice():
            tone: Tone = "warning" if record.warning else "plain"
            yield Line(tone, f"{'warning: ' if record.warning else '  '}{record.text}")
        case Retired() if record.steps:
            yield Line("plain", f"running again: {listed(record.steps)}")
        case RunOpened():
            yield from _heading(record, history)


def ending(run_id: str, record: RunEnded) -> Iterator[Line]:
    place = f" at {record.position}" if record.position else ""
    why = f" ({record.error.kind}): {_first_line(record.error.message)}" if record.error else ""
    status = "is waiting" if record.status == "waiting" else label(record.status, record.tolerated)
    yield Line(RUN_TONES.get(status, "warning"), f"run {run_id} {status}{place}{why}")


def order_line(record: Effect, history: History) -> str:
    """What a loop will do, now that it has this order."""
    order, loop = effect_kinds.ORDER.read(record), record.step
    if order.more:
        return f"{loop} continues for {counted(order.more, 'more round')}"
    if history.steps[loop].started.type != "hill_climb":
        return f"{loop} will finish: it completes the current iteration, and then stops"
    running = (
        "unfinished experiments are dropped" if order.is_stopped else "running experiments end"
    )
    return f"{loop} will finish: {running}, and then the best result is applied"


def label(status: str, tolerated: int) -> str:
    """A run's status for people, so that a run with failures never reads as a full success."""
    return "completed with failures" if status == "completed" and tolerated else status


def spending(usage: Usage) -> str:
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    tokens = f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out"
    return f"{tokens}, {cost(usage.cost_usd)}"


def loop_outcome(metrics: dict[str, object]) -> str:
    """How a loop or a fan-out went; empty for any other step."""
    if isinstance(items := metrics.get("items"), int):
        return counted(items, "item") + (f", {n} failed" if (n := metrics["failures"]) else "")
    if isinstance(iterations := metrics.get("iterations"), int):
        return f"{counted(iterations, 'iteration')}: {metrics.get('exit_reason', 'failed')}"
    return ""


def _heading(record: RunOpened, history: History) -> Iterator[Line]:
    created = history.created
    again = f", resumed at {history.position or 'its start'}" if history.steps else ""
    if created.fork:
        again = f", forked from {created.fork.runs[0]} at {created.fork.place}"
    yield Line("plain", f"flow {created.flow}, run {created.run_id}{again}")
    yield Line("faint", f"  workspace: {record.settings.workspace}")
    for title, names in (("provider", record.models), ("skills", record.skills)):
        if names:
            yield Line("faint", f"  {title}: {listed(names)}")


def _finished(record: StepFinished, usage: Usage | None) -> Line:
    if record.status == "skipped":
        return Line("faint", f"- {record.path} skipped")
    facts = (
        duration(record.seconds),
        loop_outcome(record.metrics),
        record.verdict and f"verdict {record.verdict}",
        usage and usage.tokens and spending(usage),
    )
    facts_text = ", ".join(fact for fact in facts if isinstance(fact, str) and fact)
    if (failure := record.failure) is None:
        return Line("good", f"+ {record.path} ok ({facts_text})")
    own = paths.within(record.path, failure.step)
    why = _first_line(failure.message) if own else f"because {failure.step} failed"
    suffix = "; continuing" if record.tolerated else ""
    if own and failure.kind == "rejected":
        return Line("bad", f"x {record.path}: {why} ({facts_text}){suffix}")
    return Line("bad", f"x {record.path} failed as {failure.kind}: {why} ({facts_text}){suffix}")


def _who(record: Effect, history: History) -> str:
    """The step, and the team member that is running it."""
    effects = history.steps[record.step].effects
    for part in reversed(paths.enclosing(record.part)):
        if found := effects.get(paths.join(part, "speaker")):
            return f"{record.step} ({effect_kinds.SPEAKER.read(found[1]).name})"
    return record.step


def _effect(record: Effect, who: str, logs: Path | None) -> Iterator[Line]:
    match record.kind:
        case effect_kinds.MODEL:
            reply = effect_kinds.MODEL.read(record)
            if logs:
                yield from _quoted(reply.text)
            for call in reply.calls:
                yield Line("plain", f"  {who}: {call_line(call)}", record.step)
        case effect_kinds.TOOL if logs:
            yield from _quoted(effect_kinds.TOOL.read(record))
        case effect_kinds.TOOL if effect_kinds.is_failed_call(record):
            first_line = _first_line(effect_kinds.TOOL.read(record))
            yield Line("faint", f"  {who}: {first_line[:200]}")
        case effect_kinds.SPEAKER if "tool[" not in record.part:  # else its call has been shown
            note = one_line(effect_kinds.SPEAKER.read(record).note[:400], 200)
            doing = f"takes over: {note}" if note else "runs the step"
            yield Line("plain", f"  {who}: {doing}", record.step)
        case effect_kinds.OVERFLOW:
            yield Line("plain", f"  {who}: its reply filled the context window, and was dropped")
        case effect_kinds.SUMMARY:
            yield Line("plain", f"  {who}: summarised its conversation to make room")
        case effect_kinds.FOLLOW_UP:
            asked = _first_line(effect_kinds.FOLLOW_UP.read(record).text)
            yield Line("plain", f"  {who}: asked again: {asked[:200]}")
        case effect_kinds.SAID:
            said = effect_kinds.SAID.read(record)
            whom = f" to {said.to.removeprefix('/')}" if said.to else ""
            yield Line("plain", f"you said{whom}: {head_and_tail(said.text, _SHOWN_CHARS)}")
        case effect_kinds.ANSWER if record.part:
            note = effect_kinds.ANSWER.read(record).note
            yield Line("plain", f"  {record.step}: you answered: {one_line(note, 200)}")
        case effect_kinds.ANSWER:
            answer = effect_kinds.ANSWER.read(record)
            if answer.approved:  # a rejection is shown as the step's failure
                note = f": {answer.note}" if answer.note else ""
                yield Line("plain", f"  {who}: approved{note}")
        case effect_kinds.COMMAND if logs and not record.part:
            output = effect_kinds.COMMAND.read(record)
            for stream in (output.stdout, output.stderr):
                yield from _quoted(stream.excerpt(logs, _SHOWN_CHARS))


def call_line(call: ToolCall) -> str:
    first = next(iter(call.arguments.values()), "")
    text = first if isinstance(first, str) else json.dumps(first)
    return f"{call.name}({one_line(text[:200], 100)})"


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _quoted(text: str) -> Iterator[Line]:
    for line in head_and_tail(text, _SHOWN_CHARS).splitlines():
        yield Line("faint", f"    | {line}")
