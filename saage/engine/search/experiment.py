"""Runs one experiment from any commit: propose a change in a worktree, and score it.

Nothing here knows which experiment is the best, or which to run next: that is policy.py.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from functools import partial
from statistics import mean
from typing import Any, NamedTuple, TypedDict

from msgspec.structs import replace

from saage.engine import verdicts
from saage.engine.node import Body
from saage.engine.outcome import Outcome, StepFailed
from saage.engine.protect import marked, stop_leftovers
from saage.engine.scope import Scope
from saage.engine.store import Store
from saage.engine.worktrees.merge_target import COMMIT, MergeTarget, once, worktree_name
from saage.errors import FailureKind, StepError
from saage.runs import effect_kinds
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.records import StepFinished
from saage.shell.leftovers import mark_of
from saage.values import listed
from saage.workspace.protect import ProtectedFiles, updated
from saage.workspace.protection import Protection, at_work
from saage.workspace.worktree import Worktree

_SUMMARY_CHARS = 400

_SUMMARY, _TIDIED = Kind("proposal", str), Kind("tidy", int)
_SAVED: Kind[list[Any]] = Kind("saved_trial", list)  # the commit, the files kept and those dropped
_RESTORED: Kind[list[str]] = Kind("restored", list)


class Setup(NamedTuple):
    """What all the experiments of a climb have in common."""

    target: MergeTarget
    propose: Body
    evaluate: Body
    metric: str
    repeats: int
    protect: list[str]
    keep: Sequence[str]
    links: dict[str, str]
    evaluation_edits: bool  # so the files that it adds belong to the candidate


class Trial(TypedDict):
    """What became of one candidate, or of the baseline."""

    worktree: str
    commit: str
    summary: str
    scores: list[float]
    reason: str  # why it was discarded; empty if it was not
    tainted: bool  # it changed protected files that other candidates share
    kept: list[str]
    dropped: list[str]
    writes: dict[str, Any]
    inner: dict[str, str]  # step id: path


class _Discarded(Exception):
    def __init__(self, kind: FailureKind, reason: str, trail: Sequence[StepFinished] = ()) -> None:
        super().__init__(reason)
        self.kind, self.trail = kind, trail


class Experimenter:
    """Runs experiments that start from the commit `base`, in any number and at once.

    The protected files are read once for all of them, and recorded at `shared`.
    """

    def __init__(self, setup: Setup, base: str, shared: Effects) -> None:
        self.setup, self.base, self._shared = setup, base, shared
        self._first_look = asyncio.Lock()

    async def score_base(self, scope: Scope) -> Outcome:
        """Evaluate the commit as it is. The result is its trial."""
        trial = _new_trial(scope, self.base)
        trial["summary"] = "the baseline"
        try:
            inside = await self._enter(scope, trial)
            await self._evaluate(inside, trial, range(1, self.setup.repeats + 1))
        except _Discarded as discarded:
            outcome = verdicts.outcome_of(scope, discarded.trail)
            if outcome.failure:
                return outcome
            outcome.causes = tuple(record.path for record in discarded.trail)
            message = f"the baseline was not scored: {discarded}"
            raise StepFailed(discarded.kind, message, outcome) from None
        return Outcome(result=trial)

    async def run(self, scope: Scope, advice: Sequence[str]) -> Trial:
        """Propose a change, and evaluate it once. Only the proposer is given `advice`."""
        trial = _new_trial(scope, self.base)
        inside = await self._enter(scope, trial)
        try:
            notes = (*scope.prompt_notes, *advice)
            await self._propose(replace(inside, prompt_notes=notes, proposes=True), trial)
            await self._evaluate(inside, trial, [1])
        except _Discarded as discarded:
            trial["reason"] = str(discarded)
        return trial

    async def repeat(self, scope: Scope, first: Trial) -> Trial:
        """Give a trial the rest of its evaluations."""
        trial = first.copy()
        try:
            inside = await self._enter(scope, trial)
            await self._evaluate(inside, trial, range(2, self.setup.repeats + 1))
        except _Discarded as discarded:
            trial["reason"] = str(discarded)
        return trial

    async def _enter(self, scope: Scope, trial: Trial) -> Scope:
        setup = self.setup
        own = replace(scope.layered(), role=None, proposes=False)
        own.restore(trial["writes"], trial["inner"])
        inside = await setup.target.enter(own, self._worktree(trial), self.base, setup.links)
        if setup.protect:  # before any proposer can touch what they all share
            inside = marked(inside, mark_of(self._shared))
            looking = self._protected(inside).snapshot
            async with self._first_look:
                self._before = await once(
                    self._shared.at("protect"), effect_kinds.PROTECTED, looking
                )
        return inside

    async def _propose(self, scope: Scope, trial: Trial) -> None:
        effects, worktree = scope.this_try().at("proposal"), self._worktree(trial)
        trail = await self.setup.propose.run(scope)
        if self.setup.protect and effects.recorded(COMMIT) is None:
            await stop_leftovers(scope)  # what is saved must be what is compared
        trial["commit"] = await once(effects, COMMIT, worktree.save)
        trial["summary"] = await once(
            effects.at("summary"), _SUMMARY, partial(self._summary, scope, trial["commit"])
        )
        _take_writes(trial, scope.store)
        await self._check(effects, scope, trial, trail, "the proposal")
        if trial["commit"] == self.base:
            raise _Discarded("expression", "it changed nothing")

    async def _evaluate(self, scope: Scope, trial: Trial, repeats: Sequence[int]) -> None:
        setup, worktree = self.setup, self._worktree(trial)
        scope = replace(scope, strict=True)
        for repeat in repeats:
            effects = scope.this_try().at(f"evaluation[{repeat}]")
            # What is scored is what would be kept, and not what an earlier step left lying there.
            tidying = scope.effects.at(f"tidy[{repeat}]")
            await once(tidying, _TIDIED, partial(worktree.tidy, trial["commit"], setup.keep))
            store = _without(scope.store, setup.metric, repeat)
            prefix = scope.prefix
            if repeat > 1:
                prefix = scope.segment("repeat", repeat, setup.evaluate.steps[0])
            trail = await setup.evaluate.run(replace(scope, store=store, prefix=prefix))
            await self._check(effects, scope, trial, trail, "the evaluation")
            trial["scores"] = [*trial["scores"], _score(store, setup.metric, trail)]
            _take_writes(trial, store)
            trial["writes"][setup.metric] = average(trial["scores"])
            trial["commit"], trial["kept"], trial["dropped"] = await once(
                effects, _SAVED, partial(self._save, worktree, trial["commit"])
            )

    async def _check(
        self, effects: Effects, scope: Scope, trial: Trial, trail: list[StepFinished], what: str
    ) -> None:
        if self.setup.protect and (changed := await self._restore(effects, scope, trial)):
            trial["tainted"] = any(self._is_shared(scope, trial, path) for path in changed)
            reason = f"{what} changed protected files: {listed(tuple(changed))}"
            raise _Discarded("protected", reason, [r for r in trail if not r.stops])
        if trail[-1].stops and (failure := trail[-1].failure):
            raise _Discarded("exit", f"{what} failed as {failure.kind}: {failure.message}", trail)

    async def _restore(self, effects: Effects, scope: Scope, trial: Trial) -> list[str]:
        """The protected files that have changed since the round began."""
        if (known := effects.at("protect").recorded(_RESTORED)) is not None:
            return known
        await stop_leftovers(scope)
        name = worktree_name(effects.path, scope.start_line)
        aside = self.setup.target.repository.run_folder / "replaced" / name
        in_workspace = Protection.of(self._shared)

        def restore() -> list[str]:
            # What the user has changed in the workspace shows here through a `link`.
            others = in_workspace.changes.others if in_workspace else {}
            linked = {p: state for p, state in others.items() if self._is_shared(scope, trial, p)}
            try:
                return self._protected(scope).restore(updated(self._before, linked), aside)
            except StepError as error:
                return [str(error)]

        async with at_work(effects, None):
            return await once(effects.at("protect"), _RESTORED, restore)

    def _is_shared(self, scope: Scope, trial: Trial, path: str) -> bool:
        folder = (scope.workspace / path).parent.resolve()
        return not folder.is_relative_to(self._worktree(trial).top)

    def _save(self, worktree: Worktree, scored: str) -> list[Any]:
        commit = worktree.save(None if self.setup.evaluation_edits else worktree.files_of(scored))
        return [commit, *worktree.leftovers(self.setup.keep)]

    def _summary(self, scope: Scope, commit: str) -> str:
        """What the proposer said, or else which files it changed."""
        runs = ((record, scope.started(record.path)) for record in scope.store.latest.values())
        agents = [(run, start.clock) for run, start in runs if start and start.type == "agent"]
        # A critic gives a verdict; the proposer is the last one that gave none.
        for record, _ in sorted(agents, key=lambda a: (a[0].verdict is not None, -a[1])):
            if record.path.startswith(scope.prefix) and (said := _said(record.result)):
                return said
        changed = self.setup.target.repository.git.changes(self.base, commit)
        return f"changed {listed(tuple(changed))}" if changed else ""

    def _worktree(self, trial: Trial) -> Worktree:
        return Worktree(self.setup.target.repository, trial["worktree"])

    def _protected(self, scope: Scope) -> ProtectedFiles:
        keep = self._shared.recorder.folder.protected
        return ProtectedFiles(scope.workspace, self.setup.protect, keep)


def average(scores: Sequence[float]) -> float:
    """Scores that agree keep their spelling."""
    return scores[0] if len(set(scores)) == 1 else mean(map(float, scores))


def _new_trial(scope: Scope, base: str) -> Trial:
    return Trial(
        worktree=worktree_name(scope.path, scope.start_line),
        commit=base,
        summary="",
        scores=[],
        reason="",
        tainted=False,
        kept=[],
        dropped=[],
        writes={},
        inner={},
    )


def _take_writes(trial: Trial, store: Store) -> None:
    trial["writes"] = {**trial["writes"], **store.names}
    trial["inner"] = {**trial["inner"], **{i: run.path for i, run in store.latest.items()}}


def _without(store: Store, metric: str, repeat: int) -> Store:
    seen = Store(provided={**store.provided, "repeat": repeat})
    for layer in reversed(list(store.layers())):
        seen.absorb(layer)
    seen.names.pop(metric, None)
    return Store(seen)


def _score(store: Store, metric: str, trail: list[StepFinished]) -> float:
    score = store.names.get(metric)
    if isinstance(score, bool) or not isinstance(score, (int, float)) or not math.isfinite(score):
        found = f"is {str(score)[:80]}" if metric in store.names else "was not set"
        raise _Discarded(
            "no_match", f"{metric} {found}, and a score must be a finite number", trail
        )
    return score


def _said(result: Any) -> str:
    if isinstance(result, dict):
        texts = (value for value in result.values() if isinstance(value, str))
        result = result.get("summary") or "; ".join(texts)
    return " ".join(result.split())[:_SUMMARY_CHARS] if isinstance(result, str) else ""
