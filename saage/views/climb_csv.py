"""The experiments of a run's climbs, one to a row, for a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from statistics import mean
from typing import Any

from saage.errors import UsageError
from saage.values import as_text, one_line, printable
from saage.views.climb import Climb, Experiment

# Where a spreadsheet would begin a formula, also one that splits cells at semicolons.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')
_LAST = ("parents", "commit", "path", "reason", "summary")


def as_csv(run_id: str, climbs: list[Climb]) -> str:
    if not climbs:
        raise UsageError(
            f"--format csv lists a hill_climb's experiments, and run {run_id} has none. "
            "For its steps, use --format jsonl."
        )
    rows = [_row(climb, experiment) for climb in climbs for experiment in climb.experiments]
    groups = {"repeat": 1, "metrics": 2, "holdout": 3, **dict.fromkeys(_LAST, 4)}
    names = dict.fromkeys(name for row in rows for name in row)
    columns = sorted(names, key=lambda name: groups.get(name.partition(".")[0], 0))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _row(climb: Climb, one: Experiment) -> dict[str, Any]:
    holdout = climb.holdout if one.counts and one is climb.best else {}
    return {
        "climb": climb.path,
        "experiment": one.number,
        "round": one.round,
        "candidate": one.candidate,
        "outcome": one.outcome,
        "metric": climb.metric,
        "goal": climb.goal,
        "score": one.score,
        **{f"repeat.{repeat}": score for repeat, score in enumerate(one.scores, 1)},
        **{f"metrics.{name}": _over_repeats(values) for name, values in one.metrics.items()},
        **{f"holdout.{name}": score for name, score in holdout.items()},
        **{name: getattr(one, name) for name in _LAST},
        "parents": " ".join(map(str, one.parents)),
    }


def _over_repeats(values: list[Any]) -> Any:
    """The mean of numbers, or else the last value."""
    values = [value for value in values if value is not None]
    if values and all(type(value) in (int, float) for value in values):
        return mean(values)
    return values[-1] if values else None


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, (int, float)):
        return value
    return _FORMULA.sub(r"\1'", one_line(printable(as_text(value))))
