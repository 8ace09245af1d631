"""A `hill_climb`'s experiments, and charts of their scores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from saage.runs.codec import Codec
from saage.runs.effect_kinds import EXPERIMENT
from saage.runs.history import History
from saage.values import counted

_COLUMNS = 60


class Experiment(Struct, frozen=True):
    number: int  # its place on the chart; the baseline is 0
    round: int
    candidate: int | None
    score: float | None  # None unless it is finite
    kept: bool
    reason: str
    summary: str
    commit: str | None
    diff: str

    @property
    def outcome(self) -> str:
        return "baseline" if self.round == 0 else "kept" if self.kept else "dropped"

    @property
    def counts(self) -> bool:
        """Whether it became the best so far."""
        return self.score is not None and (self.kept or self.round == 0)


class Climb(Struct, frozen=True):
    path: str
    metric: str
    goal: str
    experiments: list[Experiment]

    @property
    def headline(self) -> str:
        scores = [figure(e.score) for e in self.experiments if e.counts] or [figure(None)]
        tried = [e for e in self.experiments if e.round]
        kept = sum(e.kept for e in tried)
        moved = f"from {scores[0]} to {scores[-1]}" if kept else f"stayed at {scores[0]}"
        share = f"{kept} of {counted(len(tried), 'experiment')} kept"
        return f"{self.metric} ({self.goal}) {moved}; {share}"


def climbs(history: History) -> list[Climb]:
    found, codec = [], Codec(Path())  # an experiment names no log
    for path, state in history.steps.items():
        if state.started.type == "hill_climb":
            effects = (effect for _, effect in state.effects.values() if effect.kind == EXPERIMENT)
            values = [codec.decode_value(effect.value, EXPERIMENT.value_type) for effect in effects]
            values.sort(key=lambda value: (value["round"], value.get("candidate") or 0))
            if values:
                experiments = [_experiment(*numbered) for numbered in enumerate(values)]
                found.append(Climb(path, values[0]["metric"], values[0]["goal"], experiments))
    return found


def _experiment(number: int, value: dict[str, Any]) -> Experiment:
    score = value["score"]
    return Experiment(
        number=number,
        round=value["round"],
        candidate=value.get("candidate"),
        score=float(score) if isinstance(score, (int, float)) and math.isfinite(score) else None,
        kept=value["kept"],
        reason=value.get("reason") or "",
        summary=value.get("summary") or "",
        commit=value.get("commit"),
        diff=value.get("diff") or "",
    )


def figure(score: float | None) -> str:
    return "no score" if score is None else f"{score:.6g}"


class Scale(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, climb: Climb) -> Scale:
        """Outliers are left off the scale, or one diverged training would flatten the rest."""
        scores = sorted(e.score for e in climb.experiments if e.score is not None) or [0.0]
        kept = [e.score for e in climb.experiments if e.counts and e.score is not None]
        quarter = (len(scores) + 2) // 4 if len(scores) > 3 else 0
        core = (*kept, scores[quarter], scores[-1 - quarter])
        low, high = min(core), max(core)
        reach = 4 * (high - low) or math.inf
        near = [score for score in scores if low - reach <= score <= high + reach]
        return cls(near[0], near[-1])

    def height(self, score: float) -> float:
        """From 0 to 1. Halved first, since the difference of two floats can overflow."""
        span = self.high / 2 - self.low / 2
        return min(max((score / 2 - self.low / 2) / span, 0.0), 1.0) if span else 0.5

    def holds(self, score: float) -> bool:
        return self.low <= score <= self.high


def text_chart(climb: Climb, rows: int) -> Iterator[str]:
    scale, count = Scale.of(climb), len(climb.experiments)
    rows = rows if scale.low < scale.high else 1
    stride = min(3.0, _COLUMNS / count)
    width = int((count - 1) * stride) + 1
    grid, axis = [[" "] * width for _ in range(rows)], ["-"] * width
    for experiment in sorted(climb.experiments, key=lambda e: e.counts):  # the kept go on top
        column, score = int(experiment.number * stride), experiment.score
        if score is None:
            axis[column] = "x"
        else:
            mark = "*" if experiment.counts else "o" if scale.holds(score) else "!"
            grid[round((1 - scale.height(score)) * (rows - 1))][column] = mark
    labels = {0: figure(scale.high), rows - 1: figure(scale.low)}
    margin = max(map(len, labels.values()))
    for row, marks in enumerate(grid):
        yield f"{labels.get(row, ''):>{margin}} | {''.join(marks)}".rstrip()
    yield f"{'':>{margin}} +-{''.join(axis)}"
    drawn = {mark for marks in (*grid, axis) for mark in marks}
    legend = {"*": "kept", "o": "dropped", "!": "dropped, off the scale", "x": "no score"}
    yield f"{'':>{margin}}   " + "   ".join(f"{m} {t}" for m, t in legend.items() if m in drawn)
