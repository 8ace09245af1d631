"""Merges a climb's best into the workspace, with its `keep` files."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from saage.engine.node import result_of_part
from saage.engine.scope import Scope
from saage.engine.search.experiment import Experimenter
from saage.engine.search.journal import Journal
from saage.engine.search.trial import Trial
from saage.engine.worktrees.merge_target import (
    COMMIT,
    MERGES,
    conflict_message,
    in_thread,
    once,
    tell,
    tell_dropped,
)
from saage.errors import StepError
from saage.files import write_whole
from saage.runs.effect_kinds import Kind
from saage.workspace.merge import move_aside
from saage.workspace.publish import whereabouts

_HAS_FILES = Kind("has_files", bool)


async def land(scope: Scope, experimenter: Experimenter, journal: Journal) -> str:
    """Returns what stood in the way, if anything did."""
    policy, target = journal.policy, experimenter.setup.target
    scope = replace(scope, effects=replace(scope.effects, limits=()))
    best, effects = policy.best.trial, scope.this_try().at(policy.best.trial.worktree)
    # What has landed is noted outside the ledger, since `--from` does not take a landing back.
    last = experimenter.worktree(policy.gains[0].trial)
    listing = target.repository.run_folder / "landed" / last.name
    landed = await once(effects.at("landed"), COMMIT, lambda: last.state.base)

    def has_files() -> bool:
        shelf = experimenter.worktree(best).shelf
        return landed == best.commit or all(os.path.lexists(shelf / name) for name in best.kept)

    if not await once(effects.at("has_files"), _HAS_FILES, has_files):
        best = replace(await _evaluated_again(scope, experimenter, journal), commit=best.commit)
    shelf = experimenter.worktree(best).shelf
    async with target.lock(scope):
        for number in range(1, MERGES + 1):
            at = effects.at(f"merge[{number}]")
            merged = await target.merge(at, landed, best.commit, experimenter.setup.reach.links)
            conflicts = merged.conflicts or await target.land(
                scope, at.at("landing"), merged, shelf, list(best.kept)
            )
            if merged.conflicts or not conflicts:
                break
    if conflicts:
        where = journal.published and whereabouts(target.repository, journal.published)
        hint = f"\n(the winner is on {where}; settle those files, then resume)" if where else ""
        return conflict_message(conflicts) + hint
    aside = target.repository.run_folder / "replaced" / f"before-{best.worktree}"
    if landed != best.commit or not listing.exists():
        await in_thread(effects, partial(_clear_earlier, target.top, listing, best.kept, aside))
    await in_thread(effects, partial(last.note, base=best.commit))
    if aside.exists():
        tell(effects.at("earlier"), f"an earlier winner's other `keep` files are in {aside}")
    tell_dropped(effects, best.dropped)
    return ""


async def _evaluated_again(scope: Scope, experimenter: Experimenter, journal: Journal) -> Trial:
    """For an earlier best that `--from` has brought back. Its `keep` files went with the run."""
    plan, best = journal.policy.best.plan, journal.policy.best.trial

    async def work(part: Scope) -> dict[str, Any]:
        part.warn("the winner's `keep` files are gone, so it is evaluated again to make them")
        trial = experimenter.new_trial(part, best.commit, writes=best.writes, inner=best.inner)
        trial = replace(trial, proposal=best.proposal, scores=best.scores[:-1])
        trial = await experimenter.score(part, trial, len(best.scores))
        if trial.reason:
            raise StepError("exit", f"the winner's `keep` files cannot be made: {trial.reason}")
        return trial.stored()

    own = scope.layered(iteration=plan.round, experiment=plan.number)
    own = replace(own, prefix=f"{scope.prefix}/again:{scope.try_number}")
    trial = Trial.read(await result_of_part(own, "again", work))
    await scope.effects.recorder.sync()
    await in_thread(scope.effects, partial(experimenter.worktree(trial).close, trial.kept))
    return trial


def _clear_earlier(top: Path, listing: Path, kept: Sequence[str], aside: Path) -> None:
    """Else the holdout could load a checkpoint of a winner that `--from` has undone."""
    earlier = json.loads(listing.read_bytes()) if listing.exists() else []
    for name in set(earlier).difference(kept):
        move_aside(top, name, aside)
    if kept or earlier:
        listing.parent.mkdir(exist_ok=True)
        write_whole(listing, json.dumps(list(kept)).encode())
