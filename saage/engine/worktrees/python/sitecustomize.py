"""Makes any Python that starts in a worktree import the worktree's code, not the workspace's.

This folder is on PYTHONPATH there. It runs in the user's interpreter, so it needs nothing recent.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The worktree, then the folders that it is a copy of.
_TOP, *_ORIGINS = os.environ.get("SAAGE_WORKTREE", "").split(os.pathsep)


def _moved(path: str) -> str:
    """The worktree's own copy of `path`, if it has one. What it only links to stays as it is."""
    real = os.path.realpath(path)
    for origin in _ORIGINS:
        if (real + os.sep).startswith(origin + os.sep):
            copy = _TOP + real[len(origin) :]
            if os.path.exists(copy) and os.path.realpath(copy) == copy:
                return copy
    return path


class _Finder:
    """For editable installs that put a finder of their own in place of a folder on the path."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(self) + 1 :]:
            spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                return self._redirected(spec)
        return None

    def _redirected(self, spec: ModuleSpec) -> ModuleSpec | None:
        if spec.has_location and spec.origin:
            folder, file = os.path.split(spec.origin)
            if folder not in self._folders:
                self._folders[folder] = _moved(folder)
            copy = os.path.join(self._folders[folder], file)
            if copy != spec.origin and os.path.exists(copy):
                return spec_from_file_location(spec.name, copy)
        else:  # a namespace package, or a module with no file
            folders = list(spec.submodule_search_locations or ())
            copies = list(map(_moved, folders))
            if copies != folders:
                spec.submodule_search_locations = copies
        return spec


def _install() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [_moved(entry) for entry in sys.path if entry != here]
    sys.meta_path.insert(0, _Finder())
    # The interpreter may have a sitecustomize of its own, which this one hides.
    own = sys.modules.pop(__name__)
    with suppress(ImportError):
        __import__(__name__)
    sys.modules[__name__ + "_saage"] = own
    sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _install()
