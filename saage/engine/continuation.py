"""Chooses the earlier conversation that an agent step continues, and the next message in it."""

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
    """`parts` are the task's paragraphs. `program` is the agent program that runs it, if any."""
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
    can_continue = program == earlier_program and not is_dead_end
    if program or not can_continue:  # a program may have lost its session
        text += _recap(record, None if record is attempt else earlier)
    if not can_continue:
        return Prompt(system, text, worktree=worktree)
    mask = scope.run.masker.text
    if record is attempt:  # it has seen all but the feedback, unless a template changed
        feedback = scope.prompt_notes[-1:]
        parts = [part for part in parts if part in feedback or mask(part) not in earlier.text]
    message = _next_message(scope, record, earlier, system, parts)
    return Prompt(system, text, record.path, message, worktree)


def prompt_in_chat(
    scope: Scope,
    system: str,
    preface: Sequence[str],
    exchanges: Sequence[tuple[str, StepFinished]],
    message: str,
    program: str | None,
) -> Prompt:
    """Continues the latest of the `exchanges` whose conversation is still usable."""
    worktree = _worktree_of(scope)

    def with_recap() -> str:
        past = (f"[user]\n{said}\n\n[you]\n{reply.result or ''}" for said, reply in exchanges)
        recap = head_and_tail("\n\n".join(past), _CHAT_RECAP_CHARS)
        recap = recap and f"The chat so far:\n\n{recap}\n\n[user]"
        return "\n\n".join(filter(None, (*preface, recap, message)))

    for _, record in reversed(exchanges):
        place = scope.effects.of_earlier_step(record.path)
        if not (place and (earlier := prompt_of(place))) or (not program and _is_unusable(record)):
            continue
        with place.read_back():
            if place.at("uses").recorded(USES) != program:
                return Prompt(system, with_recap(), worktree=worktree)
        next_message = _next_message(
            scope, record, earlier, system, [*_undos_since(scope, record), message]
        )
        # A program may have lost its session.
        return Prompt(
            system, with_recap() if program else message, record.path, next_message, worktree
        )
    return Prompt(system, "\n\n".join(filter(None, (*preface, message))), worktree=worktree)


def _undos_since(scope: Scope, reply: StepFinished) -> Iterator[str]:
    """Notes on undos between `reply` and this step's start, so that a resume gets the same."""
    states = scope.effects.recorder.history.steps
    lines = range(states[reply.path].line, states[scope.path].line)
    for each in scope.tracker.snapshots.all if scope.tracker else ():
        if each.cause in _UNDOS and each.line in lines and (files := changed_files(each.edits)):
            yield f"[The user has {_UNDOS[each.cause]} your changes to: {listed(files, 50)}]"


def _is_unusable(reply: StepFinished) -> bool:
    """A refused or oversized message would make all later replies fail too."""
    kind = reply.failure and reply.failure.kind
    return kind == "refused" or (kind == "truncated" and not reply.result)


def _worktree_of(scope: Scope) -> str:
    return str(scope.workspace) if scope.isolation.worktrees else ""


def _next_message(
    scope: Scope, record: StepFinished, earlier: Prompt, system: str, parts: Sequence[str]
) -> str:
    """The next message of the conversation: what has changed since, followed by `parts`."""
    place = Effects(scope.effects.recorder, record.path)
    with place.read_back():
        handed = hand_offs(place)
    if handed:  # we continue the first agent's conversation, which ended at its hand-off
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
    """A summary for an agent that cannot see the earlier conversation."""
    asked = f"\n\nThe earlier task:\n{head_and_tail(earlier.text, _RECAP_CHARS)}" if earlier else ""
    answer = head_and_tail(str(record.result or ""), _RECAP_CHARS)
    return f"{asked}\n\nThe earlier answer:\n{answer}" if answer else asked
