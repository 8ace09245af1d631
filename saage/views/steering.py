"""The controls that a run currently offers, and the status of the messages sent to it."""

from __future__ import annotations

from contextlib import suppress

import msgspec
from msgspec import Struct

from saage.errors import UsageError
from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.fork_point import can_start_at
from saage.runs.history import History
from saage.runs.inbox import Said
from saage.runs.loop_orders import last_climb, loops_to_finish
from saage.runs.records import Retired, RunStatus
from saage.views.graph import Node
from saage.views.report import Report, StepDetail


class Message(Struct, frozen=True):
    """A message that a user has sent to the run's agents."""

    text: str | None  # None until an engine has taken it in, and masked its secrets
    to: str
    heard: dict[str, float]  # by step: when it got the message. Empty while the message waits.


class LoopControls(Struct, frozen=True):
    """The paths of the loops that can be finished, are finishing, or can be extended."""

    finishable: tuple[str, ...] = ()
    finishing: tuple[str, ...] = ()
    extendable: str | None = None  # the climb that more rounds would go to


def messages(report: Report, folder: RunFolder) -> list[Message]:
    """Oldest first."""
    said, found = report.history.said, []
    for id_, state in said.items():
        heard = {step: at for step, at in report.heard[id_].items() if step in state.heard_by}
        found.append(Message(state.message.text, state.message.to, heard))
    for id_ in folder.inbox.queued():
        with suppress(msgspec.DecodeError):
            if id_ not in said and isinstance(queued := folder.inbox.read_queued(id_), Said):
                found.append(Message(None, queued.to, {}))
    return found


def has_agent_to_come(nodes: list[Node], may_repeat: bool = False) -> bool:
    """Whether an agent is running, or may yet be."""
    return any(
        node.type == "agent" or has_agent_to_come(node.inside, may_repeat or bool(node.passes))
        for node in nodes
        if may_repeat or node.status not in ("ok", "skipped")
    )


def listens(history: History, step: StepDetail) -> bool:
    """Whether a message to this step alone can still reach it."""
    return step.type == "agent" and history.is_open(step.path)


def loop_controls(history: History, status: RunStatus) -> LoopControls:
    failed = (p for p, state in history.steps.items() if state.finished and state.finished.stops)
    reopened = Retired(reopened=tuple(failed) if status == "failed" else ())
    loops: tuple[str, ...] = ()
    with suppress(UsageError):  # it has none
        loops = loops_to_finish(history, "", reopened)
    orders = {order.step: effect_kinds.ORDER.read(order) for order in history.orders}
    finishing = tuple(loop for loop in loops if loop in orders and not orders[loop].more)
    return LoopControls(
        finishable=tuple(loop for loop in loops if loop not in finishing),
        finishing=finishing,
        extendable=None if status == "running" else last_climb(history),
    )


def fork_places(report: Report, folder: RunFolder, step: StepDetail) -> list[str]:
    """The step, and then those of its turns at which a fork can start. Empty if none can."""
    history = report.history
    has_its_files = (
        folder.snapshots.exists() or history.last_action_on < history.steps[step.path].line
    )
    if folder.is_remote or not has_its_files or not can_start_at(history, step.path):
        return []
    turns = [
        e.part for e in step.entries if e.kind == "reply" and not e.depth and "turn[" in e.part
    ]
    is_whole = step.path in report.programs or (step.failure and step.failure.kind == "protected")
    later = [] if is_whole else [paths.join(step.path, turn) for turn in dict.fromkeys(turns)]
    return [step.path, *(place for place in later if can_start_at(history, place))]
