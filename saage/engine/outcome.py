"""What a step returns, and the exceptions that keep part of it when the step fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import UNSET, Struct
from msgspec.structs import replace

from saage.errors import FailureKind, StepError
from saage.runs.effects import TimeLimit, TimeUp
from saage.runs.records import Failure


class Outcome(Struct, kw_only=True):
    """The part of a step's record that the step provides. Its writes are in its store layer."""

    result: Any = UNSET
    result_of: str | None = None  # the step whose result this one shares
    metrics: dict[str, Any] = {}
    verdict: str | None = None
    passes: bool = False  # as a check
    feedback: str = ""
    failure: Failure | None = None
    tolerated_failures: tuple[Failure, ...] = ()
    causes: tuple[str, ...] = ()  # the steps to run again when this failed one is resumed
    is_skipped: bool = False


class StepFailed(StepError):
    """A failure that still has a result, metrics or feedback."""

    def __init__(
        self, kind: FailureKind, message: str, outcome: Outcome, never_tolerated: bool = False
    ) -> None:
        super().__init__(kind, message)
        self.outcome, self.never_tolerated = outcome, never_tolerated


class StepTimedOut(TimeUp):
    """A step's own timeout, with its partial outcome."""

    def __init__(self, limit: TimeLimit, outcome: Outcome) -> None:
        super().__init__(limit)
        self.outcome = outcome


@contextmanager
def kept_on_failure(path: str, outcome: Outcome) -> Iterator[None]:
    """If the step at `path` fails or times out in here, its record still has `outcome`."""
    try:
        yield
    except (StepFailed, StepTimedOut):
        raise
    except StepError as error:
        raise StepFailed(error.kind, str(error), outcome) from error
    except TimeUp as stop:
        if stop.limit.path != path:
            raise
        raise StepTimedOut(stop.limit, outcome) from stop


def failed(path: str, error: StepError) -> Outcome:
    """The outcome of the step at `path` when it fails with `error`."""
    outcome, never_tolerated = Outcome(), error.kind == "protected"
    if isinstance(error, StepFailed):
        outcome = error.outcome
        never_tolerated = never_tolerated or error.never_tolerated
    failure = Failure(error.kind, path, str(error), never_tolerated)
    outcome = replace(outcome, failure=failure, passes=False)
    if outcome.result is UNSET and outcome.result_of is None:
        outcome.result = None  # or an earlier success would look like this run's result
    return outcome


def timed_out(stop: TimeUp) -> Outcome:
    outcome = stop.outcome if isinstance(stop, StepTimedOut) else Outcome()
    if "iterations" in outcome.metrics:
        outcome.metrics["exit_reason"] = "timeout"
    message = f"it ran past its timeout of {stop.limit.seconds:g} s"
    return failed(stop.limit.path, StepFailed("timeout", message, outcome))
