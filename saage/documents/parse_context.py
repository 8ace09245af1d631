"""How a file's problems are found: the checks that types carry, and the list that they add to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from msgspec import Struct, field

from saage.documents.nodes import Node
from saage.errors import InvalidFile, Problem, did_you_mean

MAX_SUGGESTIONS = 50  # each costs a pass over the known names


class Mark(Struct, frozen=True, eq=False):
    """Goes in `Annotated`, to give a key a short form, a check, or a meaning for later checks."""

    expand: Callable[[Node], Node] | None = None  # rewrites a short form as the full one
    short_form: Mapping[str, Any] | None = None  # the JSON Schema of that short form
    check: Callable[[Any], str | None] | None = None  # what is wrong with a value, if anything
    narrow: Mapping[str, Any] | None = None  # what JSON Schema can say of that check


class MarkedValue(NamedTuple):
    """A marked value that passed its check."""

    mark: Mark
    value: Any
    node: Node
    key: str


class Origin(NamedTuple):
    """Where a tagged record was written, and its marked values, less those of records inside."""

    record: Any  # kept alive, so that no other object gets its `id`
    node: Node
    marked: list[MarkedValue]


class ParseContext(Struct):
    """One file while it is read: where the reader is in it, and what it has found so far."""

    file: str
    # Like `Mark.expand`, for short forms whose meaning depends on the file.
    expanders: dict[Mark, Callable[[Node], Node]] = field(default_factory=dict)
    problems: dict[Problem, None] = field(default_factory=dict)  # an ordered set
    marked: list[MarkedValue] = field(default_factory=list)
    origins: dict[int, Origin] = field(default_factory=dict)  # by `id` of the record
    key: str = ""  # the key being read
    depth: int = 0  # how many tagged records enclose it
    skipped: int = 0  # how many values were reported and left out
    suggestions: int = 0

    def report(self, line: int, message: str, *, warning: bool = False) -> None:
        self.problems[Problem(self.file, line, message, warning)] = None

    def reject(self, node: Node, complaint: str) -> None:
        """Report what is wrong with the value of the current key."""
        self.skipped += 1
        if not node.broken:
            self.report(node.line, f"{repr(self.key) if self.key else 'the file'} {complaint}")

    def refuse(self, line: int, message: str) -> NoReturn:
        """Report a problem that ends the reading of the file."""
        self.report(line, message)
        raise InvalidFile(sorted(self.problems)) from None

    def suggest(self, word: str, known: Iterable[str]) -> str:
        self.suggestions += 1
        return did_you_mean(word[:100], known) if self.suggestions <= MAX_SUGGESTIONS else ""
