"""A `hill_climb`, read from the ledger: its experiments, its holdout and its best result."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from saage.runs import paths
from saage.runs.codec import Codec
from saage.runs.effect_kinds import EXPERIMENT, HOLDOUT, Kind
from saage.runs.folder import RunFolder
from saage.runs.history import History, StepState
from saage.runs.records import RunStatus
from saage.values import as_text, counted, figures, listed, one_line, plain

if TYPE_CHECKING:
    from saage.views.diff import Patch

NO_SCORE = "no score"

_CODEC = Codec(Path())  # a climb's records name no log
_LANDED: Kind[dict[str, Any]] = Kind("landing", dict)
_METRIC_CHARS = 200


class Experiment(Struct, frozen=True):
    number: int  # the baseline is 0
    round: int
    candidate: int | None
    score: float | None  # None unless it is finite
    kept: bool
    reason: str = ""
    summary: str = ""
    commit: str | None = None
    diff: str = ""
    path: str = ""
    scores: list[float] = []  # by repeat
    metrics: dict[str, list[Any]] = {}  # the evaluation's other captures, by repeat
    parents: list[int] = []  # the best that it was built on, then any near misses
    output: str = ""
    crashed: bool = False
    kept_files: list[str] = []
    kept_repeat: int | None = None

    @property
    def outcome(self) -> str:
        if self.round == 0:
            return "baseline"
        return "kept" if self.kept else "crashed" if self.crashed else "dropped"

    @property
    def patch(self) -> Patch:
        from saage.views.diff import Patch  # here, since every run's summary loads this file

        return Patch(self.diff)

    @property
    def counts(self) -> bool:
        """Whether it became the best so far."""
        return self.score is not None and (self.kept or self.round == 0)

    @property
    def facts(self) -> dict[str, str]:
        metrics = (
            f"{name}: {', '.join(one_line(as_text(value), _METRIC_CHARS) for value in values)}"
            for name, values in self.metrics.items()
        )
        facts = {
            "reason": self.reason,
            "summary": self.summary,
            "repeats": ", ".join(figures(*self.scores)) if self.scores[1:] else "",
            "metrics": "\n".join(metrics),
            "parents": ", ".join(map(str, self.parents)),
            "path": self.path,
            "commit": self.commit,
            "output": self.output,
        }
        return {name: fact for name, fact in facts.items() if fact}


class Unlanded(Struct, frozen=True):
    """Where to find the best result of a climb that stopped before merging it."""

    code: str  # empty if nothing has beaten the baseline
    files: str  # the folder of its kept files, if that is on this machine
    fetch: str  # the command that fetches both from a remote machine
    finish: str  # the command that merges them, if the run can continue


class Climb(Struct, frozen=True):
    path: str
    metric: str
    goal: str
    experiments: list[Experiment]  # in the order that they were judged
    holdout: dict[str, Any] = {}
    doubt: str = ""  # why the holdout disagrees with the gains
    unlanded: Unlanded | None = None

    @property
    def gains(self) -> list[Experiment]:
        """The baseline, then each that became the best."""
        return [experiment for experiment in self.experiments if experiment.counts]

    @property
    def best(self) -> Experiment:
        return (self.gains or self.experiments[:1])[-1]

    @property
    def headline(self) -> str:
        scores = [e.score for e in self.gains if e.score is not None]
        first, last = figures(scores[0], scores[-1]) if scores else (NO_SCORE, NO_SCORE)
        tried = [e for e in self.experiments if e.round]
        kept = sum(e.kept for e in tried)
        moved = f"from {first} to {last}" if kept else f"stayed at {first}"
        share = f"{kept} of {counted(len(tried), 'experiment')} kept"
        return f"{self.metric} ({self.goal}) {moved}; {share}"

    @property
    def shown(self) -> dict[float | None, str]:
        """Each experiment's score as text."""
        scores = [e.score for e in self.experiments if e.score is not None]
        return {None: NO_SCORE, **dict(zip(scores, figures(*scores), strict=True))}

    @property
    def facts(self) -> dict[str, str]:
        """The details to show under the headline."""
        best, facts = self.best, {}
        if self.holdout:
            facts["holdout"] = ", ".join(f"{name} {score}" for name, score in self.holdout.items())
        if self.doubt:
            facts["doubt"] = self.doubt
        if best.kept_files and best.kept_repeat and best.scores[1:]:
            repeat = f"repeat {best.kept_repeat} of {len(best.scores)}"
            scored = f"{self.metric} {figures(*best.scores)[best.kept_repeat - 1]}"
            facts["kept files"] = f"{listed(tuple(best.kept_files))}, from {repeat} ({scored})"
        if found := [e for e in self.gains if e.parents[1:]]:
            each = (f"{e.number} (from {' and '.join(map(str, e.parents[1:]))})" for e in found)
            facts["gains from near misses"] = listed(tuple(each), 5)
        return facts

    @property
    def stop(self) -> tuple[str, dict[str, str]]:
        """For one that is `unlanded`: a sentence, then places and commands by their titles."""
        best, left = self.best, self.unlanded or Unlanded("", "", "", "")
        scored = f"{self.metric} {self.shown[best.score]}"
        sentence = f"Nothing in {self.path} has beaten the baseline ({scored})."
        if best.round:
            which = f"experiment {best.number}, {scored}"
            sentence = f"The best of {self.path} ({which}) is not in the workspace."
        finish = "End the climb and merge it" if best.round else "End the climb there"
        facts = {
            "Its code, in git": left.code,
            "Its kept files": left.files,
            "Fetch it from the remote machine": left.fetch,
            finish: left.finish,
        }
        return sentence, {title: fact for title, fact in facts.items() if fact}


def climbs(history: History, folder: RunFolder, status: RunStatus) -> list[Climb]:
    """The run's climbs that have scored their baseline."""
    steps = (state for state in history.steps.values() if state.started.type == "hill_climb")
    return [climb for state in steps if (climb := _climb(state, history, folder, status))]


def stop_lines(found: list[Climb]) -> Iterator[str]:
    """Where the best result of each stopped climb is, and how to merge it."""
    for sentence, facts in (climb.stop for climb in found if climb.unlanded):
        yield sentence
        yield from (f"  {title}: {fact}" for title, fact in facts.items())


def _climb(
    state: StepState, history: History, folder: RunFolder, status: RunStatus
) -> Climb | None:
    if not (records := _recorded(state, EXPERIMENT)):
        return None
    line, best = ([record for record in records if record[1]["kept"]] or records)[-1]
    is_done = state.finished is not None and state.finished.failure is None

    def latest(kind: Kind[dict[str, Any]]) -> dict[str, Any]:
        """The latest such record, unless it is about an earlier best, as after `--more`."""
        at, value = max(_recorded(state, kind), key=lambda record: record[0], default=(0, {}))
        return value if is_done or at > line else {}

    has_landed = is_done or latest(_LANDED).get("blocked") == []
    holdout, path, unlanded = latest(HOLDOUT), state.started.path, None
    if not has_landed and status != "running":
        around = (history.steps.get(outer) for outer in (*paths.enclosing(path), path))
        is_past = any(step and step.finished and not step.finished.stops for step in around)
        unlanded = _unlanded(best, folder, can_finish=not is_past)
    return Climb(
        path=path,
        metric=best["metric"],
        goal=best["goal"],
        experiments=[_experiment(place, value) for place, (_, value) in enumerate(records)],
        holdout=plain(holdout.get("scores", {})),
        doubt=holdout.get("doubt", ""),
        unlanded=unlanded,
    )


def _recorded(state: StepState, kind: Kind[dict[str, Any]]) -> list[tuple[int, dict[str, Any]]]:
    """The values, with their ledger lines. A rewritten record keeps its position in the list."""
    return [
        (line, _CODEC.decode_value(effect.value, kind.value_type))
        for line, effect in state.effects.values()
        if effect.kind == kind
    ]


def _experiment(place: int, value: dict[str, Any]) -> Experiment:
    """A record of 0.1.0 has no number, and of its repeats only the mean."""
    fields = {key: plain(value[key]) for key in Experiment.__struct_fields__ if key in value}
    if not isinstance(fields["score"], (int, float)):  # `plain` makes text of a NaN
        fields["score"] = None
    return Experiment(**{"number": place, **fields})


def _unlanded(best: dict[str, Any], folder: RunFolder, can_finish: bool) -> Unlanded:
    shelf, has_gained = folder.path / best.get("shelf", ""), bool(best["round"])
    is_there = any(os.path.lexists(shelf / name) for name in best.get("kept_files", ()))
    return Unlanded(
        code=(best.get("where") or best["commit"]) if has_gained else "",
        files=str(shelf) if is_there else "",
        fetch=f"saage remote fetch {folder.id}" if folder.is_remote and has_gained else "",
        finish=f"saage finish {folder.id}" if can_finish else "",
    )
