"""`hill_climb`: propose changes, score each in a worktree, and keep only real gains."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from saage.engine.node import Body, Hydrate, StepNode, result_of_part, run_part
from saage.engine.outcome import Outcome, kept_on_failure
from saage.engine.scope import Scope
from saage.engine.search import prompts
from saage.engine.search.experiment import Experimenter, Setup, Trial, average
from saage.engine.search.policy import Policy, Rules
from saage.engine.search.rounds import play_round
from saage.engine.verdicts import outcome_of
from saage.engine.worktrees.merge_target import (
    COMMIT,
    MERGES,
    PUBLISHED,
    SNAPSHOT,
    MergeTarget,
    conflict_message,
    in_thread,
    once,
    tell,
    tell_dropped,
    tell_left_out,
)
from saage.errors import StepError
from saage.runs import effect_kinds
from saage.runs.effect_kinds import Kind
from saage.runs.effects import TimeUp
from saage.runs.records import StepFinished
from saage.spec import steps
from saage.values import head_and_tail
from saage.workspace.publish import Published, publish, whereabouts
from saage.workspace.worktree import Worktree

_DIFF_CHARS, _REASON_CHARS = 20_000, 1500

_AIM = Kind("aim", str)


class Plan(NamedTuple):
    rules: Rules
    repeats: int
    protect: list[str]
    keep: list[str]


class Node(StepNode[steps.HillClimb, Plan]):
    def __init__(self, step: steps.HillClimb, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self.propose = Body(step.propose, hydrate)
        self.evaluate = Body(step.evaluate, hydrate)
        self.holdout = Body(step.holdout, hydrate)

    def render(self, scope: Scope) -> Plan:
        step = self.step
        if (goal := scope.render(step.goal).strip()) not in ("max", "min"):
            raise StepError("expression", f"goal must be max or min, but {step.goal} gave {goal!r}")
        if (min_delta := scope.number("min_delta", step.min_delta)) < 0:
            raise StepError("expression", f"min_delta cannot be negative, but is {min_delta}")
        has_target = step.target is not None and scope.value(step.target) is not None
        rules = Rules(
            goal=goal,
            rounds=scope.count(
                "max_iterations", 10 if step.max_iterations is None else step.max_iterations
            ),
            candidates=scope.count("candidates", step.candidates, least=1),
            min_delta=min_delta,
            target=scope.number("target", step.target or 0) if has_target else None,
            patience=scope.count("patience", step.patience, least=1) if step.patience else None,
        )
        repeats = scope.count("repeats", step.repeats, least=1)
        return Plan(rules, repeats, scope.texts(step.protect), scope.texts(step.keep))

    async def perform(self, scope: Scope, plan: Plan) -> Outcome:
        outcome = Outcome(metrics={"iterations": 0, "exit_reason": "failed"})
        scope = replace(scope, keep=(*scope.keep, *plan.keep))
        with kept_on_failure(scope.path, outcome):
            return await _Climb(self, scope, plan, await MergeTarget.of(scope), outcome).run()


class _Climb:
    _policy: Policy  # once the baseline is scored

    def __init__(
        self, node: Node, scope: Scope, plan: Plan, target: MergeTarget, outcome: Outcome
    ) -> None:
        step = node.step
        self._node, self._scope, self._rules, self._target = node, scope, plan.rules, target
        self._outcome = outcome
        self._setup = Setup(
            target=target,
            propose=node.propose,
            evaluate=node.evaluate,
            metric=step.metric,
            repeats=plan.repeats,
            protect=plan.protect,
            keep=plan.keep,
            links=target.links(scope, step.link),
            evaluation_edits=any(s.type in ("agent", "flow") for s in steps.walk(step.evaluate)),
        )
        self._experiments: list[dict[str, Any]] = []
        self._published: Published | None = None

    async def run(self) -> Outcome:
        scope, outcome = self._scope, self._outcome
        if (baseline := await self._score_baseline()).failure:
            return self._failed_with([baseline], result=None)
        self._refuse_another_aim()
        try:
            outcome.metrics["exit_reason"] = await self._climb()
        except TimeUp as stop:
            if stop.limit.path == scope.path:
                await self._land()  # the gains so far must not be lost with the last round
            raise
        if conflict := await self._land():
            raise StepError("conflict", conflict)
        holdout = await self._hold_out()
        if holdout and holdout[-1].stops:
            return self._failed_with(holdout, result=outcome.result)
        return replace(outcome, passes=True)

    def _failed_with(self, records: list[StepFinished], result: Any) -> Outcome:
        outcome = outcome_of(self._scope, records)
        return replace(outcome, result=result, result_of=None, metrics=self._outcome.metrics)

    async def _score_baseline(self) -> StepFinished:
        scope, base = self._scope, await self._base()

        async def work(part: Scope) -> Outcome:
            # Each try reads the protected files anew, so as not to undo the user's own edits.
            return await Experimenter(self._setup, base, part.this_try()).score_base(part)

        own = replace(scope.layered(iteration=0), prefix=f"{scope.prefix}[0]")
        record = await run_part(own, "round", work)
        if record.failure is None:
            baseline: Trial = record.result
            self._start, self._policy = base, Policy(self._rules, baseline)
            # This worktree's `base` is moved to each commit that lands, so the next merges from it.
            self._landed = self._worktree(baseline)
            await self._close([baseline], baseline)
            await self._note(0, 1, baseline, base, kept=True)
            scope.restore(baseline["writes"], baseline["inner"])
        return record

    async def _base(self) -> str:
        """Until the baseline is scored, each try takes in the user's edits since the last."""
        scope, git = self._scope, self._target.repository.git
        baseline, effects = f"{scope.prefix}[0]", scope.latest_try("base")
        earlier = effects.recorded(SNAPSHOT)
        if earlier and scope.finished(baseline):
            return earlier
        now = await self._target.snapshot(scope.this_try("base").at("look"), self._setup.links)
        changes = await in_thread(effects, partial(git.changes, earlier, now)) if earlier else {}
        outdated = [baseline] if changes else None
        return await scope.while_unchanged(effects, SNAPSHOT, now, lambda _: outdated)

    def _refuse_another_aim(self) -> None:
        """--force may have changed the goal or the metric."""
        scope, aim = self._scope, f"the {self._rules.goal} of {self._setup.metric}"
        if (earlier := scope.effects.at("aim").remember(_AIM, aim)) != aim:
            message = f"it was climbing to {earlier}, so its rounds do not count for {aim}"
            raise StepError("expression", f"{message}; resume with --from {scope.path}")

    async def _climb(self) -> str:
        """Returns why it stopped."""
        number = 1
        while (reason := self._policy.reason_to_stop(number)) is None:
            self._outcome.metrics["iterations"] = number
            await self._round(number)
            number += 1
        return reason

    async def _round(self, number: int) -> None:
        scope, policy, base = self._scope, self._policy, self._policy.base
        advice = policy.advice(number, self._experiments, self._setup.protect)
        play = partial(play_round, self._setup, policy, advice)
        result = await result_of_part(scope.iteration(number, self._rules.rounds), "round", play)
        winner = policy.accept(number, result)
        await self._close(result["trials"], winner)
        if winner is not None:
            await self._publish(number, winner, base)
        for candidate, trial in enumerate(result["trials"], 1):
            await self._note(number, candidate, trial, base, kept=trial is winner)
        if winner is not None:
            scope.restore(winner["writes"], winner["inner"])

    async def _land(self) -> str:
        """Merge the best into the workspace. Returns what stood in the way, if anything did."""
        scope, target, best = self._scope, self._target, self._policy.best
        self._outcome.result = self._result()
        winner = self._worktree(best)
        effects = scope.this_try().at(winner.name)
        landed = await once(effects.at("landed"), COMMIT, lambda: self._landed.state.base)
        if best["kept"] and landed != best["commit"] and not winner.shelf.exists():
            scope.warn("the winner's `keep` files are gone: those in the workspace are another's")
        unlimited = replace(scope, effects=replace(scope.effects, limits=()))
        async with target.lock(unlimited):
            for number in range(1, MERGES + 1):
                at = effects.at(f"merge[{number}]")
                merged = await target.merge(at, landed, best["commit"], self._setup.links)
                conflicts = merged.conflicts or await target.land(
                    scope, at.at("landing"), merged, winner.shelf, best["kept"]
                )
                if merged.conflicts or not conflicts:
                    break
        if conflicts:
            where = self._published and whereabouts(target.repository, self._published)
            hint = f"\n(the winner is on {where}; settle those files, then resume)" if where else ""
            return conflict_message(conflicts) + hint
        await in_thread(effects, partial(self._landed.note, base=best["commit"]))
        tell_dropped(effects, best["dropped"])
        return ""

    async def _hold_out(self) -> list[StepFinished]:
        scope, winner = self._scope, self._policy.best["commit"]
        holdout = [f"{scope.prefix}/{step.id}" for step in self._node.step.holdout]
        if not holdout:
            return []
        await scope.while_unchanged(
            scope.effects.at("held_out"),
            COMMIT,
            winner,
            lambda tested: None if tested == winner else holdout,
        )
        own = replace(scope.layered(repeat=1), role=None, strict=True)
        own.store.provided = {"iteration": 0, **own.store.provided}
        records = await self._node.holdout.run(own)
        scope.store.absorb(own.store)
        return records

    async def _close(self, trials: list[Trial], winner: Trial | None) -> None:
        def close() -> None:
            for trial in trials:
                self._worktree(trial).close(trial["kept"] if trial is winner else ())

        await self._scope.effects.recorder.sync()
        await in_thread(self._scope.effects, close)

    async def _publish(self, number: int, winner: Trial, base: str) -> None:
        effects = self._scope.effects.at(f"commit[{number}]")
        ref = f"refs/heads/saage/{self._scope.run.run_id}"
        score = average(winner["scores"])
        title = f"{self._setup.metric} {score:.6g} in round {number} of {effects.step}"
        # The first gain carries whatever evaluating the baseline changed.
        old = base if self._published else self._start
        message = f"{title}\n\n{winner['summary']}"
        worktree, masker = self._worktree(winner), effects.recorder.masker
        publishing = partial(publish, worktree, old, winner["commit"], ref, message, masker)
        published = self._published = await once(effects, PUBLISHED, publishing)
        tell_left_out(effects, published)
        if published.problem:
            text = f"{published.ref} was not moved to {published.commit}: {published.problem}"
            tell(effects.at("told"), text, warning=True)

    async def _note(self, number: int, candidate: int, trial: Trial, base: str, kept: bool) -> None:
        effects = self._scope.effects.at(f"experiment[{number}][{candidate}]")
        git, mask = self._target.repository.git, effects.recorder.masker.text
        published = self._published if kept else None

        def describe() -> dict[str, Any]:
            diff = git.output(
                "-c", "core.bigFileThreshold=2m", "diff-tree", "-p", base, trial["commit"]
            )
            return {
                "round": number,
                "candidate": candidate,
                "score": average(trial["scores"]) if trial["scores"] else None,
                "kept": kept,
                "reason": head_and_tail(trial["reason"], _REASON_CHARS),
                "summary": trial["summary"],
                "commit": published.commit if published else trial["commit"],
                "diff": head_and_tail(mask(diff.decode(errors="replace")), _DIFF_CHARS),
                "metric": self._setup.metric,
                "goal": self._rules.goal,
            }

        experiment = await once(effects, effect_kinds.EXPERIMENT, describe)
        self._experiments.append(experiment)
        where = f" on {whereabouts(self._target.repository, published)}" if published else ""
        label = f"{effects.step}[{number}]"
        if number > 0 and self._rules.candidates > 1:
            label += f"[{candidate}]"
        tell(effects.at("told"), f"{label}: {prompts.headline(experiment, where)}")

    def _result(self) -> dict[str, Any]:
        baseline, *experiments = self._experiments
        return {
            "metric": self._setup.metric,
            "goal": self._rules.goal,
            "baseline": baseline["score"],
            "best": self._policy.best_score,
            "commit": self._published.commit if self._published else None,
            "experiments": [
                {key: value for key, value in each.items() if key not in ("metric", "goal")}
                for each in experiments
            ],
        }

    def _worktree(self, trial: Trial) -> Worktree:
        return Worktree(self._target.repository, trial["worktree"])
