"""Runs a climb's experiments, `candidates` at a time. When one ends, the next starts.

Which one ends first depends on timing, so each of the policy's choices is recorded as an effect,
and a resume replays them in order.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from saage.engine.abandon import stop_commands, withdraw_gates
from saage.engine.branches import Branch, run_branches
from saage.engine.node import Part, result_of_part
from saage.engine.scope import Scope
from saage.engine.search import prompts
from saage.engine.search.experiment import Experimenter, has_agent
from saage.engine.search.journal import Journal, path_of
from saage.engine.search.policy import Move, Plan, Policy, Verdict
from saage.engine.search.slots import Slots
from saage.engine.search.trial import Trial
from saage.engine.worktrees.merge_target import in_thread, notice_once, once
from saage.errors import Halt
from saage.runs.effect_kinds import Kind, Order
from saage.runs.effects import Effects, TimeLimit, TimeUp
from saage.runs.loop_orders import orders_of
from saage.values import counted, listed
from saage.workspace.merge import merge

_MOVE, _REASON = Kind("move", Move), Kind("exit_reason", str)
_ROUND, _BEGAN = Kind("round", int), Kind("began", bool)
_START: Kind[list[Any]] = Kind("start", list)  # a commit, and the near misses that are in it
_MERGED: Kind[list[Any]] = Kind("merged", list)  # a commit, and the paths in conflict
_FILES: Kind[list[Any]] = Kind("files", list)  # the experiment and the path that had them first
_REPEATED: Kind[list[Any]] = Kind("repeated", list)  # the arguments of `Policy.add_repeats`


def must_be_repeatable(scope: Scope) -> bool:
    """If so, experiments run one at a time, so that they end in the order that they began."""
    return scope.run.hooks.is_test


class _NoMoreWork(Exception):
    """The climb has ended, and an experiment needs a stage that has not finished."""


class Search:
    def __init__(
        self, scope: Scope, experimenter: Experimenter, journal: Journal, duration: float | None
    ) -> None:
        self._scope, self._experimenter, self._journal = scope, experimenter, journal
        self._duration, self._versions = duration, experimenter.versions
        self._policy: Policy = journal.policy
        self._running = experimenter.guard.running
        self._turns = Slots(1 if must_be_repeatable(scope) else self._policy.rules.candidates)
        self._repeating = Slots(1)
        self._more = [(place, order) for place, order in orders_of(scope.effects) if order.more]
        self._patient_from, self._is_over = 0, False

    async def run(self) -> str:
        """Returns why it stopped."""
        scope, policy, access = self._scope, self._policy, self._experimenter.setup.access
        for _, repeated in scope.effects.all_recorded(_REPEATED):
            policy.add_repeats(*repeated)
        self._find_twin(
            0, await in_thread(scope.effects, self._versions.fingerprint, self._versions.origin), ""
        )
        self._apply_more()
        begun = [plan for plan in policy.plans if plan.number not in policy.ended]
        self._running.update(plan.number for plan in begun)
        unfinished = [plan for plan in begun if policy.is_within_cap(plan.round)]
        limit = self._time_limit()
        limited = replace(scope, effects=scope.effects.limited(limit)) if limit else scope

        def next_branch() -> Branch | None:
            order = self._order_to_finish()
            if (order and order.is_stopped) or self._ending().recorded(_REASON) == "duration":
                return None
            if unfinished:
                return self._experiment(limited, unfinished.pop(0))
            return (
                None if self._reason_to_stop() or access.changed else self._next_experiment(limited)
            )

        try:
            await run_branches(scope.effects.recorder, next_branch, policy.rules.candidates)
        except TimeUp as stop:
            if stop.limit is not limit:
                raise
            self._ending().record(_REASON, "duration")
        reason = self._ending().recorded(_REASON) or self._reason_to_stop()
        # A holdout that has run may have changed the links itself.
        if access.changed and not (reason and scope.effects.at("held_out").effect):
            raise access.error()
        assert reason is not None
        await self._stop_running()
        return reason

    # When to stop

    def _order_to_finish(self) -> Order | None:
        return next((o for _, o in orders_of(self._scope.effects)[-1:] if not o.more), None)

    def _apply_more(self) -> None:
        """After `--more`, the limits count from the round that the climb had reached."""
        if not self._more:
            return
        policy, (place, order) = self._policy, self._more[-1]
        self._patient_from = place.at("after").remember(_ROUND, policy.last_round)
        earlier = (gain for gain in policy.gains if gain.plan.round <= self._patient_from)
        is_met = any(policy.reaches(policy.rules.target, gain) for gain in earlier)
        target = None if is_met else policy.rules.target
        policy.rules = policy.rules._replace(rounds=self._patient_from + order.more, target=target)

    def _time_limit(self) -> TimeLimit | None:
        if self._duration is None:
            return None
        limit = self._scope.time_limit(self._duration)
        renewals = (place.effect.clock for place, _ in self._more if place.effect)
        return limit._replace(since=max((limit.since, *renewals)))

    def _ending(self) -> Effects:
        """Where the reason for ending is recorded, so that a resume does not restart `duration`."""
        state = len(self._policy.plans), len(self._more), self._duration
        return self._scope.effects.at("ending" + "".join(f"[{each}]" for each in state))

    def _reason_to_stop(self) -> str | None:
        reason = self._policy.reason_to_stop(self._patient_from)
        return "finish" if self._order_to_finish() and reason != "target" else reason

    async def _stop_running(self) -> None:
        if not (numbers := sorted(self._running)):
            return
        recorder = self._scope.effects.recorder
        await stop_commands(recorder, [self._scope.path])
        withdraw_gates(recorder, self._scope.path)
        self._is_over, stopped = True, 0
        for plan in (self._policy.plans[number - 1] for number in numbers):
            try:  # what it has scored so far may be enough for a verdict
                await self._experiment(self._scope, plan)
            except _NoMoreWork:
                await self._end(plan, Trial("", ""), Verdict("stopped"), [])
                stopped += 1
        if stopped:
            text = f"{counted(stopped, 'experiment')} did not finish, and will not count"
            notice_once(self._ending().at("told"), f"{self._scope.path}: {text}")

    # One experiment

    def _next_experiment(self, climb: Scope) -> Branch:
        """Plan it now: the branch starts later, and by then the best may have changed."""
        try:
            climb.effects.check(budget=False)
        except (Halt, TimeUp) as stop:
            return _raise(stop)  # as a branch, so that running experiments are not cancelled
        plan = self._journal.begin(self._policy.next_plan())
        self._running.add(plan.number)
        return self._experiment(climb, plan)

    async def _experiment(self, climb: Scope, plan: Plan) -> None:
        scope = self._scope_of(climb, plan)
        async with self._turns.held(climb):
            if plan.candidates == 1:
                result = await self._part(scope, "round", partial(self._compete, plan, None))
            else:
                work = partial(self._begin, plan)
                first = await self._part(scope, "candidate", work, concurrent=True)
                in_round = replace(scope, prefix=f"{climb.prefix}[{plan.round}]")
                result = await self._compete(plan, first, in_round)
            verdict = Verdict(*result["verdict"])
            await self._end(plan, Trial.read(result["trial"]), verdict, result["worktrees"])

    async def _part(
        self,
        scope: Scope,
        type_: str,
        work: Callable[[Scope], Awaitable[dict[str, Any]]],
        concurrent: bool = False,
    ) -> dict[str, Any]:
        if self._is_over and not scope.finished(scope.prefix):
            raise _NoMoreWork
        return await result_of_part(scope, type_, work, concurrent=concurrent)

    def _scope_of(self, climb: Scope, plan: Plan) -> Scope:
        """Its steps see what the gains before it wrote."""
        climb.iteration(plan.round, self._policy.rules.rounds)
        scope = climb.layered(iteration=plan.round, experiment=plan.number)
        for gain in self._policy.gains:
            scope.restore(gain.trial.writes, gain.trial.inner)
            if gain.plan.number == plan.best:
                break
        return replace(scope, prefix=path_of(climb.prefix, plan))

    async def _begin(self, plan: Plan, scope: Scope) -> dict[str, Any]:
        """Propose or combine, and evaluate once."""
        experimenter, find = self._experimenter, partial(self._find_twin, plan.number)
        start, near_misses = await once(scope.effects.at("start"), _START, self._start, plan)
        trial = experimenter.new_trial(scope, start, parents=[plan.best, *near_misses])
        if near_misses[1:] and not (await experimenter.unless_repeated(scope, trial, find)).reason:
            trial = replace(trial, summary=prompts.combination(self._policy, near_misses))
            base = self._policy.ended[plan.best].trial.commit
            return (await experimenter.score(scope, trial, 1, base)).stored()
        proposer = scope
        if has_agent(experimenter.setup.propose):
            from saage.engine.search.experiment_tool import read_experiment_tool

            notes = prompts.briefing(self._policy, experimenter.setup, plan, near_misses)
            tools = (*scope.tools, read_experiment_tool(self._scope, self._journal))
            proposer = replace(scope, prompt_notes=(*scope.prompt_notes, *notes), tools=tools)
        trial = await experimenter.propose(scope, proposer, replace(trial, start=start), find)
        return trial.stored()

    def _start(self, plan: Plan) -> list[Any]:
        """The best, with those of the near misses that can be merged onto it."""
        ended, merged = self._policy.ended, []
        start = self._versions.inputs(ended[plan.best].trial)
        for number in plan.near_misses:
            commit, conflicts = self._merged(start, ended[number].trial)
            if not conflicts and not self._versions.repository.is_same(commit, start):
                start = commit
                merged.append(number)
        return [start, merged]

    def _merged(self, onto: str, trial: Trial, *, alone: bool = False) -> list[Any]:
        """`onto` with the trial's change, and the paths in conflict."""
        versions, best = self._versions, self._policy.ended[trial.parents[0]].trial
        old = trial.start if alone else versions.inputs(best)
        return [*merge(versions.repository, old, onto, trial.proposal or versions.inputs(trial))]

    async def _compete(
        self, plan: Plan, first: dict[str, Any] | None, scope: Scope
    ) -> dict[str, Any]:
        """Make the policy's moves until it gives its verdict."""
        trial = _trial_of(plan, first or await self._begin(plan, scope))
        unmerged: Trial | None = None  # to go back to, if its merge is discarded
        made: list[Move] = []
        worktrees, remark = [trial.worktree], ""
        while True:
            if trial.reason and unmerged:
                trial, unmerged = unmerged, None
            place = self._journal.place(plan).at(f"move[{len(made) + 1}]")
            if (move := place.recorded(_MOVE)) is None:
                objection = self._experimenter.guard.objection(plan.number)
                trial = replace(trial, reason=objection or trial.reason)
                if isinstance(choice := self._policy.next_move(trial, made), Verdict):
                    break
                move = place.record(_MOVE, choice)
            made.append(move)
            stage = partial(self._stage, scope, plan, made)
            if move.action == "best":
                await self._repeat_best(scope, plan, made)
            elif move.action == "confirm":
                score = partial(self._experimenter.score, trial=trial, repeats=move.repeats)
                trial = await stage(score)
            elif move.action == "verify":
                trial = await stage(partial(self._verify, trial, move))
            else:
                try:
                    merged = await stage(partial(self._merge, plan, trial, move))
                except _NoMoreWork:
                    continue  # it may beat the best as it is
                worktrees.append(merged.worktree)
                if self._policy.is_as_good(merged, trial):
                    trial, unmerged = merged, unmerged or trial
                elif merged.reason and merged.twin is None and move.action == "merge":
                    remark = f"; on top of experiment {move.best}, {merged.reason}"
        reason = choice.reason + remark if choice.fate == "missed" else choice.reason
        return {"trial": trial.stored(), "verdict": [choice.fate, reason], "worktrees": worktrees}

    async def _stage(
        self, scope: Scope, plan: Plan, made: list[Move], work: Callable[[Scope], Awaitable[Trial]]
    ) -> Trial:
        """Do the latest move, at a path such as `climb[7]/confirm[2]`."""
        *earlier, kind = (move.action.replace("alone", "merge") for move in made)
        part = Part(id="", kind="confirmation" if kind == "confirm" else kind)
        name = f"{kind}-{earlier.count(kind) + 1}" if kind in earlier else kind

        async def stored(part: Scope) -> dict[str, Any]:
            return (await work(part)).stored()

        own = replace(scope, prefix=scope.segment(name, plan.candidate, part))
        result = await self._part(own, part.type, stored, concurrent=plan.candidates > 1)
        return _trial_of(plan, result)

    async def _merge(self, plan: Plan, own: Trial, move: Move, scope: Scope) -> Trial:
        experimenter, best = self._experimenter, self._policy.ended[move.best].trial

        def merging() -> list[Any]:
            return self._merged(self._versions.inputs(best), own, alone=move.action == "alone")

        commit, conflicts = await once(scope.effects.at("merged"), _MERGED, merging)
        parents = [move.best, *(own.parents[1:] if move.action == "merge" else ())]
        known = {name: getattr(own, name) for name in ("summary", "writes", "inner")}
        trial = experimenter.new_trial(scope, commit, parents=parents, **known)
        if conflicts:
            return replace(trial, reason=f"it conflicts in {listed(conflicts)}")
        trial = await experimenter.unless_repeated(
            scope, trial, partial(self._find_twin, plan.number)
        )
        return trial if trial.reason else await experimenter.score(scope, trial, 1, best.commit)

    async def _verify(self, trial: Trial, move: Move, scope: Scope) -> Trial:
        best = self._policy.ended[move.best].trial
        diff = await in_thread(scope.effects, self._journal.diff, best, trial)
        note = prompts.review(self._policy, self._experimenter.setup, best, trial, diff)
        return await self._experimenter.verify(scope, trial, best.commit, note)

    async def _repeat_best(self, scope: Scope, plan: Plan, made: list[Move]) -> None:
        policy, experimenter, move = self._policy, self._experimenter, made[-1]
        best, place = policy.ended[move.best], self._journal.place(plan)
        place = place.at(f"move[{len(made)}]")

        async def work(part: Scope) -> Trial:
            trial = replace(
                best.trial,
                worktree=experimenter.new_trial(part, "").worktree,
                scores=policy.scores_of(move.best),
                metrics={},
            )
            own = part.layered(iteration=best.plan.round, experiment=move.best)
            return await experimenter.score(own, trial, move.repeats)

        async with self._repeating.held(scope, has_begun=place.at("began").effect is not None):
            if place.at("repeated").effect or not policy.needs_repeats(move):
                return  # another experiment already had the best repeated
            place.at("began").remember(_BEGAN, True)
            trial = await self._stage(scope, plan, made, work)
            await in_thread(place, experimenter.worktree(trial).close)
            if not experimenter.guard.objection(plan.number):
                repeated = [move.best, trial.scores, bool(trial.reason)]
                policy.add_repeats(*place.at("repeated").record(_REPEATED, repeated))

    async def _end(self, plan: Plan, trial: Trial, verdict: Verdict, worktrees: list[str]) -> None:
        self._running.remove(plan.number)
        await self._journal.end(plan, trial, verdict, worktrees)

    def _find_twin(self, number: int, fingerprint: str, path: str) -> int | None:
        place = self._scope.effects.at(f"files[{fingerprint}]")
        twin, its_path = place.remember(_FILES, [number, path])
        ended = self._policy.ended.get(twin)
        if (ended and ended.fate == "stopped") or self._experimenter.guard.objection(twin):
            twin, its_path = place.record(_FILES, [number, path])
        return None if its_path == path else int(twin)


def _trial_of(plan: Plan, stored: dict[str, Any]) -> Trial:
    return Trial.read({"parents": [plan.best], **stored})  # 0.1.0 stored none


async def _raise(stop: BaseException) -> None:
    raise stop
