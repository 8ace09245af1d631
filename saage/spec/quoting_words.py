"""Follows the words and operators of a shell command: `case`, brackets, pipelines, arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

_BEFORE_A_COMMAND = frozenset(["!", "{", "do", "elif", "else", "if", "then", "until", "while"])
_COMPARISONS = frozenset(["-eq", "-ne", "-lt", "-le", "-gt", "-ge"])
_DECLARATIONS = frozenset(["declare", "local", "typeset"])


class _Hole(Protocol):
    integer: bool


class Grammar:
    def __init__(self) -> None:
        self.hides_a_status = False  # It has a pipeline that `pipefail` does not cover.
        self._pipefail = False
        self._open: list[str] = []  # "(", "[[", and a `case` as its "pattern" or its "branch".
        self._words: list[str] = []  # The command so far.
        self._last_holes: Sequence[_Hole] = ()
        self._redirecting = False

    @property
    def takes_many_words(self) -> bool:
        in_a_test = self._inside in ("pattern", "[[")
        return not (self._redirecting or in_a_test or self._words == ["case"])

    @property
    def _inside(self) -> str:
        return self._open[-1] if self._open else ""

    def word(self, word: str, holes: Sequence[_Hole]) -> None:
        words = self._words
        if self._redirecting:
            self._redirecting = False
        elif word == "esac" and not words and self._inside in ("pattern", "branch"):
            self._open.pop()
        elif self._inside == "pattern":
            words.append(word)
        elif word == "in" and len(words) == 2 and words[0] == "case":
            self._open.append("pattern")
            words.clear()
        elif word == "{" and words[:1] == ["function"]:
            words.clear()
        elif words or word not in _BEFORE_A_COMMAND:
            self._argument(word, holes)
            words.append(word)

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
        elif command == "set" and word == "pipefail":
            self._pipefail = previous.startswith("-")
        for hole in evaluated:
            hole.integer = True
        self._last_holes = holes

    def operator(self, operator: str) -> bool:
        """Take an operator; false if it is a `)` that closes nothing in here."""
        inside = self._inside
        if inside == "[[":
            return True
        self._redirecting = operator[0] in "<>"
        if self._redirecting or (operator == "\n" and self._words[:1] == ["case"]):
            return True
        if inside == "pattern":
            if operator == ")":
                self._open[-1] = "branch"
                self._words = []
            return True
        self._words = []
        if operator in ("|", "|&"):
            self.hides_a_status |= not self._pipefail
        elif operator in (";;", ";&", ";;&") and inside == "branch":
            self._open[-1] = "pattern"
        elif operator == "(":
            self._open.append(operator)
        elif operator == ")":
            if not inside:
                return False
            self._open.pop()
        return True
