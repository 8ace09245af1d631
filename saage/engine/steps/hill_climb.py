"""`hill_climb`: propose changes, score each in a worktree, and keep only real gains."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from saage.engine.discard import retire
from saage.engine.node import Body, Hydrate, StepNode, fail
from saage.engine.parts import result_of_part, run_part
from saage.engine.scope import Scope
from saage.engine.search import prompts
from saage.engine.search.noise import Judge
from saage.engine.search.rounds import Round, Setup
from saage.engine.search.trials import Trial, apply, average
from saage.engine.verdicts import conclude
from saage.engine.worktrees.isolation import MERGES, conflict_message
from saage.engine.worktrees.site import Site, in_thread, once, tell, tell_dropped
from saage.errors import StepError
from saage.runs.effects import TimeUp
from saage.runs.records import Retired
from saage.spec import steps
from saage.values import head_and_tail
from saage.workspace.worktree import Published, Worktree, publish, whereabouts

_DIFF_CHARS, _REASON_CHARS = 20_000, 1500


class Plan(NamedTuple):
    goal: str
    rounds: int
    candidates: int
    repeats: int
    min_delta: float
    target: float | None
    patience: int | None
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
        return Plan(
            goal=goal,
            rounds=scope.count("max_iterations", step.max_iterations),
            candidates=scope.count("candidates", step.candidates, least=1),
            repeats=scope.count("repeats", step.repeats, least=1),
            min_delta=min_delta,
            target=scope.number("target", step.target or 0) if has_target else None,
            patience=scope.count("patience", step.patience, least=1) if step.patience else None,
            protect=scope.texts(step.protect),
            keep=scope.texts(step.keep),
        )

    async def perform(self, scope: Scope, plan: Plan) -> None:
        scope.outcome.metrics.update(iterations=0, exit_reason="failed")
        scope = replace(scope, keep=(*scope.keep, *plan.keep))
        climb = _Climb(self, scope, plan, await Site.of(scope))
        if not await climb.score_baseline():
            return
        aim = f"the {plan.goal} of {self.step.metric}"
        if (earlier := scope.effects.at("aim").remember("aim", aim)) != aim:  # under --force
            message = f"it was climbing to {earlier}, so its rounds do not count for {aim}"
            raise StepError("expression", f"{message}; resume with --from {scope.effects.step}")
        try:
            scope.outcome.metrics["exit_reason"] = await climb.go()
        except TimeUp as stop:
            if stop.limit.path == scope.effects.step:
                await climb.land()  # the night's gains must not go down with its last round
            raise
        if await climb.land():
            await climb.hold_out()


class _Climb:
    best: Trial
    _judge: Judge

    def __init__(self, node: Node, scope: Scope, plan: Plan, site: Site) -> None:
        step = node.step
        self._node, self._scope, self._plan, self._site = node, scope, plan, site
        self._sign = 1 if plan.goal == "max" else -1
        self._setup = Setup(
            site=site,
            propose=node.propose,
            evaluate=node.evaluate,
            metric=step.metric,
            sign=self._sign,
            repeats=plan.repeats,
            candidates=plan.candidates,
            protect=plan.protect,
            keep=plan.keep,
            links=site.links(scope, step.link),
            evaluation_edits=any(s.type in ("agent", "flow") for s in steps.walk(step.evaluate)),
        )
        self._experiments: list[dict[str, Any]] = []
        self._published: Published | None = None

    async def score_baseline(self) -> bool:
        scope, base = self._scope, await self._base()
        own = replace(scope.layered(iteration=0), prefix=f"{scope.prefix}[0]")
        record = await run_part(
            own, "round", lambda part: Round(self._setup, part, 0, base).baseline()
        )
        if record.failure:
            conclude(scope, [record])
            scope.outcome.result, scope.outcome.result_of = None, None
            return False
        self._start, self.best = base, record.result
        self._ledger = self._worktree(self.best)  # its base is what has landed, from first to last
        self._judge = Judge(self._plan.min_delta)
        self._judge.crown(self._setup.signed(self.best))
        await self._close([self.best], self.best)
        await self._note(0, 1, self.best, base, kept=True)
        apply(self.best, scope)
        return True

    async def go(self) -> str:
        """Returns why it stopped."""
        plan, last_gain = self._plan, 0
        for number in range(1, plan.rounds + 2):
            score = average(self.best["scores"])
            if plan.target is not None and self._sign * score >= self._sign * plan.target:
                return "target"
            if plan.patience is not None and number - last_gain > plan.patience:
                return "patience"
            if number <= plan.rounds and await self._round(number, score):
                last_gain = number
        return "max_iterations"

    async def land(self) -> bool:
        self._report()
        scope, site, winner = self._scope, self._site, self._worktree(self.best)
        effects = scope.effects.at(f"try[{scope.state.reopenings}]/{winner.name}")
        landed = await once(effects.at("landed"), "commit", str, lambda: self._ledger.state.base)
        if self.best["kept"] and landed != self.best["commit"] and not winner.shelf.exists():
            scope.warn("the winner's `keep` files are gone: those in the workspace are another's")
        unlimited = replace(scope, effects=replace(scope.effects, limits=()))
        async with site.turn(unlimited):
            for number in range(1, MERGES + 1):
                at = effects.at(f"merge[{number}]")
                merged = await site.merge(at, landed, self.best["commit"], self._setup.links)
                conflicts = merged.conflicts or await site.land(
                    at.at("landing"), merged, winner.shelf, self.best["kept"]
                )
                if merged.conflicts or not conflicts:
                    break
        if conflicts:
            where = self._published and whereabouts(site.repository, self._published)
            hint = f"\n(the winner is on {where}; settle those files, then resume)" if where else ""
            fail(scope, "conflict", conflict_message(conflicts) + hint)
            return False
        await in_thread(effects, partial(self._ledger.note, base=self.best["commit"]))
        tell_dropped(effects, self.best["dropped"])
        scope.outcome.passes = True
        return True

    async def hold_out(self) -> None:
        scope = self._scope
        if holdout := self._node.step.holdout:
            effects, winner = scope.effects.at("held_out"), self.best["commit"]
            if effects.remember("commit", winner) != winner:  # a resume has climbed higher
                stale = tuple(f"{scope.prefix}/{step.id}" for step in holdout)
                await retire(effects.recorder, Retired(steps=stale))
                effects.record("commit", winner)
            own = replace(scope.layered(repeat=1), role=None, strict=True)
            own.store.provided = {"iteration": 0, **own.store.provided}
            trail = await self._node.holdout.run(own)
            scope.store.absorb(own.store)
            if trail[-1].stops:
                conclude(scope, trail)
                scope.outcome.result_of = None

    async def _base(self) -> str:
        """Until the baseline is scored, a resume takes in what the user has mended meanwhile."""
        scope, effects = self._scope, self._scope.effects
        path, reopenings = f"{scope.prefix}[0]", scope.state.reopenings
        earlier = (effects.at(f"base[{n}]").recorded(str) for n in range(reopenings, -1, -1))
        base, here = next(filter(None, earlier), None), effects.at(f"base[{reopenings}]")
        state = scope.history.steps.get(path)
        if base and (here.recorded(str) or (state and state.finished)):
            return base
        now = await self._site.snapshot(here.at("look"), self._setup.links)
        git = self._site.repository.git
        if base is None or await in_thread(effects, lambda: bool(git.changes(base, now))):
            base = now
            if state is not None:
                await retire(effects.recorder, Retired(steps=(path,)))
        return here.record("snapshot", base)

    async def _round(self, number: int, score: float) -> bool:
        scope, base = self._scope, self.best["commit"]
        told = prompts.history(self._experiments, score, self._plan.protect)

        async def work(part: Scope) -> dict[str, Any]:
            trials, judge = await Round(self._setup, part, number, base).play(self._judge, told)
            return {"trials": trials, "judge": asdict(judge)}

        result = await result_of_part(scope.iteration(number, self._plan.rounds), "round", work)
        trials: list[Trial] = result["trials"]
        self._judge = Judge(**result["judge"] | {"min_delta": self._plan.min_delta})
        winner = next((trial for trial in trials if not trial["reason"]), None)
        await self._close(trials, winner)
        if winner is not None:
            await self._publish(number, winner, base)
        for candidate, trial in enumerate(trials, 1):
            await self._note(number, candidate, trial, base, kept=trial is winner)
        if winner is not None:
            self.best = winner
            apply(winner, scope)
        return winner is not None

    async def _close(self, trials: list[Trial], winner: Trial | None) -> None:
        def close() -> None:
            for trial in trials:
                self._worktree(trial).close(trial["kept"] if trial is winner else ())

        await self._scope.effects.recorder.sync()
        await in_thread(self._scope.effects, close)

    async def _publish(self, number: int, winner: Trial, base: str) -> None:
        effects = self._scope.effects.at(f"commit[{number}]")
        ref = f"refs/heads/saage/{self._scope.history.created.run_id}"
        score = average(winner["scores"])
        title = f"{self._setup.metric} {score:.6g} in round {number} of {effects.step}"
        # The first gain carries whatever evaluating the baseline changed.
        old = base if self._published else self._start
        message = f"{title}\n\n{winner['summary']}"
        publishing = partial(publish, self._worktree(winner), old, winner["commit"], ref, message)
        published = self._published = await once(effects, "ref", Published, publishing)
        if published.problem:
            text = f"{published.ref} was not moved to {published.commit}: {published.problem}"
            tell(effects.at("told"), text, warning=True)

    async def _note(self, number: int, candidate: int, trial: Trial, base: str, kept: bool) -> None:
        effects = self._scope.effects.at(f"experiment[{number}][{candidate}]")
        git, mask = self._site.repository.git, effects.recorder.masker.text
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
                "goal": self._plan.goal,
            }

        experiment = await once(effects, "experiment", dict, describe)
        self._experiments.append(experiment)
        where = f" on {whereabouts(self._site.repository, published)}" if published else ""
        label = f"{effects.step}[{number}]" + f"[{candidate}]" * (
            number > 0 and self._plan.candidates > 1
        )
        tell(effects.at("told"), f"{label}: {prompts.headline(experiment, where)}")

    def _report(self) -> None:
        baseline, *experiments = self._experiments
        self._scope.outcome.result = {
            "metric": self._setup.metric,
            "goal": self._plan.goal,
            "baseline": baseline["score"],
            "best": average(self.best["scores"]),
            "commit": self._published.commit if self._published else None,
            "experiments": [
                {key: value for key, value in each.items() if key not in ("metric", "goal")}
                for each in experiments
            ],
        }

    def _worktree(self, trial: Trial) -> Worktree:
        return Worktree(self._site.repository, trial["worktree"])
