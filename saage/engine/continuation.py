"""Which earlier conversation an agent step continues, and the message with which it does."""

from __future__ import annotations

from collections.abc import Sequence

from saage.engine.scope import Scope
from saage.engine.team import hand_offs
from saage.harness.loop import prompt_of
from saage.runs.effect_kinds import USES
from saage.runs.messages import Prompt
from saage.runs.records import StepFinished
from saage.spec import steps
from saage.values import head_and_tail

_DEAD_ENDS = ("truncated", "refused")  # such a conversation would end the same way again
_RECAP_CHARS = 8000
_HANDED_BACK = (
    "The task is yours again, and the files may have changed since you handed it off. "
    "The last to work on it was {}, which answered:\n{}"
)
_MOVED = (
    "You now work in {}, another copy of the files. Your earlier edits may be missing there, so "
    "look before you rely on them."
)


def prompt_for(
    scope: Scope, step: steps.Agent, system: str, parts: Sequence[str], program: str | None
) -> Prompt:
    """`parts` are the paragraphs of its task. `program` is the agent program that does it."""
    worktree = str(scope.workspace) if scope.isolation.worktrees else ""
    text = "\n\n".join(parts)
    attempt = None if step.fresh else scope.previous_attempt()
    record = max(filter(None, (attempt, _named(scope, step))), key=_ended_at, default=None)
    place = record and scope.effects.of_earlier_step(record.path)
    if not (record and place and (earlier := prompt_of(place))):
        return Prompt(system, text, worktree=worktree)
    with place.read_back():
        earlier_program = place.at("uses").recorded(USES)
        handed = hand_offs(place)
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
    if handed:  # the conversation that goes on is the first agent's, which ended at its hand-off
        answer = head_and_tail(str(record.result or ""), _RECAP_CHARS)
        parts = [_HANDED_BACK.format(handed[-1][1].name, answer), *parts]
    if system and mask(system) != earlier.system:
        parts = [f"Your instructions from here on:\n\n{system}", *parts]
    if worktree != earlier.worktree:
        parts = [_MOVED.format(scope.workspace), *parts]
    return Prompt(system, text, record.path, "\n\n".join(parts), worktree)


def _ended_at(record: StepFinished) -> float:
    return record.clock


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
