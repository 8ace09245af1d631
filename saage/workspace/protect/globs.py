"""Which paths a step's `protect` covers, and which folders can hold any."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from saage.errors import StepError

# Tools write these in passing. They are covered only by a glob that names them.
_BY_PRODUCTS = {".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
# `tests/` means the project's, not those of every package that a step installs.
_INSTALLED = {".venv", "venv", "node_modules"}


class Globs:
    """Gitignore-style globs. Paths are relative, with forward slashes."""

    def __init__(self, globs: Sequence[str]) -> None:
        from pathspec import GitIgnoreSpec

        lines = [re.sub(r"^(!?)\./", r"\1/", glob.strip()) for glob in globs]
        wanted = [line.rstrip("/") for line in lines if not line.startswith("!")]
        self._named = {part for line in wanted for part in line.split("/")}
        if ".." in self._named:
            raise StepError("protected", "a `protect` glob cannot reach outside the workspace")
        try:
            self._spec = GitIgnoreSpec.from_lines(lines)
        except (ValueError, re.error) as error:
            raise StepError("protected", f"a `protect` glob is malformed: {error}") from None
        self._anchored = [line.lstrip("/").split("/") for line in wanted if "/" in line]
        self._anywhere = len(self._anchored) < len(wanted)

    def match(self, path: str) -> bool:
        """A folder's path ends in a slash. The folders above are taken as not skipped."""
        return self._spec.match_file(path)

    def skips(self, folder: str) -> bool:
        parent, _, name = folder.rpartition("/")
        if name in self._named:
            return False
        inside_protected = name in _INSTALLED and parent and self.match(f"{parent}/")
        return name in _BY_PRODUCTS or (name in _INSTALLED and not inside_protected)

    def may_hold(self, folder: str) -> bool:
        return self._anywhere or any(_leads(glob, folder, True) for glob in self._anchored)

    def points_into(self, folder: str) -> bool:
        """Whether a glob is about this very folder, and does not merely search everywhere."""
        named = any(_leads(glob, folder, False) for glob in self._anchored)
        return named or self.match(f"{folder}/")


def _leads(glob: Sequence[str], folder: str, at_any_depth: bool) -> bool:
    for pattern, name in zip(glob, folder.split("/"), strict=False):
        if pattern == "**":
            return at_any_depth
        # Gitignore's escapes and classes differ from fnmatch's; let the full match decide those.
        if not (re.search(r"[\\\[]", pattern) or fnmatchcase(name, pattern)):
            return False
    return True
