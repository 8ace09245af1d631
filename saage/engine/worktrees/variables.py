"""The variables that make Python in a worktree use that worktree's code, with the shared venv."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from saage.runs.records import Settings


def variables_in(
    tops: Iterable[Path], links: Mapping[str, str], settings: Settings
) -> dict[str, str]:
    """`tops` are the worktree's own, and then those of the folders that it is a copy of."""
    hook = str(Path(__file__).with_name("python"))
    copied = (*tops, settings.origin.top) if settings.origin else tops
    variables = {
        "SAAGE_WORKTREE": os.pathsep.join(map(str, copied)),
        "PYTHONPATH": os.pathsep.join(filter(None, (hook, os.environ.get("PYTHONPATH")))),
    }
    if os.path.realpath(settings.venv) in map(os.path.realpath, links.values()):
        variables["UV_NO_SYNC"] = "1"  # else `uv run` points the shared venv at this worktree
    return variables
