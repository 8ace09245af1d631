"""Tells a real gain from a lucky one.

Twice the standard error is not enough. It is estimated from a handful of scores, and the
challenger is the luckiest of many. So Student's t must also be less likely than a level that
shrinks with each challenger. The n-th is the best so far by luck with chance 1/(n + 1), which is
when a greedy rule keeps it; this one keeps it at most `SHARE` as often, however long the climb.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, variance

SHARE = 0.08


@dataclass
class Judge:
    """Holds the best so far. Here a higher score is always a better one."""

    min_delta: float = 0.0
    best: float = 0.0
    spread: float = 0.0  # the variance of the best's repeats
    challengers: int = 0  # since the last gain
    repeated: int = 0  # those of them that had their repeats
    their_spread: float = 0.0  # the sum of their variances

    def crown(self, scores: Sequence[float]) -> None:
        self.best, self.spread = mean(scores), variance(scores) if len(scores) > 1 else 0.0
        self.challengers, self.repeated, self.their_spread = 0, 0, 0.0

    def contenders(self, first_scores: Sequence[float]) -> list[int]:
        """Which of a round's scores deserve their repeats, best first. Ask once a round."""
        self.challengers += len(first_scores)
        ahead = (i for i, score in enumerate(first_scores) if not self.shortfall(score))
        return sorted(ahead, key=lambda index: -first_scores[index])

    def shortfall(self, score: float) -> str:
        """Why a score is no gain on the face of it; empty if it is one."""
        gain = score - self.best
        if gain <= 0:
            return "worse" if gain < 0 else "no better"
        is_small = gain <= self.min_delta or math.isclose(gain, self.min_delta)
        return f"its gain of {gain:.3g} is not over min_delta" if is_small else ""

    def challenge(self, scores: Sequence[float]) -> str:
        """Take `scores` as the new best, or else say why not."""
        doubt = self._doubt(scores) if len(scores) > 1 else ""
        reason = self.shortfall(mean(scores)) or doubt
        if not reason:
            self.crown(scores)
        return reason

    def _doubt(self, scores: Sequence[float]) -> str:
        gain, size, spread = mean(scores) - self.best, len(scores), variance(scores)
        self.repeated += 1
        self.their_spread += spread
        if (error := math.sqrt((self.spread + spread) / size)) == 0:
            return ""
        # All repeats since the last gain measure the noise best, unless one of them was wild.
        chance = min(
            _t_tail(
                gain / math.sqrt(2 * (self.spread + total) / groups / size), groups * (size - 1)
            )
            for total, groups in ((spread, 2), (self.their_spread, self.repeated + 1))
        )
        if gain > 2 * error and 2 * chance < SHARE / (self.challengers + 1):
            return ""
        return f"its gain of {gain:.3g} could be noise (standard error {error:.2g})"


def _t_tail(t: float, freedom: int) -> float:
    """The chance that Student's t exceeds `t`: the finite series for whole degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return (1 - ((angle + inside) * 2 / math.pi if is_odd else inside)) / 2
