"""How each step stands, and what all its runs took together."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from saage.runs import paths
from saage.runs.history import GATE, History, StepState
from saage.runs.messages import Usage
from saage.runs.narration import loop_outcome
from saage.runs.records import RunStatus, StepStatus

Standing = StepStatus | Literal["running", "waiting", "unfinished"]

_NUMBERING = re.compile(r"\[[^\]]*\]")


class StepTotal(Struct):
    """All the runs of one step of the flow. Time and usage include the steps inside it."""

    name: str  # its id, after those of the steps round it
    id: str
    type: str
    depth: int
    runs: dict[str, int]  # by standing, or as `retired`
    seconds: float = 0.0
    usage: Usage = Usage()
    outcome: str = ""  # of a loop's latest run

    @property
    def tally(self) -> str:
        return ", ".join(f"{number:,} {standing}" for standing, number in self.runs.items())


class Standings:
    def __init__(self, history: History, status: RunStatus, now: float) -> None:
        """`now` is on the run's clock."""
        self._history, self._is_live, self._now = history, status == "running", now
        gates = {intent.step for intent in history.intents.values() if intent.kind == GATE}
        self._waiting = gates if status in ("running", "waiting", "interrupted") else set()
        if status == "waiting":
            self._waiting |= {outer for gate in gates for outer in paths.enclosing(gate)}

    def is_retired(self, state: StepState) -> bool:
        return self._history.steps.get(state.started.path) is not state

    def of(self, state: StepState) -> Standing:
        if state.finished is not None:
            return state.finished.status
        if not self._may_go_on(state):
            return "unfinished"
        if state.started.path in self._waiting:
            return "waiting"
        return "running" if self._is_live else "unfinished"

    def seconds(self, state: StepState) -> float | None:
        """None for a step that was given up, since no record tells when."""
        if state.finished is not None:
            return state.finished.seconds
        if not self._may_go_on(state):
            return None
        return round(self._history.time_used(state.started.path, state.started.clock, self._now), 3)

    def totals(self, states: Iterable[StepState]) -> list[StepTotal]:
        """In the flow's order: each step comes before those inside it."""
        totals: dict[str, StepTotal] = {}
        order: dict[str, tuple[int, ...]] = {paths.ROOT: ()}
        names = {paths.ROOT: paths.ROOT}  # by unnumbered path, in which not every part is a step
        for state in (state for state in states if state.started.id):
            started, place = state.started, _NUMBERING.sub("", state.started.path)
            if place not in names:
                outer = next(names[p] for p in reversed(paths.enclosing(place)) if p in names)
                name = names[place] = paths.join(outer, started.id)
                order.setdefault(name, (*order[outer], len(order)))
                total = StepTotal(name, started.id, started.type, len(order[outer]), {})
                totals.setdefault(name, total)
            self._add(totals[names[place]], state)
        return sorted(totals.values(), key=lambda total: order[total.name])

    def _add(self, total: StepTotal, state: StepState) -> None:
        standing = "retired" if self.is_retired(state) else self.of(state)
        total.runs[standing] = total.runs.get(standing, 0) + 1
        total.seconds = round(total.seconds + (self.seconds(state) or 0.0), 3)
        if state.usage is not None:
            total.usage += state.usage
        if standing != "retired":
            total.outcome = loop_outcome(state.finished.metrics) if state.finished else ""

    def _may_go_on(self, state: StepState) -> bool:
        outers = map(self._history.steps.get, paths.enclosing(state.started.path))
        return not self.is_retired(state) and not any(o and o.finished for o in outers)
