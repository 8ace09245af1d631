"""A climb's scores as a chart, in text and as SVG, in the order that they were judged."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from saage.values import figures
from saage.views.climb import NO_SCORE, Climb, Experiment

_COLUMNS = 60
_FAR_DROPPED, _FAR_KEPT = 4, 10  # an outlier's distance from the rest, in spans of the rest
_LEGEND = {"*": "kept", "o": "dropped", ":": "repeats", "x": NO_SCORE}


class Scale(NamedTuple):
    """The y-axis. Outliers are left off it, since one diverged run would flatten the rest."""

    low: float
    high: float

    @classmethod
    def of(cls, climb: Climb) -> Scale:
        scored = [e for e in climb.experiments if e.score is not None]
        scale = cls._covering(scored)
        for start in range(1, len(scored) // 2 + 1):
            if scored[start].counts and (rest := cls._covering(scored[start:])).low < rest.high:
                earlier = _scores([e for e in scored[:start] if e.counts and not scale.misses(e)])
                if not any(map(rest._widened(_FAR_KEPT).holds, earlier)):
                    scale = rest
        return scale

    @classmethod
    def _covering(cls, scored: list[Experiment]) -> Scale:
        """A scale that covers the kept scores, the middle half of all scores, and any near them."""
        scores = sorted(_scores(scored)) or [0.0]
        quarter = (len(scores) + 2) // 4 if len(scores) > 3 else 0
        kept = [score for e in scored if e.counts for score in (*_scores([e]), *e.scores)]
        core = (*kept, scores[quarter], scores[-1 - quarter])
        reach = cls(min(core), max(core))._widened(_FAR_DROPPED)
        near = list(filter(reach.holds, (*scores, *(s for e in scored for s in e.scores))))
        return cls(min(near), max(near))

    def _widened(self, spans: int) -> Scale:
        reach = spans * (self.high - self.low) or math.inf
        return Scale(self.low - reach, self.high + reach)

    def holds(self, score: float) -> bool:
        return self.low <= score <= self.high

    def misses(self, experiment: Experiment) -> bool:
        return experiment.score is not None and not self.holds(experiment.score)

    def height(self, score: float) -> float:
        """From 0 to 1. Halved first, since the difference of two floats can overflow."""
        span = self.high / 2 - self.low / 2
        return min(max((score / 2 - self.low / 2) / span, 0.0), 1.0) if span else 0.5

    def beyond(self, climb: Climb) -> tuple[str, str]:
        """The labels of a row above the scale and of one below; empty for one with no score."""
        scores = set(_scores(climb.experiments))
        above = sorted(score for score in scores if score > self.high)
        below = sorted((score for score in scores if score < self.low), reverse=True)
        high, low = (
            (sign if off[1:] else "") + figures(off[0], *self)[0] if off else ""
            for sign, off in ((">=", above), ("<=", below))
        )
        return high, low


def _scores(experiments: list[Experiment]) -> list[float]:
    return [e.score for e in experiments if e.score is not None]


def text_chart(climb: Climb, rows: int) -> Iterator[str]:
    scale, count = Scale.of(climb), len(climb.experiments)
    rows = rows if scale.low < scale.high else 1
    stride = min(3.0, _COLUMNS / count)
    width = int((count - 1) * stride) + 1
    grid, axis = [[" "] * width for _ in range(rows + 2)], ["-"] * width

    def row_of(score: float) -> int:
        if not scale.holds(score):
            return 0 if score > scale.high else rows + 1
        return 1 + round((1 - scale.height(score)) * (rows - 1))

    columns = [(int(place * stride), e) for place, e in enumerate(climb.experiments)]
    for column, experiment in columns:
        if experiment.scores and not scale.misses(experiment):
            top, bottom = row_of(max(experiment.scores)), row_of(min(experiment.scores))
            for row in grid[max(top, 1) : min(bottom, rows) + 1]:
                row[column] = ":"
    for column, experiment in sorted(columns, key=lambda each: each[1].counts):  # the kept on top
        if experiment.score is None:
            axis[column] = "x"
        else:
            grid[row_of(experiment.score)][column] = "*" if experiment.counts else "o"
    (above, below), (low, high) = scale.beyond(climb), figures(*scale)
    labels = {0: above, 1: high, rows: low, rows + 1: below}
    margin = max(map(len, labels.values()))
    for number, marks in enumerate(grid):
        label, is_inside = labels.get(number, ""), 1 <= number <= rows
        if is_inside or label:
            yield f"{label:>{margin}} {'|' if is_inside else '~'} {''.join(marks)}".rstrip()
    yield f"{'':>{margin}} +-{''.join(axis)}"
    drawn = {mark for marks in (*grid, axis) for mark in marks}
    legend = [f"{mark} {text}" for mark, text in _LEGEND.items() if mark in drawn]
    if above or below:
        legend.append("~ off the scale")
    yield f"{'':>{margin}}   {'   '.join(legend)}"


class Point(NamedTuple):
    experiment: Experiment
    x: float  # in percent, so that the SVG takes any width and its text keeps its size
    y: float
    bar: tuple[float, float] | None  # from its highest repeat to its lowest


class Plot:
    """The coordinates for the SVG in `chart.html`."""

    def __init__(self, climb: Climb) -> None:
        self._scale = scale = Scale.of(climb)
        above, below = scale.beyond(climb)
        self.top = 42 if above else 12
        self.bottom = self.top + (210 if scale.low < scale.high else 40)
        self._unscored = self.bottom + (54 if below else 24)
        ticks = _ticks(scale)
        self.rules = list(zip(map(self._y, ticks), figures(*ticks), strict=True))
        has_unscored = any(e.score is None for e in climb.experiments)
        outside = {12: above, self.bottom + 30: below, self._unscored: has_unscored and NO_SCORE}
        self.outside = [(y, label) for y, label in outside.items() if label]
        labels = self.rules + self.outside
        self.breaks = [y for y, on in ((self.top - 15, above), (self.bottom + 15, below)) if on]
        self.margin = max(len(label) for _, label in labels) + 2  # in characters
        self.height = max(self.bottom, *(y for y, _ in labels)) + 32

        count = len(climb.experiments)
        self.size = 1.0 if count <= 40 else 0.75 if count <= 150 else 0.5
        self.points = [
            self._point(experiment, round(100 * (place + 0.5) / count, 3))
            for place, experiment in enumerate(climb.experiments)
        ]
        self.by_number = {point.experiment.number: point for point in self.points}
        self.gains = [point for point in self.points if point.experiment.counts]
        self.numbered = self.points[:: 1 if count <= 13 else math.ceil(_step(count / 7))]

    def _point(self, experiment: Experiment, x: float) -> Point:
        scores, bar = experiment.scores, None
        if experiment.score is None:
            return Point(experiment, x, self._unscored, None)
        if len(set(scores)) > 1 and self._scale.holds(experiment.score):
            bar = max(self._y(max(scores)), self.top), min(self._y(min(scores)), self.bottom)
        return Point(experiment, x, self._y(experiment.score), bar)

    def _y(self, score: float) -> float:
        if not self._scale.holds(score):
            return self.top - 30 if score > self._scale.high else self.bottom + 30
        return round(self.bottom - (self.bottom - self.top) * self._scale.height(score), 1)


def _ticks(scale: Scale) -> list[float]:
    """A few round numbers on the scale, or its ends where floats cannot hold any."""
    least = (scale.high - scale.low) / 8
    if not max(abs(scale.low) * 1e-13, 1e-300) < least < 1e300:
        return sorted(set(scale))
    step = _step(least)
    multiples = range(math.ceil(scale.low / step - 1e-6), math.floor(scale.high / step + 1e-6) + 1)
    return [min(max(n * step, scale.low), scale.high) for n in multiples]


def _step(least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(n * power for n in (1, 2, 5, 10, 20) if n * power >= least)
