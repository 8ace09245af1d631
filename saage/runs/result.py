"""A run's result: its status, store and outputs, read from its ledger alone."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from msgspec import UNSET

from saage.errors import Halt, UsageError
from saage.runs import paths
from saage.runs.effect_kinds import QUESTION
from saage.runs.history import History
from saage.runs.messages import Usage
from saage.runs.output import CommandResult
from saage.runs.records import Failure, RunStatus, StepFinished
from saage.values import entries

_LEAST_BYTES = 4096  # the least that a log counts for, since opening it has a cost
# Steps inside these write to a private store, not to the flow's.
_PRIVATE = frozenset({"for_each", "flow", "hill_climb"})
_READ_AT_ONCE = 32 * 1024 * 1024  # bytes of commands' kept output


class PlainCopy:
    """A lazy copy as dicts and lists. Unlike `values.plain`, it keeps `nan` and numeric keys."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored

    @cached_property
    def made(self) -> dict[str, Any]:
        try:
            return {name: self._copy(value) for name, value in self.stored.items()}
        except Halt as error:
            raise UsageError(f"{error}. Read a large result before you prune its run.") from None

    def make_if_within(self, most_bytes: float) -> None:
        """Copy now if the values read logs, which may be pruned, of at most `most_bytes` in all."""
        total = 0
        for total in accumulate(self._log_bytes(self.stored)):
            if total > most_bytes:
                return
        if total:
            _ = self.made

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._copy(item) for key, item in entries(value)}
        return list(map(self._copy, value)) if isinstance(value, (list, tuple)) else value

    def _log_bytes(self, value: Any) -> Iterator[int]:
        if isinstance(value, CommandResult):
            for stream in (value.output.stdout, value.output.stderr):
                if stream.log:
                    yield max(stream.size, _LEAST_BYTES)
        elif isinstance(value, (dict, list, tuple)):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._log_bytes(item)


class _Values:
    """A field that may be given a `PlainCopy`, which is then made on first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, result: object, values: dict[str, Any] | PlainCopy) -> None:
        vars(result)[self._name] = values

    def __get__(self, result: object, owner: type) -> dict[str, Any]:
        values: dict[str, Any] | PlainCopy = vars(result)[self._name]
        return values.made if isinstance(values, PlainCopy) else values


@dataclass(frozen=True)
class OpenGate:
    path: str
    prompt: str


@dataclass(frozen=True)
class OpenQuestion(OpenGate):
    """An agent's `ask_user`, which `say` answers."""

    step: str
    command: str


@dataclass(frozen=True)
class OpenMessage(OpenQuestion):
    """A chat that is waiting for the next message. Its prompt is the latest reply."""


def open_gates(history: History) -> list[OpenGate]:
    gates = []
    for question in history.questions():
        path, step, part = question.path, question.step, question.part
        prompt = QUESTION.read(question)
        if not part or paths.PERMISSION in part:
            gates.append(OpenGate(path, prompt))
        elif part.startswith(paths.MESSAGE):
            say = f"saage say {history.created.run_id} MESSAGE"
            gates.append(OpenMessage(path, prompt, step, say))
        else:
            command = ["saage", "say", history.created.run_id, "--to", step, "ANSWER"]
            gates.append(OpenQuestion(path, prompt, step, shlex.join(command)))
    return gates


@dataclass(frozen=True)
class RunResult:
    run_id: str
    status: RunStatus
    shared: dict[str, Any]
    outputs: dict[str, Any]
    usage: Usage
    tolerated: list[Failure]
    error: Failure | None
    gates: list[OpenGate]
    warnings: list[str]

    @classmethod
    def of(cls, history: History, *, live: bool = False) -> RunResult:
        ended, status = history.ended, status_of(history, live=live)
        outputs = history.finished(paths.ROOT).result if status == "completed" else {}
        return cls(
            run_id=history.created.run_id,
            status=status,
            shared=_shared(history),
            outputs=outputs,
            usage=history.usage,
            tolerated=history.tolerated(),
            error=ended.error if ended else None,
            gates=open_gates(history),
            warnings=history.warnings,
        )

    def plain(self, most_bytes: float = _READ_AT_ONCE) -> RunResult:
        """A copy for a Python caller, with plain dicts and lists that outlast the run's folder.

        If the saved output is over `most_bytes`, it is only read on first use.
        """
        shared, outputs = PlainCopy(self.shared), PlainCopy(self.outputs)
        for values in (shared, outputs):
            with suppress(UsageError):  # a lost log must not hide the run's status
                values.make_if_within(most_bytes)
        return replace(self, shared=shared, outputs=outputs)  # type: ignore[arg-type]

    def _stored(self, name: str) -> dict[str, Any]:
        values: dict[str, Any] | PlainCopy = vars(self)[name]
        return values.stored if isinstance(values, PlainCopy) else values

    def as_json(self) -> dict[str, Any]:
        """The object that `--json` prints. Pass it through `saage.values.plain` to serialise it."""
        usage = self.usage
        return {
            "run_id": self.run_id,
            "status": self.status,
            "shared": self._stored("shared"),
            "outputs": self._stored("outputs"),
            "usage": {name: getattr(usage, name) for name in usage.__struct_fields__},
            "tolerated": [failure.as_json() for failure in self.tolerated],
            "error": self.error and self.error.as_json(),
            "gates": [vars(gate) for gate in self.gates],
        }


# Set here, since in the class they would count as defaults.
RunResult.shared, RunResult.outputs = _Values("shared"), _Values("outputs")  # type: ignore[assignment]


def status_of(history: History, *, live: bool) -> RunStatus:
    return history.ended.status if history.ended else "running" if live else "interrupted"


def provided_names(history: History) -> dict[str, Any]:
    """What every store has before its flow adds to it."""
    settings = history.opened.settings
    return {
        "workspace": settings.workspace,
        "flow_dir": history.created.flow_dir,
        "venv": settings.venv,
        # The bare name, so that the venv's interpreter wins once there is one.
        "python": "python" if os.name == "nt" else "python3",
        "run": {"id": history.created.run_id},
    }


def writers_of(history: History, name: str) -> Iterator[str]:
    """The finished steps that wrote a name to the flow's own store."""
    for path, state in history.steps.items():
        if state.finished and name in state.finished.writes and not state.has_children:
            outer = (history.steps.get(each) for each in paths.enclosing(path)[1:])
            if not any(each and each.started.type in _PRIVATE for each in outer):
                yield path


def _shared(history: History) -> dict[str, Any]:
    names = dict(history.opened.knobs)
    latest: dict[str, StepFinished] = {}
    for record in _outermost_finished(history):
        names.update(record.writes)
        latest.update(history.latest_runs(record))
    return {
        **provided_names(history),
        "results": {id_: r.result for id_, r in latest.items() if r.result is not UNSET},
        "step_metrics": {id_: record.step_metrics for id_, record in latest.items()},
        **names,
    }


def _outermost_finished(history: History) -> Iterator[StepFinished]:
    still_open = set()
    for path, state in history.steps.items():
        if path != paths.ROOT and history.parent(path) not in still_open:
            continue
        if state.finished is not None:
            yield state.finished
            if path == paths.ROOT:
                return
        elif path == paths.ROOT or state.started.type not in _PRIVATE:
            still_open.add(path)
