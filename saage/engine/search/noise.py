"""Decides whether a gain is real or noise. Here a higher score is always better.

A gain of twice the standard error is not enough: the error is estimated from a few scores, and the
challenger is the luckiest of many. So a t-test must also pass, at a significance level that shrinks
with each challenger. By luck alone, the n-th challenger is the best so far with probability 1/(n +
1), and a greedy rule would keep it. This rule keeps it far less often, however long the climb.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, variance
from typing import Literal, NamedTuple

Scores = Sequence[float]  # by repeat

LEVEL = 0.008  # for all the tests of all the batches together, found by simulation
MOST_BATCHES = 3  # of `repeats`, on a close call


class Ruling(NamedTuple):
    action: Literal["keep", "drop", "repeat"]
    reason: str = ""  # why it is not a gain, or not yet


class Judge(NamedTuple):
    best: Scores
    rivals: Sequence[Scores]  # the earlier challengers of this best
    repeats: int
    most_repeats: int
    min_delta: float = 0.0

    def rule(self, scores: Scores) -> Ruling:
        size = min(len(scores), len(self.best))
        scores, best = scores[:size], self.best[:size]
        gain = fmean(scores) - fmean(best)
        if size < min(self.repeats, self.most_repeats):
            # A repeat's seed may be a hard one for all, or the best may have been lucky in it.
            reason = self._shortfall(max(gain, fmean(scores) - fmean(self.best)))
            return Ruling("drop" if reason else "repeat", reason)
        if reason := self._shortfall(gain):
            return Ruling("drop", reason)
        if size == 1 or self.repeats == 1:
            return Ruling("keep")
        spread = variance(scores) + variance(best)
        # All repeats since the last gain estimate the noise best, unless one is an outlier.
        groups = [scores, best, *(rival for rival in self.rivals if len(rival) > 1)]
        freedom = sum(len(group) - 1 for group in groups)
        pooled = 2 * sum(variance(group) * (len(group) - 1) for group in groups) / freedom
        paired = self._paired_spread(scores, best)
        tests = [(spread, 2 * (size - 1)), (pooled, freedom), (paired, size - 1)]
        if (error := math.sqrt(min(spread, paired) / size)) == 0:
            return Ruling("keep")
        doubt = f"its gain of {gain:.3g} could be noise (standard error {error:.2g})"
        if gain <= 2 * error:
            return Ruling("drop", doubt)
        chance = min(_t_tail(gain / math.sqrt(each / size), df) for each, df in tests if each)
        if chance < LEVEL / (len(self.rivals) + 2):
            return Ruling("keep")
        return Ruling("repeat" if size < self.most_repeats else "drop", doubt)

    def _shortfall(self, gain: float) -> str:
        if gain <= 0:
            return "worse" if gain < 0 else "no better"
        is_small = gain <= self.min_delta or math.isclose(gain, self.min_delta)
        return f"its gain of {gain:.3g} is not over min_delta" if is_small else ""

    def _paired_spread(self, scores: Scores, best: Scores) -> float:
        """The variance of the gain from repeat to repeat. What a seed does to both drops out."""
        spread = variance([ours - theirs for ours, theirs in zip(scores, best, strict=True)])
        if len(scores) >= self.most_repeats:
            return spread
        # Coarse scores, such as counts, can show the same gain several times in a row by chance.
        step = min(high - low for low, high in pairwise(sorted({*scores, *best})))
        return max(spread, step * step / 6)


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
