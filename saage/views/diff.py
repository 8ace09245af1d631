"""A git patch as files and numbered lines, for the `diff` macro in `parts.html`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cached_property

from markupsafe import Markup, escape
from msgspec import Struct

_ROW_CHARS = 2000  # a longer line continues in the next row, so that any line can come in parts
_PART_ROWS, _PART_CHARS = 1000, 100_000

_CUT = "[... cut: "  # as `head_and_tail` marks it
_SECTION = re.compile(rf"\n(?=diff --git |# |{re.escape(_CUT)})")
_HUNK = re.compile(r"@@ -(\d+)\S* \+(\d+)")
_KINDS = {"+": "added", "-": "removed", " ": "same", "\\": "remark"}
_MODES = {"120000": "link", "100755": "executable", "160000": "submodule"}
# Invisible, space-like and text-reordering characters, and bytes that are not UTF-8.
_UNSEEN = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\xa0\xad\u034f\u061c\u115f\u1160\u180e\u2000-\u200f\u2028-\u202f"
    "\u205f-\u206f\u3164\ud800-\udfff\ufe00-\ufe0d\ufeff\uffa0\ufff9-\ufffb\U000e0000-\U000e0fff]"
)


class Row(Struct, frozen=True, gc=False):
    kind: str  # added, removed, same, hunk or remark
    old: int | None
    new: int | None
    text: str  # with its sign
    goes_on: bool = False  # it is more of the row before it

    @property
    def html(self) -> Markup:
        line = self.text.removesuffix("\r")
        return marked(line) + ("" if line == self.text else Markup('<span class="cr"></span>'))


class FileDiff:
    def __init__(self, section: str, number: int) -> None:
        head, start, body = section.partition("\n@@")
        self.number, self._body = number, start + body
        self.path, self.facts = _path_in(head.partition("\n")[0]), list(_facts(head))
        if head.startswith(_CUT):  # what follows the cut belongs to a file whose name is lost
            self.path, self._body = "After a cut", "\n" + section
        self.added, self.removed = self._body.count("\n+"), self._body.count("\n-")

    @property
    def name(self) -> Markup:
        return marked(self.path)

    @property
    def has_lines(self) -> bool:
        return bool(self._body)

    @property
    def digits(self) -> int:
        """The number of digits in its highest line number, or one more."""
        hunk = _HUNK.match(self._body, last := self._body.rfind("\n@@") + 1)
        return len(
            str(max(map(int, hunk.groups() if hunk else "0")) + self._body.count("\n", last))
        )

    @cached_property
    def rows(self) -> list[Row]:
        rows = []
        old = new = 0  # the numbers of the next line; none, between a cut and the next hunk
        for line in self._body.split("\n")[1:]:
            kind = _KINDS.get(line[:1] or " ", "remark")
            if kind == "remark" and (hunk := _HUNK.match(line)):
                kind, old, new = "hunk", int(hunk[1]), int(hunk[2])
            left = old if old and kind in ("same", "removed") else None
            right = new if new and kind in ("same", "added") else None
            old, new = old + bool(left), new + bool(right)
            rows.append(Row(kind, left, right, line[:_ROW_CHARS]))
            if len(line) > _ROW_CHARS:
                starts = range(_ROW_CHARS, len(line), _ROW_CHARS)
                rows += (Row(kind, left, right, line[n : n + _ROW_CHARS], True) for n in starts)
        return rows

    @property
    def most_rows(self) -> int:
        """An upper bound on the number of rows, without parsing them."""
        return self._body.count("\n") + len(self._body) // _ROW_CHARS

    def part(self, start: int, end: int) -> list[Row]:
        """Rows `start` to `end`, cut short if they would be slow to show."""
        rows, size = self.rows[start : min(end, start + _PART_ROWS)], 0
        for count, row in enumerate(rows):
            if (size := size + len(row.text)) > _PART_CHARS:
                return rows[:count]
        return rows

    def row_of(self, line: int) -> int:
        """The first row at or after that line."""
        numbers = enumerate(map(self._line_of, self.rows))
        return next((row for row, at in numbers if at and at >= line), len(self.rows))

    def lines_between(self, start: int, end: int) -> tuple[int, int]:
        """The first and the last line among those rows."""
        rows = self.rows[start:end]
        first, last = (
            next(filter(None, map(self._line_of, each)), 0) for each in (rows, rows[::-1])
        )
        return first, last

    def _line_of(self, row: Row) -> int | None:
        """In the new file, or in the old one if that is gone."""
        return row.old if "deleted" in self.facts else row.new


class Patch:
    def __init__(self, text: str) -> None:
        self.files: list[FileDiff] = []
        self.notes: list[str] = []  # what the patch could not hold
        seen = set()
        for section in filter(None, _SECTION.split(text.removesuffix("\n"))):
            if section.startswith("# "):
                self.notes.append(section[2:])
                continue
            self.files.append(file := FileDiff(section, len(self.files)))
            if file.path in seen:
                file.facts.append("a later change")
            seen.add(file.path)
        self.file_count = len(seen)
        self.added = sum(file.added for file in self.files)
        self.removed = sum(file.removed for file in self.files)


def marked(text: str) -> Markup:
    """Escape as HTML, and highlight invisible characters so that a reviewer sees them."""
    return Markup(_UNSEEN.sub(_mark, escape(text)))


def _mark(found: re.Match[str]) -> str:
    code = ord(found[0])
    name = f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"&lt;U+{code:04X}&gt;"
    return f"<mark>{name}</mark>"


def _path_in(header: str) -> str:
    """With no renames both names are the same, so the second is the second half."""
    names = header.removeprefix("diff --git ")
    name = names[len(names) // 2 + 1 :]
    if name.startswith('"'):
        unescaped = os.fsencode(name[1:-1]).decode("unicode_escape", errors="replace")
        name = os.fsdecode(unescaped.encode("latin-1", errors="replace"))
    return name.removeprefix("b/")


def _facts(head: str) -> Iterator[str]:
    for line in head.split("\n")[1:]:
        match line.split(" "):
            case [("new" | "deleted") as word, "file", "mode", mode]:
                yield word
                yield from filter(None, [_MODES.get(mode)])
            case ["new", "mode", mode]:
                yield "made executable" if mode == "100755" else "no longer executable"
            case ["index", _, ("120000" | "160000") as mode]:
                yield _MODES[mode]
            case ["Binary", *_]:
                yield "binary"
