"""What a fetch needs to know of a run's climbs: their commits, and their best's kept files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from saage.remote.checkpoint_mirror import RUN, Listing, Snapshot, files_under
from saage.runs.effect_kinds import EXPERIMENT
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.workspace.worktree import SHELF

Experiments = dict[str, list[dict[str, Any]]]  # by climb, in the order that they were judged


def history_at(folder: RunFolder, snapshot: Snapshot) -> History:
    """The ledger here may be later, and name a best whose files the snapshot lacks."""
    history, reader = History(), LedgerReader(folder)
    for _ in history.follow(reader):
        if reader.offset >= snapshot.ledger_size:
            break
    return history


def experiments_of(folder: RunFolder, history: History) -> Experiments:
    decode, found = LedgerReader(folder).codec.decode_value, {}
    for path, state in history.steps.items():
        effects = [effect for _, effect in state.effects.values() if effect.kind == EXPERIMENT]
        if effects:
            found[path] = [decode(effect.value, EXPERIMENT.value_type) for effect in effects]
    return found


def kept_files(
    history: History, experiments: Experiments, listing: Listing
) -> Iterator[tuple[str, Listing]]:
    """For each climb whose best is not merged yet: a folder name, and that best's kept files."""
    for climb, records in experiments.items():
        best = next(record for record in reversed(records) if record["kept"])
        shelf, names = _shelf_of(history, climb, best)
        files = files_under(listing, f"{RUN}{shelf}/")
        if kept := {name: files[name] for name in names if name in files}:
            # Named for the experiment, so that a later fetch cannot mix two of them.
            number = best.get("number", best["round"])
            yield f"{re.sub(r'[^A-Za-z0-9_]+', '-', climb).strip('-')}-{number}", kept


def _shelf_of(history: History, climb: str, best: dict[str, Any]) -> tuple[str, list[str]]:
    if "shelf" in best:
        return best["shelf"], best["kept_files"]
    result = history.finished(f"{climb}[{best['round']}]").result  # where earlier versions had it
    trial = result["trials"][best["candidate"] - 1] if best["round"] else result
    return f"{SHELF}/{trial['worktree']}", trial["kept"]
