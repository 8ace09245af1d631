"""`gate`: wait for a person's yes or no."""

from __future__ import annotations

import shlex
from functools import partial

from saage.engine.answers import answer_at
from saage.engine.node import StepNode
from saage.engine.outcome import Outcome, StepFailed
from saage.engine.scope import Scope
from saage.errors import StepError
from saage.runs import effect_kinds, paths
from saage.runs.inbox import answer_to
from saage.runs.records import Notice
from saage.spec import steps
from saage.values import listed


class Node(StepNode[steps.Gate, str]):
    never_tolerated = True

    def render(self, scope: Scope) -> str:
        return scope.render(self.step.prompt)

    async def perform(self, scope: Scope, prompt: str) -> Outcome:
        effects, decide = scope.effects, getattr(scope.run.hooks.person, "decide", None)
        if effects.effect is None:
            await _ask(scope, prompt)
        answer = await answer_at(scope, effects, prompt, decide and partial(decide, effects.path))
        if answer is None:
            raise StepError(
                "rejected", "nobody answered, and the flow cannot wait because it is stopping"
            )
        result = {"approved": answer.approved, "note": answer.note}
        if answer.approved:
            return Outcome(result=result, passes=True)
        message = f"it was rejected: {answer.note}" if answer.note else "it was rejected"
        raise StepFailed("rejected", message, Outcome(result=result, verdict="fail"))


async def _ask(scope: Scope, prompt: str) -> None:
    """Record the question. Ask again only if a resume changed what rejecting does."""
    effects, sentence = scope.effects, scope.rejection.sentence
    if effects.intent(effect_kinds.QUESTION) is not None:
        asked = await effects.question(prompt)
        if asked.if_rejected in ("", sentence) or answer_to(asked) in effects.recorder.inbox:
            return
        effects.abandon()
    facts = {"if_rejected": sentence, "has_changes": await _show_changes(scope)}
    await effects.intend(effect_kinds.QUESTION, prompt, **facts)


async def _show_changes(scope: Scope) -> bool:
    """List the files changed so far, and return whether there are any."""
    command = ["saage", "diff", scope.run.run_id]
    if scope.isolation.worktrees:
        changed = await _changes_in_worktree(scope)
        command.append(scope.path)
    else:
        changed = scope.tracker.files_changed_by(paths.ROOT) if scope.tracker else {}
    if changed:
        names = listed(f"{path} ({word})" for path, word in changed.items())
        text = f"changed so far: {names}. See the changes with: {shlex.join(command)}"
        scope.effects.recorder.append(Notice(path=scope.path, text=text, warning=False))
    return bool(changed)


async def _changes_in_worktree(scope: Scope) -> dict[str, str]:
    """Commit the worktree's current files, and record the commit for the reviewer."""
    from saage.engine.worktrees.merge_target import MergeTarget, in_thread
    from saage.workspace.gate_changes import COMMITS, PART, Commits

    worktree, effects = scope.isolation.worktrees[0], scope.effects.at(PART)
    new = await (await MergeTarget.of(scope)).snapshot(effects.at("files"), {})
    old = effects.remember(COMMITS, Commits(worktree.since or worktree.state.base, new)).old
    changes = await in_thread(effects, partial(worktree.repository.changes, old, new))
    return {
        path: "added" if not change.old else "changed" if change.new else "deleted"
        for path, change in changes.items()
    }
