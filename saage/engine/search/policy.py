"""Chooses a climb's experiments: where they start, which of them is kept, and when to stop.

It is greedy: each round starts from the best so far. It touches neither git nor the ledger.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import asdict
from typing import Any, NamedTuple

from saage.engine.search import prompts
from saage.engine.search.experiment import Trial, average
from saage.engine.search.noise import Judge


class Rules(NamedTuple):
    goal: str  # max or min
    rounds: int
    candidates: int
    min_delta: float
    target: float | None
    patience: int | None


class Policy:
    def __init__(self, rules: Rules, baseline: Trial) -> None:
        self.rules, self.best = rules, baseline
        self._sign = 1 if rules.goal == "max" else -1
        self._last_gain = 0  # its round
        self._judge = Judge(rules.min_delta)
        self._judge.crown(self._signed(baseline))

    @property
    def best_score(self) -> float:
        return average(self.best["scores"])

    @property
    def base(self) -> str:
        """The commit that the next experiments start from."""
        return self.best["commit"]

    def reason_to_stop(self, next_round: int) -> str | None:
        rules = self.rules
        if rules.target is not None and self._sign * self.best_score >= self._sign * rules.target:
            return "target"
        if rules.patience is not None and next_round - self._last_gain > rules.patience:
            return "patience"
        return "max_iterations" if next_round > rules.rounds else None

    def advice(
        self, number: int, experiments: Sequence[Mapping[str, Any]], protect: Sequence[str]
    ) -> list[list[str]]:
        """For each experiment of round `number`, what its proposer is told."""
        so_far = prompts.tried_so_far(experiments, self.best_score, protect)
        total = self.rules.candidates
        if total == 1:
            return [[so_far]]
        return [[so_far, prompts.steering(number, n, total)] for n in range(1, total + 1)]

    async def choose(
        self, trials: list[Trial], confirm: Callable[[int, Trial], Awaitable[Trial]]
    ) -> dict[str, Any]:
        """A round's result: its trials, all but the winner with a reason, and the judge after them.

        `confirm` gives a numbered candidate its repeats. Nothing changes here until `accept`.
        """
        judge, signed, trials = copy(self._judge), self._signed, list(trials)
        scored = [index for index, trial in enumerate(trials) if not trial["reason"]]
        reasons = {i: judge.shortfall(signed(trials[i])[0]) for i in scored}
        winner = None
        for place in judge.contenders([signed(trials[i])[0] for i in scored]):
            index = scored[place]
            if winner is not None:
                reasons[index] = f"candidate {winner + 1} did better"
                continue
            trial = trials[index] = await confirm(index + 1, trials[index])
            reasons[index] = trial["reason"] or judge.challenge(signed(trial))
            winner = None if reasons[index] else index
        judged = [{**t, "reason": reasons.get(i, t["reason"])} for i, t in enumerate(trials)]
        return {"trials": judged, "judge": asdict(judge)}

    def discard(self, result: dict[str, Any], reason: str) -> dict[str, Any]:
        """A round's result with no winner, and with nothing learnt from its scores."""
        trials = [{**trial, "reason": reason} for trial in result["trials"]]
        return {"trials": trials, "judge": asdict(self._judge)}

    def accept(self, number: int, result: dict[str, Any]) -> Trial | None:
        """Take in the result of round `number`; returns its winner, if it has one."""
        self._judge = Judge(**result["judge"] | {"min_delta": self.rules.min_delta})
        winner: Trial | None = next((t for t in result["trials"] if not t["reason"]), None)
        if winner is not None:
            self.best, self._last_gain = winner, number
        return winner

    def _signed(self, trial: Trial) -> list[float]:
        return [self._sign * float(score) for score in trial["scores"]]
