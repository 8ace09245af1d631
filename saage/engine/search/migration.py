"""Converts the rounds that 0.1.0 stored into today's records of experiments.

0.1.0 ran a round's candidates together, and recorded them as the round's result.
"""

from __future__ import annotations

from itertools import count, takewhile

from msgspec.structs import replace

from saage.engine.node import result_of_part
from saage.engine.scope import Scope
from saage.engine.search.journal import ENDED, PLAN, ending, place_of
from saage.engine.search.policy import Plan, Verdict
from saage.engine.search.trial import Trial
from saage.engine.worktrees.merge_target import PUBLISHED


async def migrate_rounds(scope: Scope, candidates: int) -> None:
    """Safe to run again, since a kill may interrupt it and `--from` may discard its records."""
    number = best = 0
    for round_ in count(1):
        path = f"{scope.prefix}[{round_}]"
        record = scope.finished(path)
        if record is None or "trials" not in (record.result or ()):
            break
        trials, before, base = record.result["trials"], number, best
        for candidate, stored in enumerate(trials, 1):
            plan = Plan(number := number + 1, round_, candidate, len(trials), base, before + 1)
            place, trial = place_of(scope.effects, plan), Trial.read(stored | {"parents": [base]})
            place.at("plan").remember(PLAN, plan)
            verdict = Verdict("discarded" if trial.reason else "kept", trial.reason)
            place.at("ended").remember(
                ENDED, ending(plan, trial, verdict, round_, [trial.worktree])
            )
            if verdict.fate == "kept":
                best = number
                if published := scope.effects.at(f"commit[{round_}]").recorded(PUBLISHED):
                    place.at("commit").remember(PUBLISHED, published)
    if record or not scope.started(path):
        return
    begun = list(takewhile(scope.started, (f"{path}[{n}]" for n in count(1))))
    size = max(len(begun), candidates) if begun else 1
    for candidate in range(1, size + 1):
        plan = Plan(number + candidate, round_, candidate, size, best, number + 1)
        place_of(scope.effects, plan).at("plan").remember(PLAN, plan)
    if begun:  # close the round's step, which is no longer used
        await result_of_part(replace(scope, prefix=path), "round", _nothing)


async def _nothing(_: Scope) -> None:
    return None
