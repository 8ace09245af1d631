"""One round of a climb: its candidates, each in a worktree, and which of them is kept."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from saage.engine import verdicts
from saage.engine.branches import run_branches
from saage.engine.node import Body, fail
from saage.engine.parts import result_of_part
from saage.engine.protect import protecting
from saage.engine.scope import Scope
from saage.engine.search import prompts
from saage.engine.search.noise import Judge
from saage.engine.search.trials import Trial, apply, average, new_trial, take_writes
from saage.engine.store import Store
from saage.engine.worktrees.site import Site, once, worktree_name
from saage.errors import FailureKind, StepError
from saage.runs.effects import Effects
from saage.runs.narration import listed
from saage.runs.records import StepFinished
from saage.workspace import protect
from saage.workspace.worktree import Worktree

_SUMMARY_CHARS = 400


class Setup(NamedTuple):
    site: Site
    propose: Body
    evaluate: Body
    metric: str
    sign: int  # 1 if a higher score is a better one, and else -1
    repeats: int
    candidates: int
    protect: list[str]
    keep: Sequence[str]
    links: dict[str, str]
    evaluation_edits: bool  # so the files that it adds belong to the candidate

    def signed(self, trial: Trial) -> list[float]:
        return [self.sign * float(score) for score in trial["scores"]]


class _Discarded(Exception):
    def __init__(self, kind: FailureKind, reason: str, trail: Sequence[StepFinished] = ()) -> None:
        super().__init__(reason)
        self.kind, self.trail = kind, trail


@dataclass
class Round:
    setup: Setup
    scope: Scope  # that of the round's own part
    number: int
    base: str

    def __post_init__(self) -> None:
        self._first_look = asyncio.Lock()

    async def baseline(self) -> None:
        """Leaves its trial as the result of the round, or fails the round."""
        scope, trial = self.scope, new_trial(self.scope, self.base)
        trial["summary"] = "the baseline"
        try:
            inside = await self._enter(scope, trial)
            await self._evaluate(inside, trial, range(1, self.setup.repeats + 1))
            scope.outcome.result = trial
        except _Discarded as discarded:
            verdicts.conclude(scope, discarded.trail)
            if not scope.outcome.failure:
                fail(scope, discarded.kind, f"the baseline was not scored: {discarded}")
                scope.outcome.causes = tuple(record.path for record in discarded.trail)

    async def play(self, judge: Judge, told: str) -> tuple[list[Trial], Judge]:
        """The round's trials, all but the winner with a reason, and the judge after them."""
        trials: list[Trial] = []
        after = copy(judge)
        # An absolute path reaches the workspace's own files, which the holdout will use.
        stops = _this_time(self.scope).at("stops")
        stopped = stops.recorded(int) or 0
        workspace = replace(self.scope, effects=stops.at(f"workspace[{stopped}]"))
        try:
            async with protecting(workspace, self.setup.protect):
                trials = await self._decide(after, await self._candidates(told))
        except StepError as error:
            if not trials:
                raise
            reason = f"in the workspace itself, {error}"
            self.scope.warn(f"{self.scope.prefix} is discarded: {reason}")
            return [{**trial, "reason": reason} for trial in trials], judge
        except BaseException:
            stops.record("stops", stopped + 1)  # all is restored, so later edits are the user's
            raise
        return trials, after

    async def _decide(self, judge: Judge, trials: list[Trial]) -> list[Trial]:
        signed = self.setup.signed
        scored = [index for index, trial in enumerate(trials) if not trial["reason"]]
        reasons = {i: judge.shortfall(signed(trials[i])[0]) for i in scored}
        winner = None
        for place in judge.contenders([signed(trials[i])[0] for i in scored]):
            index = scored[place]
            if winner is not None:
                reasons[index] = f"candidate {winner + 1} did better"
                continue
            trial = trials[index] = await self._confirm(index + 1, trials[index])
            reasons[index] = trial["reason"] or judge.challenge(signed(trial))
            winner = None if reasons[index] else index
        return [{**t, "reason": reasons.get(i, t["reason"])} for i, t in enumerate(trials)]

    async def _candidates(self, told: str) -> list[Trial]:
        scope, total = self.scope, self.setup.candidates
        scope = replace(scope, briefing=(*scope.briefing, told))
        trials: dict[int, Trial] = {}

        async def run(candidate: int) -> None:
            own = replace(scope, prefix=f"{scope.prefix}[{candidate}]")
            own.briefing += (prompts.steering(self.number, candidate, total),)
            trials[candidate] = await result_of_part(own, "candidate", self._try, concurrent=True)

        if total == 1:
            return [await self._try(scope)]
        pending = map(run, range(1, total + 1))
        await run_branches(scope.effects.recorder, lambda: next(pending, None), total)
        if any(trial["tainted"] for trial in trials.values()):
            for candidate, trial in trials.items():
                reason = trial["reason"] or "a rival changed protected files that all of them share"
                trials[candidate] = {**trial, "reason": reason}
        return [trials[candidate] for candidate in sorted(trials)]

    async def _confirm(self, candidate: int, first: Trial) -> Trial:
        """Give a would-be winner the rest of its evaluations."""

        async def repeat(scope: Scope) -> Trial:
            trial = first.copy()
            try:
                inside = await self._enter(scope, trial)
                await self._evaluate(inside, trial, range(2, self.setup.repeats + 1))
            except _Discarded as discarded:
                trial["reason"] = str(discarded)
            return trial

        if self.setup.repeats == 1:
            return first
        scope = replace(self.scope, prefix=f"{self.scope.prefix}/confirm[{candidate}]")
        return await result_of_part(scope, "confirmation", repeat)

    async def _try(self, scope: Scope) -> Trial:
        trial = new_trial(scope, self.base)
        inside = await self._enter(scope, trial)
        try:
            await self._propose(inside, trial)
            await self._evaluate(inside, trial, [1])
        except _Discarded as discarded:
            trial["reason"] = str(discarded)
        return trial

    async def _enter(self, scope: Scope, trial: Trial) -> Scope:
        setup = self.setup
        own = replace(scope.layered(), role=None)
        apply(trial, own)
        inside = await setup.site.enter(own, self._worktree(trial), self.base, setup.links)
        if setup.protect:  # once a round, before any proposer can touch what they all share
            looking = partial(protect.snapshot, inside.workspace, setup.protect, self._originals)
            # A baseline has no proposer, and its resume must not undo what the user has mended.
            effects = self.scope.effects if self.number else _this_time(self.scope)
            async with self._first_look:
                self._before = await once(effects.at("protect"), "protect", dict, looking)
        return inside

    async def _propose(self, scope: Scope, trial: Trial) -> None:
        effects, worktree = _this_time(scope).at("proposal"), self._worktree(trial)
        trail = await self.setup.propose.run(scope)
        trial["commit"] = await once(effects, "commit", str, worktree.save)
        trial["summary"] = await once(
            effects.at("summary"), "proposal", str, partial(self._summary, scope, trial["commit"])
        )
        take_writes(trial, scope.store)
        await self._check(effects, scope, trial, trail, "the proposal")
        if trial["commit"] == self.base:
            raise _Discarded("expression", "it changed nothing")

    async def _evaluate(self, scope: Scope, trial: Trial, repeats: Sequence[int]) -> None:
        setup, worktree = self.setup, self._worktree(trial)
        scope = replace(scope, briefing=self.scope.briefing, strict=True)
        for repeat in repeats:
            effects = _this_time(scope).at(f"evaluation[{repeat}]")
            # What is scored is what would be kept, and not what an earlier step left lying there.
            tidying = scope.effects.at(f"tidy[{repeat}]")
            await once(tidying, "tidy", int, partial(worktree.tidy, trial["commit"], setup.keep))
            store = _without(scope.store, setup.metric, repeat)
            prefix = scope.prefix + f"/repeat[{repeat}]" * (repeat > 1)
            trail = await setup.evaluate.run(replace(scope, store=store, prefix=prefix))
            await self._check(effects, scope, trial, trail, "the evaluation")
            trial["scores"] = [*trial["scores"], _score(store, setup.metric, trail)]
            take_writes(trial, store)
            trial["writes"][setup.metric] = average(trial["scores"])
            trial["commit"], trial["kept"], trial["dropped"] = await once(
                effects, "commit", list, partial(self._save, worktree, trial["commit"])
            )

    async def _check(
        self, effects: Effects, scope: Scope, trial: Trial, trail: list[StepFinished], what: str
    ) -> None:
        if globs := self.setup.protect:
            name = worktree_name(effects.path, scope.state.line)
            aside = self.setup.site.repository.run_folder / "replaced" / name

            def restore() -> list[str]:
                try:
                    return protect.restore(
                        scope.workspace, globs, self._before, self._originals, aside
                    )
                except StepError as error:
                    return [str(error)]

            if changed := await once(effects.at("protect"), "protect", list, restore):
                top = self._worktree(trial).top
                places = ((scope.workspace / path).parent.resolve() for path in changed)
                trial["tainted"] = not all(place.is_relative_to(top) for place in places)
                reason = f"{what} changed protected files: {listed(tuple(changed))}"
                raise _Discarded("protected", reason, [r for r in trail if not r.stops])
        if trail[-1].stops and (failure := trail[-1].failure):
            raise _Discarded("exit", f"{what} failed as {failure.kind}: {failure.message}", trail)

    def _save(self, worktree: Worktree, scored: str) -> list[Any]:
        commit = worktree.save(None if self.setup.evaluation_edits else worktree.files_of(scored))
        return [commit, *worktree.leftovers(self.setup.keep)]

    def _summary(self, scope: Scope, commit: str) -> str:
        """What the proposer said, or else which files it changed."""
        steps = scope.history.steps
        agents = (r for r in scope.store.latest.values() if steps[r.path].started.type == "agent")
        # A critic gives a verdict; the proposer is the last one that gave none.
        for record in sorted(agents, key=lambda r: (r.verdict is not None, -steps[r.path].line)):
            if record.path.startswith(scope.prefix) and (said := _said(record.result)):
                return said
        changed = self.setup.site.repository.git.changes(self.base, commit)
        return f"changed {listed(tuple(changed))}" if changed else ""

    def _worktree(self, trial: Trial) -> Worktree:
        return Worktree(self.setup.site.repository, trial["worktree"])

    @property
    def _originals(self) -> Path:
        return self.scope.effects.recorder.folder.protected


def _this_time(scope: Scope) -> Effects:
    """A resumed failure runs steps again, so what was concluded from them cannot stand."""
    return scope.effects.at(f"try[{scope.state.reopenings}]")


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
