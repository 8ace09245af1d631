"""Which earlier conversation an agent step continues, and the message with which it does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from saage.engine.scope import Scope
from saage.engine.team import hand_offs
from saage.harness.loop import prompt_of
from saage.runs.effect_kinds import USES
from saage.runs.effects import Effects
from saage.runs.messages import Prompt
from saage.runs.records import StepFinished
from saage.spec import steps
from saage.values import head_and_tail, listed
from saage.workspace.snapshots import changed_files

_DEAD_ENDS = ("truncated", "refused")  # such a conversation would end the same way again
_RECAP_CHARS = 8000
_CHAT_RECAP_CHARS = 24_000
_UNDOS = {"undo": "undone", "redo": "restored"}
_HANDED_BACK = (
    "The task is yours again, and the files may have changed since you handed it off. "
    "The last to work on it was {}, which answered:\n{}"
)
_MOVED = (
    "You are now working in {}, another copy of the files. Your earlier edits may be missing "
    "there, so check before you rely on them."
)


def prompt_for(
    scope: Scope, step: steps.Agent, system: str, parts: Sequence[str], program: str | None
) -> Prompt:
    """`parts` are the paragraphs of its task. `program` is the agent program that does it."""
    worktree = _worktree_of(scope)
    text = "\n\n".join(parts)
    attempt = None if step.fresh else scope.previous_attempt()
    record = max(filter(None, (attempt, _named(scope, step))), key=lambda r: r.clock, default=None)
    place = record and scope.effects.of_earlier_step(record.path)
    if not (record and place and (earlier := prompt_of(place))):
        return Prompt(system, text, worktree=worktree)
    with place.read_back():
        earlier_program = place.at("uses").recorded(USES)
    is_dead_end = record.failure is not None and record.failure.kind in _DEAD_ENDS
    can_go_on = program == earlier_program and not is_dead_end
    if program or not can_go_on:  # a program may have lost its session
        text += _recap(record, None if record is attempt else earlier)
    if not can_go_on:
        return Prompt(system, text, worktree=worktree)
    mask = scope.run.masker.text
    if record is attempt:  # it has been told all but the feedback, unless a template has changed
        feedback = scope.prompt_notes[-1:]
        parts = [part for part in parts if part in feedback or mask(part) not in earlier.text]
    message = _told(scope, record, earlier, system, parts)
    return Prompt(system, text, record.path, message, worktree)


def prompt_in_chat(
    scope: Scope,
    system: str,
    preface: Sequence[str],
    exchanges: Sequence[tuple[str, StepFinished]],
    message: str,
    program: str | None,
) -> Prompt:
    """It takes up the latest of the `exchanges` that a conversation can go on from."""
    worktree = _worktree_of(scope)

    def afresh() -> str:
        past = (f"[user]\n{said}\n\n[you]\n{reply.result or ''}" for said, reply in exchanges)
        recap = head_and_tail("\n\n".join(past), _CHAT_RECAP_CHARS)
        recap = recap and f"The chat so far:\n\n{recap}\n\n[user]"
        return "\n\n".join(filter(None, (*preface, recap, message)))

    for _, record in reversed(exchanges):
        place = scope.effects.of_earlier_step(record.path)
        if not (place and (earlier := prompt_of(place))) or (not program and _is_spoilt(record)):
            continue
        with place.read_back():
            if place.at("uses").recorded(USES) != program:
                return Prompt(system, afresh(), worktree=worktree)
        told = _told(scope, record, earlier, system, [*_undos_since(scope, record), message])
        # A program may have lost its session.
        return Prompt(system, afresh() if program else message, record.path, told, worktree)
    return Prompt(system, "\n\n".join(filter(None, (*preface, message))), worktree=worktree)


def _undos_since(scope: Scope, reply: StepFinished) -> Iterator[str]:
    """Up to this reply's start, since a resume does not change what it was asked."""
    states = scope.effects.recorder.history.steps
    lines = range(states[reply.path].line, states[scope.path].line)
    for each in scope.tracker.snapshots.all if scope.tracker else ():
        if each.cause in _UNDOS and each.line in lines and (files := changed_files(each.edits)):
            yield f"[The user has {_UNDOS[each.cause]} your changes to: {listed(files, 50)}]"


def _is_spoilt(reply: StepFinished) -> bool:
    """A message that was refused, or was too long to be read, would spoil all later ones too."""
    kind = reply.failure and reply.failure.kind
    return kind == "refused" or (kind == "truncated" and not reply.result)


def _worktree_of(scope: Scope) -> str:
    return str(scope.workspace) if scope.isolation.worktrees else ""


def _told(
    scope: Scope, record: StepFinished, earlier: Prompt, system: str, parts: Sequence[str]
) -> str:
    """The message with which a conversation goes on: `parts`, after what has changed since."""
    place = Effects(scope.effects.recorder, record.path)
    with place.read_back():
        handed = hand_offs(place)
    if handed:  # the conversation that goes on is the first agent's, which ended at its hand-off
        answer = head_and_tail(str(record.result or ""), _RECAP_CHARS)
        parts = [_HANDED_BACK.format(handed[-1][1].name, answer), *parts]
    if system and scope.run.masker.text(system) != earlier.system:
        parts = [f"Your instructions from here on:\n\n{system}", *parts]
    if _worktree_of(scope) != earlier.worktree:
        parts = [_MOVED.format(scope.workspace), *parts]
    return "\n\n".join(parts)


def _named(scope: Scope, step: steps.Agent) -> StepFinished | None:
    record = scope.store.latest_run(step.continues) if step.continues else None
    while record and record.result_of is not None:  # it was skipped, or ran in a worktree
        record = scope.finished(record.result_of)
    return record


def _recap(record: StepFinished, earlier: Prompt | None) -> str:
    """What an agent that cannot see the conversation is told of it."""
    asked = f"\n\nThe earlier task:\n{head_and_tail(earlier.text, _RECAP_CHARS)}" if earlier else ""
    answer = head_and_tail(str(record.result or ""), _RECAP_CHARS)
    return f"{asked}\n\nThe earlier answer:\n{answer}" if answer else asked
