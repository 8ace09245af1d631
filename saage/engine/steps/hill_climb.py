"""`hill_climb`: propose changes, score each in a worktree, and keep only real gains."""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec.structs import replace

from saage.engine import climbed_skills
from saage.engine.node import Body, Hydrate, StepNode, run_part
from saage.engine.outcome import Outcome, kept_on_failure
from saage.engine.scope import Scope
from saage.engine.search.access import FileAccess
from saage.engine.search.experiment import Experimenter, Setup, has_agent
from saage.engine.search.guard import Guard
from saage.engine.search.journal import Journal
from saage.engine.search.migration import migrate_rounds
from saage.engine.search.policy import Policy, Rules
from saage.engine.search.search import Search
from saage.engine.search.slots import EvaluationSlots
from saage.engine.search.trial import Trial
from saage.engine.search.versions import Versions
from saage.engine.search.winner import merge_winner, run_holdout
from saage.engine.verdicts import outcome_of
from saage.engine.worktrees.merge_target import SNAPSHOT, MergeTarget, in_thread, notice_once
from saage.errors import StepError
from saage.runs.effect_kinds import Kind
from saage.runs.effects import TimeUp
from saage.runs.records import StepFinished
from saage.spec import steps
from saage.values import listed, one_line

_ROUNDS = 10
_FOR_VIEWS = ("metric", "goal", "output", "where", "shelf")

_AIM = Kind("aim", str)


class _Rendered(NamedTuple):
    rules: Rules
    duration: float | None
    max_concurrency: int | None
    protect: list[str]
    keep: list[str]


class Node(StepNode[steps.HillClimb, _Rendered]):
    def __init__(self, step: steps.HillClimb, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self.propose = Body(step.propose, hydrate)
        self.evaluate = Body(step.evaluate, hydrate)
        self.verify = Body(step.verify, hydrate)
        self.holdout = Body(step.holdout, hydrate)

    def render(self, scope: Scope) -> _Rendered:
        step = self.step

        def optional(key: str, read: Any, **limits: int) -> Any:
            written = getattr(step, key)
            return None if scope.value(written) is None else read(key, written, **limits)

        if (goal := scope.render(step.goal).strip()) not in ("max", "min"):
            raise StepError("expression", f"goal must be max or min, but {step.goal} gave {goal!r}")
        if (min_delta := scope.number("min_delta", step.min_delta)) < 0:
            raise StepError("expression", f"min_delta cannot be negative, but is {min_delta}")
        if not 0 <= (explore := scope.number("explore", step.explore)) <= 1:
            raise StepError("expression", f"explore must be between 0 and 1, but is {explore}")
        duration, rounds = (
            optional("duration", scope.duration),
            optional("max_iterations", scope.count),
        )
        rules = Rules(
            goal=goal,
            rounds=_ROUNDS if rounds is None and duration is None else rounds,
            candidates=scope.count("candidates", step.candidates, least=1),
            repeats=scope.count("repeats", step.repeats, least=1),
            min_delta=min_delta,
            explore=explore,
            target=optional("target", scope.number),
            patience=optional("patience", scope.count, least=1),
            verifies=bool(step.verify),
        )
        at_once = optional("max_concurrency", scope.count, least=1)
        return _Rendered(
            rules, duration, at_once, scope.texts(step.protect), scope.texts(step.keep)
        )

    async def perform(self, scope: Scope, plan: _Rendered) -> Outcome:
        outcome = Outcome(metrics={"iterations": 0, "exit_reason": "failed"})
        scope = replace(scope, keep=(*scope.keep, *plan.keep))
        with kept_on_failure(scope.path, outcome):
            target = await MergeTarget.of(scope)
            scope = await climbed_skills.begin(scope, self.step, target.repository)
            if plan.protect:
                text = f"{scope.path}: protects {listed(plan.protect, 30)}"
                notice_once(scope.effects.at("told_protected"), text)
            return await _Climb(self, scope, plan, target, outcome).run()


class _Climb:
    def __init__(
        self, node: Node, scope: Scope, plan: _Rendered, target: MergeTarget, outcome: Outcome
    ) -> None:
        self._node, self._scope, self._plan, self._outcome = node, scope, plan, outcome
        self._setup = Setup(
            target=target,
            propose=node.propose,
            evaluate=node.evaluate,
            verify=node.verify,
            metric=node.step.metric,
            repeats=plan.rules.repeats,
            protect=plan.protect,
            keep=plan.keep,
            access=FileAccess(scope, node.step, target),
        )

    async def run(self) -> Outcome:
        scope, outcome, plan = self._scope, self._outcome, self._plan
        experimenter = await self._prepare()
        own = replace(scope.layered(iteration=0, experiment=0), prefix=f"{scope.prefix}[0]")
        own.rejection = scope.rejection.judged()
        if (scored := await run_part(own, "round", experimenter.score_origin)).failure:
            return self._failed_with([scored], result=None)
        self._refuse_another_aim()
        baseline = Trial.read(scored.result)
        has_trial_runs = has_agent(self._node.propose)
        learn = experimenter.versions.learn_outputs
        if rewritten := listed(await in_thread(scope.effects, learn, baseline, has_trial_runs)):
            scope.warn(
                f"the evaluation rewrites {rewritten}. If that is its output, list it under `keep`;"
                " otherwise what a proposer's trial run writes there counts as part of its change"
            )
        await migrate_rounds(scope, plan.rules.candidates)
        journal = Journal(scope, experimenter, Policy(plan.rules, baseline))
        await journal.catch_up()
        try:
            await self._search(experimenter, journal)
        except TimeUp as stop:
            if stop.limit.path == scope.path:  # the gains so far must not be lost
                await merge_winner(scope, experimenter, journal)
            raise
        if conflict := await merge_winner(scope, experimenter, journal):
            raise StepError("conflict", conflict)
        holdout, outcome.result["holdout"] = await run_holdout(scope, self._node.holdout, journal)
        if holdout and holdout[-1].stops:
            return self._failed_with(holdout, result=outcome.result)
        return replace(outcome, passes=True)

    async def _prepare(self) -> Experimenter:
        scope, setup, plan = self._scope, self._setup, self._plan
        await setup.access.open()
        origin = await self._origin()
        versions = Versions(setup.target.repository, origin, setup.keep, has_agent(setup.evaluate))
        guard = Guard(scope, setup.protect)
        if not scope.finished(f"{scope.prefix}[0]"):
            await guard.open(setup.target, origin, setup.access.links)
        slots = EvaluationSlots(scope, plan.rules.candidates, plan.max_concurrency)
        return Experimenter(setup, versions, guard, slots)

    async def _search(self, experimenter: Experimenter, journal: Journal) -> None:
        scope, outcome, setup = self._scope, self._outcome, self._setup
        try:
            best = journal.policy.best.trial.commit
            await experimenter.guard.open(setup.target, best, setup.access.links)
            async with experimenter.guard.over_workspace():
                search = Search(scope, experimenter, journal, self._plan.duration)
                outcome.metrics["exit_reason"] = await search.run()
        finally:  # also for the flow's own `finally`, after a halt
            outcome.metrics["iterations"] = journal.policy.last_round
            outcome.result = self._result(journal)
            for gain in journal.policy.gains:
                scope.restore(gain.trial.writes, gain.trial.inner)

    def _failed_with(self, records: list[StepFinished], result: Any) -> Outcome:
        outcome = outcome_of(self._scope, records)
        return replace(outcome, result=result, result_of=None, metrics=self._outcome.metrics)

    async def _origin(self) -> str:
        """Until the baseline is scored, each try takes in the user's edits since the last."""
        scope, git = self._scope, self._setup.target.repository.git
        baseline, effects = f"{scope.prefix}[0]", scope.latest_try("base")
        earlier = effects.recorded(SNAPSHOT)
        if earlier and scope.finished(baseline):
            return earlier
        now = await self._setup.target.snapshot(
            scope.this_try("base").at("look"), self._setup.access.links
        )
        changes = await in_thread(effects, git.changes, earlier, now) if earlier else {}
        outdated = [baseline] if changes else None
        return await scope.while_unchanged(effects, SNAPSHOT, now, lambda _: outdated)

    def _refuse_another_aim(self) -> None:
        """--force may have changed the goal or the metric."""
        scope, aim = self._scope, f"the {self._plan.rules.goal} of {self._setup.metric}"
        if (earlier := scope.effects.at("aim").remember(_AIM, aim)) != aim:
            message = f"its goal was {earlier}, so its rounds do not count for {aim}"
            raise StepError("expression", f"{message}; resume with --from {scope.path}")

    def _result(self, journal: Journal) -> dict[str, Any]:
        policy = journal.policy
        baseline, *experiments = (
            {key: value for key, value in record.items() if key not in _FOR_VIEWS}
            | {"score": policy.score_of(policy.ended[number].trial)}
            | {"summary": one_line(record["summary"])}
            for number, record in sorted(journal.records.items())
        )
        return {
            "metric": self._setup.metric,
            "goal": self._plan.rules.goal,
            "baseline": baseline["score"],
            "best": policy.score_of(policy.best.trial),
            "commit": journal.published.commit if journal.published else None,
            "holdout": {},
            "experiments": experiments,
        }
