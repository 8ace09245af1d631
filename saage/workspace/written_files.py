"""Which files a run wrote, for its summary."""

from __future__ import annotations

import os
import time
from collections import deque
from contextlib import suppress

from saage.config import saage_home

MOST_FILES = 200
# A summary is not worth a long wait, and the shallow folders come first.
_PATIENCE_SECONDS = 0.25
_MACHINE_MADE = frozenset({"__pycache__", "node_modules", "site-packages"})


def files_written(workspace: str, since: float, venv: str) -> tuple[tuple[str, ...], bool]:
    """Files changed since that time, and whether there may be more than these."""
    skipped = {venv, str(saage_home())}
    found: list[str] = []
    folders = deque([workspace])
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if len(found) >= MOST_FILES or time.monotonic() > give_up:
                    return tuple(sorted(found)), True
                if entry.is_dir(follow_symlinks=False):
                    hidden = entry.name.startswith(".") and entry.name != ".github"
                    if not (hidden or entry.name in _MACHINE_MADE or entry.path in skipped):
                        folders.append(entry.path)
                elif entry.stat(follow_symlinks=False).st_mtime >= since:
                    found.append(os.path.relpath(entry.path, workspace))
    return tuple(sorted(found)), False
