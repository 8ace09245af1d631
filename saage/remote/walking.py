"""Folders as git sees them, whether or not they are repositories."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from saage.config import saage_home
from saage.workspace.git import GitError, UserGit

CACHES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
PRIVATE = re.compile(r"\.env(\.(?!example$|sample$|template$).*)?|\.(ssh|aws|netrc|saage)")


def is_private(path: Path, top: Path) -> bool:
    """Whether it is, or lies in, a usual place for credentials below `top`."""
    is_ours = path.is_relative_to(home := saage_home().resolve()) and not top.is_relative_to(home)
    return is_ours or any(map(PRIVATE.fullmatch, path.relative_to(top).parts))


def is_venv(path: str) -> bool:
    return any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


class Seen(NamedTuple):
    entry: os.DirEntry[str]
    is_ignored: bool  # by git, or as a virtual environment; the walk does not enter it
    top: str  # the folder whose rules hold here


class Walker:
    def __init__(self, skipped: Collection[str] = ()) -> None:
        self.skipped = skipped

    def walk(self, top: str, *, with_git: bool) -> Iterator[Seen]:
        waiting = [(top, top, self._ignored(top))]
        while waiting:
            folder, base, unwanted = waiting.pop()
            entries = self._entries(folder)
            if folder != top and any(entry.name == ".git" for entry in entries):
                base, unwanted = folder, self._ignored(folder)
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.name == ".git" and not with_git:
                    continue
                is_ignored = entry.path in unwanted or (is_folder and is_venv(entry.path))
                yield Seen(entry, is_ignored, base)
                if is_folder and not is_ignored and entry.path not in self.skipped:
                    waiting.append((entry.path, base, unwanted))

    def everything(self, top: str) -> Iterator[os.DirEntry[str]]:
        """All under `top`, ignored or not."""
        waiting = [top]
        while waiting:
            for entry in self._entries(waiting.pop()):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not is_venv(entry.path):
                    waiting.append(entry.path)

    def close(self) -> None:
        if "_scratch" in vars(self):
            self._scratch.cleanup()

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                return [e for e in entries if e.name not in CACHES and e.path not in self.skipped]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []

    def _ignored(self, folder: str) -> set[str]:
        try:
            names = UserGit(Path(folder)).ignored()
        except GitError:
            names = ["./"]
        if "./" in names:  # no repository has it, so only its own .gitignore files count
            options = ("--git-dir", self._scratch.name, "--work-tree", ".")
            names = UserGit(Path(folder), options=options).ignored()
        return {os.path.normpath(os.path.join(folder, name)) for name in names}

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        scratch = tempfile.TemporaryDirectory(prefix="saage-")
        UserGit(Path(scratch.name))("init", "--quiet", "--bare", "--template=")
        return scratch
