"""Chooses a climb's experiments: where each starts, what is done with it next, and when to stop.

It touches neither git nor the ledger.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, takewhile
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct

from saage.engine.search.noise import MOST_BATCHES, Judge, Ruling
from saage.engine.search.trial import Trial

# How many experiments without a gain start exploration: at first, added per gain, and at most.
LEAST_STALL, MORE_STALL, MOST_STALL = 4, 6, 40
NEAR_MISSES, MOST_COMBINED = 24, 6
MERGES = 2


class Rules(NamedTuple):
    goal: str  # max or min
    rounds: int | None
    candidates: int
    repeats: int
    min_delta: float = 0.0
    explore: float = 0.0
    target: float | None = None
    patience: int | None = None
    verifies: bool = False


class Plan(Struct, frozen=True):
    """Where an experiment starts."""

    number: int
    round: int
    candidate: int
    candidates: int  # in its round
    best: int = 0
    seen: int = 0  # how many experiments had ended, the baseline included
    near_misses: tuple[int, ...] = ()  # one to build on, or several to combine


class Move(Struct, frozen=True, omit_defaults=True):
    """What is done next with an experiment that has a score."""

    # `alone` merges its change without the near miss under it; `best` gives the best more repeats.
    action: Literal["merge", "alone", "confirm", "best", "verify"]
    best: int
    repeats: int = 0  # how many scores to get to


Fate = Literal["kept", "missed", "discarded", "stopped"]


class Verdict(NamedTuple):
    fate: Fate
    reason: str = ""


class Experiment(NamedTuple):
    """An experiment that has ended."""

    plan: Plan
    trial: Trial
    fate: Fate
    reason: str
    last_round: int  # the latest that had begun by then


class Policy:
    def __init__(self, rules: Rules, baseline: Trial) -> None:
        self.rules = rules
        self.plans: list[Plan] = []
        self.best = Experiment(Plan(0, 0, 1, 1), baseline, "kept", "", 0)
        self.ended = {0: self.best}  # by number, in the order that they ended
        self.gains = [self.best]  # every experiment that became the best, in order
        self._sign = 1 if rules.goal == "max" else -1
        self._scores = {0: self._signed(baseline)}  # of each best, including any extra repeats
        self._exhausted: set[int] = set()  # the bests that cannot get more repeats
        self._rivals: list[list[float]] = []  # the scores since the last gain
        self._near: dict[int, float] = {}  # each near miss's gain over the best that it built on
        self._tried: Counter[tuple[int, ...]] = Counter()  # near misses, alone and in pairs
        self._stalled, self._stall = 0, LEAST_STALL  # experiments since the last gain; the limit
        self._explored = 0.0  # how far exploration is ahead of its share

    @property
    def last_round(self) -> int:
        return self.plans[-1].round if self.plans else 0

    def reaches(self, target: float | None, experiment: Experiment) -> bool:
        score = experiment.trial.score(self.rules.repeats) or 0
        return target is not None and self._sign * score >= self._sign * target

    def reason_to_stop(self, patient_from: int = 0) -> str | None:
        """Why no new experiment should start. A gain by a running experiment may change that."""
        rules, (round_, _, _) = self.rules, self._next_place()
        if self.reaches(rules.target, self.best):
            return "target"
        if rules.patience and round_ - max(self.best.last_round, patient_from) > rules.patience:
            return "patience"
        return None if self.is_within_cap(round_) else "max_iterations"

    def is_within_cap(self, round_: int) -> bool:
        return self.rules.rounds is None or round_ <= self.rules.rounds

    def next_plan(self) -> Plan:
        explores = self._stalled >= self._stall and self._explored + 0.5 <= self.rules.explore
        near_misses = self._to_explore() if explores else ()
        place, best = self._next_place(), self.best.plan.number
        return Plan(len(self.plans) + 1, *place, best, len(self.ended), near_misses)

    def begin(self, plan: Plan) -> None:
        self.plans.append(plan)
        self._explored = max(self._explored + bool(plan.near_misses) - self.rules.explore, -0.5)
        self._tried.update(combinations(sorted(plan.near_misses), 2))
        self._tried[plan.near_misses[:1]] += 1

    def next_move(self, trial: Trial, made: Sequence[Move]) -> Move | Verdict:
        if trial.reason:
            return Verdict("discarded", trial.reason)
        best, (built_on, *near_misses) = self.best.plan.number, trial.parents
        if near_misses and trial.start and not made:
            start = self._scores[built_on][0] + sum(self._near.get(n, 0) for n in near_misses)
            if self._signed(trial)[0] > start + 1e-9 * abs(start):
                return Move("alone", best)
        ruling = self._rule(trial, best)
        # A slow experiment could fall behind quick, small gains forever, so it may replace them.
        may_replace = ruling.action != "drop" and sum(m.action == "merge" for m in made) >= MERGES
        is_behind = built_on != best and Move("merge", best) not in made and not may_replace
        if is_behind and self._rule(trial, built_on).action != "drop":
            return Move("merge", best)
        if ruling.action == "repeat":
            repeats, has = self.rules.repeats, len(self._scores[best])
            wanted = (min(len(trial.scores), has) // repeats + 1) * repeats
            move = Move("best", best, wanted)
            return move if self.needs_repeats(move) else Move("confirm", best, min(wanted, has))
        if ruling.action == "drop":
            return Verdict("missed", ruling.reason)
        return (
            Move("verify", best) if self.rules.verifies and not trial.verified else Verdict("kept")
        )

    def is_as_good(self, merged: Trial, own: Trial) -> bool:
        """An experiment may do better without a newer best's change than with it."""
        return not merged.reason and self._signed(merged)[0] >= self._signed(own)[0]

    def needs_repeats(self, move: Move) -> bool:
        return len(self._scores[move.best]) < move.repeats and move.best not in self._exhausted

    def add_repeats(self, best: int, scores: Sequence[float], is_exhausted: bool) -> None:
        self._scores[best] = max(self._scores[best], [self._sign * s for s in scores], key=len)
        if is_exhausted:
            self._exhausted.add(best)

    def scores_of(self, best: int) -> list[float]:
        return [self._sign * score for score in self._scores[best]]

    def end(self, experiment: Experiment) -> None:
        number, trial = experiment.plan.number, experiment.trial
        self.ended[number] = experiment
        self._stalled += 1
        if experiment.fate == "kept":
            # If ordinary changes have brought gains, a stall is more likely to be bad luck.
            stall = LEAST_STALL if trial.parents[1:] else self._stall + MORE_STALL
            self._stalled, self._stall = 0, min(stall, MOST_STALL)
            self.best, self._scores[number], self._rivals = experiment, self._signed(trial), []
            later = takewhile(lambda gain: gain.plan.number != trial.parents[0], self.gains[::-1])
            self._near |= {gain.plan.number: self.gain(gain.trial) for gain in later}  # replaced
            self.gains.append(experiment)
            self._near = {n: gain for n, gain in self._near.items() if n not in trial.parents}
        elif experiment.fate == "missed":
            self._rivals.append(self._signed(trial))
            if trial.start:  # else it is a combination of others
                self._near[number] = self.gain(trial)
                self._near = dict(sorted(self._near.items(), key=_closest)[:NEAR_MISSES])

    def score_of(self, trial: Trial) -> float | None:
        """An experiment with the same files as another gets that one's score, once it has ended."""
        twin = None if trial.twin is None else self.ended.get(trial.twin)
        return (twin.trial if twin else trial).score(self.rules.repeats)

    def best_before(self, experiment: Experiment) -> float | None:
        parents = experiment.trial.parents
        return self.ended[parents[0]].trial.score(self.rules.repeats) if parents else None

    def gain(self, trial: Trial) -> float:
        """The mean gain over the best that it was built on, comparing the same repeats."""
        best = self._signed(self.ended[trial.parents[0]].trial)
        return fmean(a - b for a, b in zip(self._signed(trial), best, strict=False))

    def _next_place(self) -> tuple[int, int, int]:
        if self.plans and (last := self.plans[-1]).candidate < last.candidates:
            return last.round, last.candidate + 1, last.candidates
        return self.last_round + 1, 1, self.rules.candidates

    def _to_explore(self) -> tuple[int, ...]:
        """Alternates between one near miss to build on, and a group not yet tried together."""
        last = next((plan.near_misses for plan in reversed(self.plans) if plan.near_misses), ())
        if len(last) == 1 and len(group := self._to_combine()) > 1:
            return group
        return tuple(sorted(self._near, key=lambda one: self._tried[one,])[:1])

    def _to_combine(self) -> tuple[int, ...]:
        """Several at once, since one evaluation then tries every pair among them."""
        group: list[int] = []
        left = list(self._near)

        def new_pairs(one: int) -> int:
            others = (other for other in group or left if other != one)
            return sum(not self._tried[min(one, other), max(one, other)] for other in others)

        while left and len(group) < MOST_COMBINED and new_pairs(one := max(left, key=new_pairs)):
            group.append(one)
            left.remove(one)
        return tuple(group)

    def _rule(self, trial: Trial, best: int) -> Ruling:
        rules, scores = self.rules, self._scores[best]
        most = len(scores) if best in self._exhausted else rules.repeats * MOST_BATCHES
        judge = Judge(scores, self._rivals, rules.repeats, most, rules.min_delta)
        return judge.rule(self._signed(trial))

    def _signed(self, trial: Trial) -> list[float]:
        return [self._sign * float(score) for score in trial.scores]


def _closest(near_miss: tuple[int, float]) -> tuple[float, int]:
    number, gain = near_miss
    return -gain, -number
