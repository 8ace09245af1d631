"""Step paths, which name a place in a run: `climb[7]/build[2]/implement/turn[4]/tool[0]`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

ROOT = ""  # the flow itself
FINALLY = "finally:"  # plus a number: the path segment for one run of a `finally`
PROGRAM = "program["  # plus a number: the path segment for one start of an agent program
HAND_OFF = "hand_off["  # plus a number: the path segment for an agent that took a step over
MESSAGE = "message["  # plus a number: where a chat waits for that message, and records it
PERMISSION = "permission["  # plus a number: where an agent program asks for one, as at a gate

_SEPARATOR = re.compile(r"[/\[]")
_DIGITS = re.compile(r"(\d+)")
_INDEX = re.compile(r"\[\d+\]")


def join(parent: str, segment: str) -> str:
    return f"{parent}/{segment}" if parent and segment else parent or segment


def within(path: str, outer: str) -> bool:
    """Whether `path` is `outer` or is inside it."""
    return outer in (ROOT, path) or path.startswith((f"{outer}/", f"{outer}["))


def is_under(path: str, name: str) -> bool:
    """Whether `path` is inside a step called `name`: an id, a path, or the end of a path.

    A name without an iteration or item number matches all of them.
    """
    passes = r"(?:\[\d+\])*"
    start = "^" if name.startswith("/") else "(?:^|/)"
    pattern = "/".join(re.escape(segment) + passes for segment in name.strip("/").split("/"))
    return re.search(f"{start}{pattern}(?:/|$)", path) is not None


def within_any(path: str, outers: Collection[str]) -> bool:
    return any(outer in outers for outer in (path, *enclosing(path)))


def enclosing(path: str) -> list[str]:
    """The paths that enclose `path`, outermost first: `a[1]/b` gives the root, a and a[1]."""
    return [ROOT, *(path[: cut.start()] for cut in _SEPARATOR.finditer(path))] if path else []


def common(paths: Iterable[str]) -> str:
    """The innermost path that encloses all of them."""
    first, *others = paths
    outers = reversed((*enclosing(first), first))
    return next(outer for outer in outers if all(within(path, outer) for path in others))


def without_indexes(path: str) -> str:
    """The same for all iterations and items: `a[1]/b[2]` gives `a/b`."""
    return _INDEX.sub("", path)


def is_in_program(part: str) -> bool:
    """Whether an effect's part is inside a launch of an agent program."""
    return f"/{PROGRAM}" in f"/{part}"


def natural_order(path: str) -> list[str | int]:
    """A sort key that puts `a[9]` before `a[10]`."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(_DIGITS.split(path))]
