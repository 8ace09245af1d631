"""One round of a climb: runs the experiments that the policy asks for, and has it choose."""

from __future__ import annotations

from functools import partial
from typing import Any

from msgspec.structs import replace

from saage.engine.branches import run_branches
from saage.engine.node import Part, result_of_part
from saage.engine.protect import protecting
from saage.engine.scope import Scope
from saage.engine.search.experiment import Experimenter, Setup, Trial
from saage.engine.search.policy import Policy
from saage.errors import StepError
from saage.runs.effect_kinds import Kind

_CONFIRMATION = Part(id="", kind="confirmation")

_STOPS = Kind("stops", int)  # 0.1.0 read the protected files anew after each


async def play_round(
    setup: Setup, policy: Policy, advice: list[list[str]], scope: Scope
) -> dict[str, Any]:
    """The result for `Policy.accept`. `scope` is that of the round's own part."""
    experimenter = Experimenter(setup, policy.base, scope.effects)
    result = None
    # An absolute path reaches the workspace's own files, which the holdout will use.
    stops = scope.this_try().at("stops")
    stopped = stops.recorded(_STOPS) or 0
    workspace = replace(scope, effects=stops.at(f"workspace[{stopped}]"))
    try:
        async with protecting(workspace, setup.protect):
            trials = await _run_candidates(scope, experimenter, advice)
            result = await policy.choose(trials, partial(_confirm, scope, experimenter))
    except StepError as error:
        if result is None:
            raise
        reason = f"in the workspace itself, {error}"
        scope.warn(f"{scope.prefix} is discarded: {reason}")
        return policy.discard(result, reason)
    return result


async def _run_candidates(
    scope: Scope, experimenter: Experimenter, advice: list[list[str]]
) -> list[Trial]:
    if len(advice) == 1:
        return [await experimenter.run(scope, advice[0])]
    trials: dict[int, Trial] = {}

    async def run(candidate: int) -> None:
        own = replace(scope, prefix=f"{scope.prefix}[{candidate}]")
        work = partial(experimenter.run, advice=advice[candidate - 1])
        trials[candidate] = await result_of_part(own, "candidate", work, concurrent=True)

    pending = map(run, range(1, len(advice) + 1))
    await run_branches(scope.effects.recorder, lambda: next(pending, None), len(advice))
    if any(trial["tainted"] for trial in trials.values()):
        for candidate, trial in trials.items():
            reason = trial["reason"] or "a rival changed protected files that all of them share"
            trials[candidate] = {**trial, "reason": reason}
    return [trials[candidate] for candidate in sorted(trials)]


async def _confirm(scope: Scope, experimenter: Experimenter, candidate: int, first: Trial) -> Trial:
    if experimenter.setup.repeats == 1:
        return first
    own = replace(scope, prefix=scope.segment("confirm", candidate, _CONFIRMATION))
    return await result_of_part(own, _CONFIRMATION.type, partial(experimenter.repeat, first=first))
