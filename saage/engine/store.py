"""The shared store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from msgspec import UNSET

from saage.runs.history import History
from saage.runs.records import StepFinished

_VIEWS = {"results": attrgetter("result"), "step_metrics": attrgetter("step_metrics")}


class Store(Mapping[str, Any]):
    """Each step writes to its own layer, which becomes its record when it finishes.

    The enclosing step then applies that record, so a live run and a replay use the same code.
    """

    __slots__ = ("latest", "names", "parent", "provided")

    def __init__(
        self, parent: Store | None = None, provided: Mapping[str, Any] | None = None
    ) -> None:
        self.parent = parent
        self.names: dict[str, Any] = {}
        self.latest: dict[str, StepFinished] = {}  # by step id
        self.provided: Mapping[str, Any] = parent.provided if parent is not None else {}
        if provided:
            self.provided = {**self.provided, **provided}

    def apply(self, record: StepFinished, history: History) -> None:
        self.names.update(record.writes)
        self.latest.update(history.latest_runs(record))

    def absorb(self, layer: Store) -> None:
        self.names.update(layer.names)
        self.latest.update(layer.latest)

    def latest_run(self, step_id: str) -> StepFinished | None:
        return next((s.latest[step_id] for s in self.layers() if step_id in s.latest), None)

    def layers(self) -> Iterator[Store]:
        layer: Store | None = self
        while layer is not None:
            yield layer
            layer = layer.parent

    def __getitem__(self, name: str) -> Any:
        for layer in self.layers():
            if name in layer.names:
                return layer.names[name]
        if name in _VIEWS:
            return _ByStep(self, _VIEWS[name])
        return self.provided[name]

    def __iter__(self) -> Iterator[str]:
        names = (name for layer in self.layers() for name in layer.names)
        return iter(dict.fromkeys((*self.provided, *_VIEWS, *names)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _ByStep(Mapping[str, Any]):
    """`results` or `step_metrics`: a view of the latest run of each step."""

    def __init__(self, store: Store, read: Callable[[StepFinished], Any]) -> None:
        self._store, self._read = store, read

    def __getitem__(self, step_id: str) -> Any:
        record = self._store.latest_run(step_id)
        if record is None or (value := self._read(record)) is UNSET:
            raise KeyError(step_id)
        return value

    def __iter__(self) -> Iterator[str]:
        layers = reversed(list(self._store.layers()))
        ids = dict.fromkeys(step_id for layer in layers for step_id in layer.latest)
        return (step_id for step_id in ids if step_id in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
