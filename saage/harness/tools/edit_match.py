"""Finds the text that an edit replaces, or says what was near."""

from __future__ import annotations

import difflib
from collections import Counter, defaultdict

from saage.harness.tools.base import ToolError
from saage.harness.tools.text import surely_ascii, unix, visible

_SHOWN_LINES = 30
_LINE_CHARS = 300
_COMPARED_LINES = 5000  # by likeness, which is slow


def locate(old: str, text: str, shown: str, path: str, is_known: bool) -> tuple[int, int]:
    """The span of `old` in `text`. Errors tell only of `shown`, which has no secrets.

    `is_known` says whether the file's encoding is.
    """
    old, plain = unix(old), visible(unix(text))
    first = shown.find(old)
    if first < 0 or old not in plain:
        raise ToolError(f"`old` is not in {path}. {_nearest(old, shown)}")
    if not is_known and old not in (plain := surely_ascii(plain)):
        raise ToolError(
            f"{path} is not UTF-8, and `old` may be part of a character of several bytes there"
            f" (line {_lines_of(old, shown)}). Start `old` further from the text that is not"
            " ASCII, or use a command that knows the file's encoding."
        )
    start = plain.find(old)
    if plain.find(old, start + 1) >= 0:
        raise ToolError(
            f"`old` stands in {path} more than once (lines {_lines_of(old, shown)})."
            " Take in nearby lines to make it unique."
        )
    return _offset(text, plain, start), _offset(text, plain, start + len(old))


def _offset(text: str, plain: str, index: int) -> int:
    """Where `plain[index]` lies in `text`, which may also have CRs."""
    row, column = plain.count("\n", 0, index), index - plain.rfind("\n", 0, index) - 1
    return len(text) - len(text.split("\n", row)[-1]) + column


def _lines_of(old: str, shown: str) -> str:
    lines: list[int] = []
    at = -1
    while len(lines) < 10 and (at := shown.find(old, at + 1)) >= 0:
        lines.append(shown.count("\n", 0, at) + 1)
    return ", ".join(map(str, dict.fromkeys(lines))) + (", ..." if at >= 0 else "")


def _nearest(old: str, shown: str) -> str:
    lines, wanted = shown.split("\n"), old.strip("\n").split("\n")[:_SHOWN_LINES]
    squeezed, sought = list(map(_squeeze, lines)), list(map(_squeeze, wanted))
    start = _most_lines_shared(sought, squeezed)
    if start is None:
        start = _most_alike(sought, squeezed)
    if start is None:
        return "Nothing like it is there; read the file again."
    near = lines[start : start + len(wanted)]
    only_spaces = squeezed[start : start + len(wanted)] == sought and near != wanted
    hint = ", which differs in white space" if only_spaces else ""
    excerpt = "\n".join(line[:_LINE_CHARS] for line in near)
    return f"The nearest text is at line {start + 1}{hint}:\n{excerpt}"


def _squeeze(line: str) -> str:
    return "".join(line[:_LINE_CHARS].split())


def _most_lines_shared(sought: list[str], lines: list[str]) -> int | None:
    """Each line that both have votes, by its length, for the start that it implies."""
    places = defaultdict(list)
    for index, line in enumerate(sought):
        places[line].append(index)
    votes: Counter[int] = Counter()
    for row, line in enumerate(lines):
        for index in places.get(line, ()) if line else ():
            votes[max(row - index, 0)] += len(line)
    return votes.most_common(1)[0][0] if votes else None


def _most_alike(sought: list[str], lines: list[str]) -> int | None:
    longest = max(sought, key=len)
    holding = [line for line in lines if longest and longest in line]
    alike = holding or difflib.get_close_matches(longest, lines[:_COMPARED_LINES], n=1)
    return max(lines.index(alike[0]) - sought.index(longest), 0) if alike and longest else None
