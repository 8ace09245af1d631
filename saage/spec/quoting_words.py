"""Follows the words and operators of a shell command: `case`, brackets, pipelines, arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

_BEFORE_A_COMMAND = frozenset(
    ["!", "{", "do", "elif", "else", "if", "then", "time", "until", "while"]
)
_BEFORE_A_CONDITION = frozenset(["!", "elif", "if", "until", "while"])
_OPENERS = frozenset(["{", "case", "for", "if", "select", "until", "while"])
_CLOSERS = frozenset(["}", "done", "fi"])
_COMPARISONS = frozenset(["-eq", "-ne", "-lt", "-le", "-gt", "-ge"])
_DECLARATIONS = frozenset(["declare", "local", "typeset"])


class _Hole(Protocol):
    integer: bool


class Grammar:
    def __init__(self) -> None:
        self.start: int | None = None  # Where the current command of a pipeline began.
        self._outer_starts: list[int | None] = []  # Those of the compound commands round it.
        self._closed_too_many = False
        self.is_in_a_condition = False
        self._open: list[
            str
        ] = []  # "(", "[[", "array", and a `case` as its "pattern" or its "branch".
        self._words: list[str] = []  # The command so far.
        self._last_holes: Sequence[_Hole] = ()
        self._redirecting = False

    @property
    def takes_many_words(self) -> bool:
        in_a_test = self._inside in ("pattern", "[[")
        return not (self._redirecting or in_a_test or self._words == ["case"])

    @property
    def is_balanced(self) -> bool:
        return not (self._outer_starts or self._closed_too_many)

    @property
    def is_at_a_command(self) -> bool:
        return not self._words and self.takes_many_words

    @property
    def takes_a_pipe(self) -> bool:
        return self._inside not in ("pattern", "[[")

    @property
    def _inside(self) -> str:
        return self._open[-1] if self._open else ""

    def word(self, word: str, holes: Sequence[_Hole]) -> None:
        words = self._words
        if self._redirecting:
            self._redirecting = False
        elif self._inside == "array":
            words.append(word)
        elif word == "esac" and not words and self._inside in ("pattern", "branch"):
            self._open.pop()
            self._leave()
        elif self._inside == "pattern":
            words.append(word)
        elif word == "in" and len(words) == 2 and words[0] == "case":
            self._open.append("pattern")
            words.clear()
        elif (word, *words[:1]) == ("{", "function") or (word, *words[:-1]) == ("do", "for"):
            words.clear()
            self._keyword(word)
        else:
            if not words:
                self._keyword(word)
            if words or word not in _BEFORE_A_COMMAND:
                was_a_test = self._inside == "[["
                self._argument(word, holes)
                words.append(word)
                if was_a_test and self._inside != "[[":  # `then` may follow at once.
                    words.clear()

    def _keyword(self, word: str) -> None:
        self.is_in_a_condition |= word in _BEFORE_A_CONDITION
        if word in _OPENERS:
            self._enter()
        elif word in _CLOSERS:
            self._leave()
        elif word in _BEFORE_A_COMMAND and word != "time":
            self.start = None

    def _enter(self) -> None:
        self._outer_starts.append(self.start)
        self.start = None

    def _leave(self) -> None:
        self._closed_too_many |= not self._outer_starts
        self.start = self._outer_starts.pop() if self._outer_starts else None

    def _argument(self, word: str, holes: Sequence[_Hole]) -> None:
        command, previous = (self._words[0], self._words[-1]) if self._words else ("", "")
        # bash evaluates these arguments, however they are quoted, and `a[$(...)]` runs a command.
        evaluated: Sequence[_Hole] = ()
        if self._inside == "[[":
            if word == "]]":
                self._open.pop()
            elif word in _COMPARISONS:
                evaluated = self._last_holes
            elif previous in _COMPARISONS:
                evaluated = holes
        elif word == "[[" and not command:
            self._open.append(word)
        elif command == "let" or (command in _DECLARATIONS and self._words[1:2] == ["-i"]):
            evaluated = holes
        for hole in evaluated:
            hole.integer = True
        self._last_holes = holes

    def operator(self, operator: str) -> bool:
        """Take an operator; false if it is a `)` that closes nothing in here."""
        inside = self._inside
        if inside == "[[":
            return True
        self._redirecting = operator.startswith(("<", ">", "&>"))
        if self._redirecting or (operator == "\n" and self._words[:1] == ["case"]):
            return True
        if inside == "pattern":
            if operator == ")":
                self._open[-1] = "branch"
                self._words, self.start = [], None
            return True
        if inside == "array" or (operator == "(" and "".join(self._words[-1:]).endswith("=")):
            if operator == "(":
                self._open.append("array")
            elif operator == ")":
                self._open.pop()
            return True
        self._words = []
        if operator == "(":
            self._open.append(operator)
            self._enter()
        elif operator == ")":
            if not inside:
                return False
            self._open.pop()
            self._leave()
        else:
            self.start = None
            self.is_in_a_condition &= operator in ("|", "|&", "&&", "||")
            if operator in (";;", ";&", ";;&") and inside == "branch":
                self._open[-1] = "pattern"
        return True
