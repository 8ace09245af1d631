"""Records a climb's experiments as they begin and end, and puts each gain on the run's branch."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from saage.engine.scope import Scope
from saage.engine.search import prompts
from saage.engine.search.experiment import Experimenter
from saage.engine.search.policy import Experiment, Plan, Policy, Verdict
from saage.engine.search.trial import Trial
from saage.engine.worktrees.merge_target import (
    PUBLISHED,
    branch_of,
    in_thread,
    notice_once,
    once,
    report_left_out,
)
from saage.runs.effect_kinds import EXPERIMENT, Kind
from saage.runs.effects import Effects
from saage.values import figures, head_and_tail
from saage.workspace.publish import Published, location_of, publish
from saage.workspace.worktree import Worktree

_DIFF_CHARS, _REASON_CHARS = 20_000, 1500

PLAN = Kind("plan", Plan)
ENDED: Kind[dict[str, Any]] = Kind("ended", dict)


def path_of(climb: str, plan: Plan) -> str:
    return f"{climb}[{plan.round}]" + (f"[{plan.candidate}]" if plan.candidates > 1 else "")


def place_of(climb: Effects, plan: Plan) -> Effects:
    return climb.at(f"experiment[{plan.round}][{plan.candidate}]")


class Journal:
    def __init__(self, scope: Scope, experimenter: Experimenter, policy: Policy) -> None:
        self.policy = policy
        self.records: dict[int, dict[str, Any]] = {}  # by experiment, for reports and pages
        self.published: Published | None = None  # the latest gain
        self._scope, self._setup, self._versions = scope, experimenter.setup, experimenter.versions
        self._repository = experimenter.versions.repository
        self._on_branch = experimenter.versions.origin  # the commit that `published` was made of
        self._in_order = asyncio.Lock()

    async def catch_up(self) -> None:
        """Replay the recorded experiments into the policy, and finish what a kill interrupted."""
        effects, policy = self._scope.effects, self.policy
        await self._wrap_up(policy.best, [policy.best.trial.worktree])
        for _, plan in effects.all_recorded(PLAN):
            policy.begin(plan)
        for _, ended in effects.all_recorded(ENDED):
            await self._apply_ending(ended)

    def place(self, plan: Plan) -> Effects:
        return place_of(self._scope.effects, plan)

    def begin(self, plan: Plan) -> Plan:
        self.policy.begin(self.place(plan).at("plan").record(PLAN, plan))
        return plan

    async def end(self, plan: Plan, trial: Trial, verdict: Verdict, worktrees: list[str]) -> None:
        """The policy is updated before any other task can run."""
        ended = ending(plan, trial, verdict, self.policy.last_round, worktrees)
        await self._apply_ending(self.place(plan).at("ended").record(ENDED, ended))

    def diff(self, old: Trial, new: Trial) -> str:
        diff = self._versions.diff(*map(self._versions.inputs, (old, new)))
        return self._scope.effects.recorder.masker.text(diff)

    async def _apply_ending(self, ended: dict[str, Any]) -> None:
        plan, trial = self.policy.plans[ended["number"] - 1], Trial.read(ended["trial"])
        experiment = Experiment(plan, trial, ended["fate"], ended["reason"], ended["last_round"])
        self.policy.end(experiment)
        if experiment.fate != "stopped":
            await self._wrap_up(experiment, ended["worktrees"])

    async def _wrap_up(self, experiment: Experiment, worktrees: list[str]) -> None:
        plan, trial, effects = experiment.plan, experiment.trial, self.place(experiment.plan)
        is_kept = experiment.fate == "kept"

        def close() -> None:
            for name in worktrees:
                kept = trial.kept if is_kept and name == trial.worktree else ()
                Worktree(self._repository, name).close(kept)

        async with self._in_order:
            if effects.effect is None:
                await effects.recorder.sync()  # until then, a resume needs the worktrees
                await in_thread(effects, close)
            if is_kept and plan.number:
                await self._publish(experiment)
            record = await once(effects, EXPERIMENT, self._describe, experiment)
            self.records[plan.number] = record
            headline = prompts.headline(record, self.policy.best_before(experiment))
            notice_once(effects.at("told"), f"{path_of(effects.step, plan)}: {headline}")

    async def _publish(self, gain: Experiment) -> None:
        setup, trial, effects = self._setup, gain.trial, self.place(gain.plan).at("commit")
        score = figures(trial.score(setup.repeats) or 0, self.policy.best_before(gain) or 0)[0]
        title = f"{setup.metric} {score} in round {gain.plan.round}"
        publishing = partial(
            publish,
            Worktree(self._repository, trial.worktree),
            self._on_branch,  # so the first gain carries whatever evaluating the baseline changed
            trial.commit,
            branch_of(self._scope.run),
            f"{title} of {effects.step}\n\n{trial.summary}",
            effects.recorder.masker,
        )
        published = self.published = await once(effects, PUBLISHED, publishing)
        self._on_branch = trial.commit
        report_left_out(effects, published)
        if published.problem:
            text = f"{published.ref} was not moved to {published.commit}: {published.problem}"
            notice_once(effects.at("told"), text, warning=True)

    def _describe(self, experiment: Experiment) -> dict[str, Any]:
        plan, trial, setup, policy = experiment.plan, experiment.trial, self._setup, self.policy
        is_kept = experiment.fate == "kept"
        published = self.published if is_kept else None
        parent = policy.ended[trial.parents[0]].trial if trial.parents else trial
        record = {
            "number": plan.number,
            "round": plan.round,
            "candidate": plan.candidate,
            "path": path_of(self._scope.path, plan),
            "parents": list(trial.parents),
            "score": policy.score_of(trial),
            "scores": list(trial.scores),
            "metrics": trial.metrics,
            "kept": is_kept,
            "crashed": trial.crashed,
            "reason": head_and_tail(experiment.reason, _REASON_CHARS),
            "summary": trial.summary,
            "commit": published.commit if published else trial.commit,
            "diff": head_and_tail(self.diff(parent, trial), _DIFF_CHARS),
            "output": trial.output,
            "metric": setup.metric,
            "goal": policy.rules.goal,
        }
        if is_kept:
            shelf = Worktree(self._repository, trial.worktree).shelf
            record |= {
                "where": location_of(self._repository, published) if published else "",
                "kept_files": list(trial.kept),
                "kept_repeat": len(trial.scores),
                "shelf": shelf.relative_to(self._repository.run_folder).as_posix(),
            }
        return record


def ending(
    plan: Plan, trial: Trial, verdict: Verdict, last_round: int, worktrees: list[str]
) -> dict[str, Any]:
    known = {"number": plan.number, "trial": trial.stored(), "last_round": last_round}
    return known | verdict._asdict() | {"worktrees": worktrees}
