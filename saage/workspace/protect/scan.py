"""Finds the paths that a step's `protect` covers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from saage.config import saage_home
from saage.workspace.protect.globs import Globs
from saage.workspace.walk import Walk


def walk(
    workspace: Path, globs: Globs, may_follow: Callable[[str], bool], others: Sequence[Path]
) -> Iterator[str]:
    """The matching files, links and folders, and the links that a glob passes through."""
    ours = {os.path.realpath(path) for path in (*others, saage_home())}
    # With each folder go the real folders that links were followed from, to stop at a circle.
    tree: Walk[tuple[str, tuple[str, ...]]] = Walk(str(workspace), ("", (str(workspace),)))
    for real_folder, (prefix, trail), entries in tree:
        for entry in entries:
            path = prefix + entry.name
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_folder:
                if globs.match(path) and entry.name != ".git":
                    yield path
            elif globs.skips(path) or entry.path in ours:
                continue
            elif not entry.is_symlink():
                if globs.match(f"{path}/"):
                    yield path
                if globs.may_hold(path):
                    tree.enter(entry.path, (f"{path}/", trail))
            elif globs.points_into(path):
                yield path
                real = os.path.realpath(entry)
                circles = any(Path(seen).is_relative_to(real) for seen in (*trail, real_folder))
                if may_follow(path) and not circles:
                    tree.enter(real, (f"{path}/", (*trail, real_folder)))


def folders_above(path: str) -> list[str]:
    return [] if os.path.isabs(path) else list(accumulate(path.split("/")[:-1], "{}/{}".format))


def target_of(workspace: Path, link: str) -> str:
    real = Path(os.path.realpath(workspace / link))
    if real == workspace:
        return ""
    return (real.relative_to(workspace) if real.is_relative_to(workspace) else real).as_posix()
