"""Budgets in dollars, tokens and time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from saage.errors import UsageError
from saage.runs import paths
from saage.runs.history import History
from saage.runs.messages import Usage
from saage.spec.flow import Budget
from saage.values import seconds


def parse_budget(pairs: Iterable[str]) -> Budget:
    """Read flags such as `usd=5`, `tokens=2000000` and `seconds=8h`."""
    readers = {"usd": float, "tokens": lambda text: int(float(text)), "seconds": seconds}
    limits: dict[str, Any] = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        try:
            limits[key] = readers[key](text.removeprefix("$"))
            valid = limits[key] >= 0
        except (KeyError, ValueError, OverflowError):
            valid = False
        if not valid:
            raise UsageError(f"--budget {pair}: write usd=5, tokens=2000000 or seconds=8h")
    return Budget(**limits)


def overridden(budget: Budget, flags: Budget) -> Budget:
    return msgspec.structs.replace(budget, **msgspec.to_builtins(flags))


def allowances(
    budget: Budget, history: History, path: str, now: float
) -> Iterator[tuple[str, float, float]]:
    """For each of its limits that model calls use up: the unit, the limit and what is spent."""
    state = history.steps[path]
    if budget.usd is not None:
        yield "usd", budget.usd, state.priced_usd + _rent(history, path, now)
    if budget.tokens is not None:
        yield "tokens", budget.tokens, (state.usage or Usage()).tokens


def overspent(budget: Budget, history: History, path: str, now: float) -> str | None:
    """Why the flow at `path` may spend no more, if that is so."""
    state = history.steps[path]
    usage = state.usage or Usage()
    if budget.usd is not None:
        if state.unpriced_at > history.opened.clock:
            return "the cost of a model call is unknown, so the usd budget cannot be kept"
        rent = _rent(history, path, now)
        if (dollars := state.priced_usd + rent) >= budget.usd:
            with_rent = f", with ${rent:.4f} of rent," if rent else ""
            return _spent("usd", f"${budget.usd:g}", f"${dollars:.4f}{with_rent}")
    if budget.tokens is not None and usage.tokens >= budget.tokens:
        return _spent("tokens", f"{budget.tokens:,} tokens", f"{usage.tokens:,}")
    if budget.seconds is not None:
        used = history.time_used(path, state.started.clock, now)
        if used >= (limit := seconds(budget.seconds)):
            return _spent("seconds", f"{limit:g} s", f"{used:.1f} s")
    return None


def _rent(history: History, path: str, now: float) -> float:
    return history.rent(now) if path == paths.ROOT else 0.0


def _spent(key: str, limit: str, used: str) -> str:
    return f"the budget of {limit} is spent ({used} used); raise it with `--budget {key}=N`"
