"""Reads a shell command just far enough to know how its holes are quoted, and its pipelines.

A parser that only takes valid, finished commands will not do: this one has to follow dash and
bash alike, accept anything, and rewrite the few constructs that could not hold a value.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Literal, NamedTuple

from msgspec import Struct, field

HOLE = "\0"  # The one character that no command can contain.
Quoting = Literal[
    "bare", "single", "double", "ansi", "operand", "document", "arithmetic", "comment"
]

# Compiled on first use: most commands need few of these, and start-up would pay for all.
_BLANKS = r"(?:[ \t]|\\\n)*"
_OPERATOR = r"<<<|<<-?|[<>]&|>[>|]|<>|;;&?|;&|&&|&>>?|\|[|&]?|[;&<>()\n]"
_DELIMITER = r"""(?:[^ \t\n;&|<>()'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*"""
_QUOTED = r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)\""""
_BACKTICKS = r"`((?:[^`\\]|\\.)*)(`?)"
_ANSI = r"\$'((?:[^'\\]|\\.)*)('?)"
_ORDINARY = r"""[^\0\\$`'" \t\n;&|<>()\[\]}]+"""
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_NAME_BEFORE_A_HOLE = rf"\$({_NAME})(?=(?:\\\n)*\0)"
_PARAMETER = r"\$\{[#!]?(?:[A-Za-z0-9_]+|[-@*#?$!])?"
_ELEMENT = r"[A-Za-z_][A-Za-z0-9_]*\[(?=[^\]\n]*\]\+?=)"
_BEFORE_A_PATTERN = r"[?*+@!]\Z"
_WORD_END = " \t\n;&|<>()"

_BEFORE_A_COMMAND = frozenset(
    ["!", "{", "do", "elif", "else", "if", "then", "time", "until", "while"]
)
_BEFORE_A_CONDITION = frozenset(["!", "elif", "if", "until", "while"])
_OPENERS = frozenset(["{", "case", "for", "if", "select", "until", "while"])
_CLOSERS = frozenset(["}", "done", "fi"])
_COMPARISONS = frozenset(["-eq", "-ne", "-lt", "-le", "-gt", "-ge"])
_DECLARATIONS = frozenset(["declare", "local", "typeset"])


class Unquotable(Exception):
    """A value, or a place for one, that cannot be kept as data."""


class Hole(Struct):
    """The place of one `{{ }}` in a command."""

    quoting: Quoting
    alone: bool = False  # It is a whole word, so a list may expand to several here.
    integer: bool = False  # The shell would evaluate the text here.
    globs: bool = False  # dash ignores the quotes of a `${v#pattern}` in a here-document.
    reread: bool = False  # In backticks, `${ }` or the like, where shells differ on quotes.


class Delimiter(Struct, frozen=True):
    """Opens or ends a here-document with holes. The word changes if a value contains it."""

    word: str


class Producer(NamedTuple):
    """A command that writes into a pipe. It ends at the `|`."""

    start: int
    end: int
    is_in_a_condition: bool


Piece = str | Hole | Delimiter


class _HereDocument(Struct):
    word: str
    quoted: bool
    strip_tabs: bool
    opener: int  # Where its three pieces start: the operator, blanks, the delimiter.


class _Grammar:
    """Follows words and operators, to know the context of each: `case`, brackets, pipelines."""

    def __init__(self) -> None:
        self.start: int | None = None  # Where the current command of a pipeline began.
        self._outer_starts: list[int | None] = []  # Those of the enclosing compound commands.
        self._closed_too_many = False
        self.is_in_a_condition = False
        # "(", "[[", "array", and a `case` as its "pattern" or its "branch".
        self._open: list[str] = []
        self._words: list[str] = []  # The command so far.
        self._last_holes: Sequence[Hole] = ()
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

    def word(self, word: str, holes: Sequence[Hole]) -> None:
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

    def _argument(self, word: str, holes: Sequence[Hole]) -> None:
        command, previous = (self._words[0], self._words[-1]) if self._words else ("", "")
        # bash evaluates these arguments, however they are quoted, and `a[$(...)]` runs a command.
        evaluated: Sequence[Hole] = ()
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


class Scanner(Struct):
    text: str
    is_document: bool = False
    at: int = 0
    pieces: list[Piece] = field(default_factory=list)
    producers: list[Producer] = field(default_factory=list)

    def commands(self, nested: bool = False) -> None:
        """Read to the end of the text or, if `nested`, past the `)` that closes a `$(`."""
        grammar = _Grammar()
        documents: list[_HereDocument] = []
        producers = []
        while self._take(_BLANKS) is not None and self.at < len(self.text):
            if grammar.start is None:
                grammar.start = self.at
            elif self._sees("|") and not self._sees("||") and grammar.takes_a_pipe:
                producers.append(Producer(grammar.start, self.at, grammar.is_in_a_condition))
            if self._sees("#"):
                self._literally(self._find("\n"), "comment")
            elif self._sees("((") and self._is_arithmetic(self.at):
                self._enclosed(")")
            elif operator := self._take(_OPERATOR):
                if operator in ("<<", "<<-"):
                    documents.append(self._open_document(operator))
                elif not grammar.operator(operator) and nested:
                    break
                while operator == "\n" and documents:
                    self._document(documents.pop(0))
            else:
                self._word(grammar)
        grammar.operator("\n")
        if grammar.is_balanced:  # Or else it was misread, or has a syntax error.
            self.producers += producers

    def _word(self, grammar: _Grammar) -> None:
        start, first = self.at, len(self.pieces)
        if self._take(_ELEMENT):
            self._until("]", "arithmetic")
        self._until(_WORD_END, "bare")
        while self._sees("(") and _compiled(_BEFORE_A_PATTERN).search(self.text, start, self.at):
            if self.text[start : self.at] == "!" and grammar.is_at_a_command:
                break
            self._patterns()
            self._until(_WORD_END, "bare")
        word = self.text[start : self.at]
        holes = _holes(self.pieces[first:])
        if word == HOLE:
            holes[0].alone = grammar.takes_many_words
        grammar.word(word, [] if "$(" in word or "`" in word else holes)

    def _patterns(self) -> None:
        """The brackets of bash's `@(a|b)`, which are part of a word."""
        self._copy(1)
        self._until("()", "bare")
        while self._sees("("):
            self._patterns()
            self._until("()", "bare")
        self._copy(1)

    def _until(self, ends: str, quoting: Quoting, quotes: str = "'\"") -> None:
        while self.at < len(self.text) and (char := self.text[self.at]) not in ends:
            if char == HOLE:
                self.at += 1
                self.pieces.append(Hole(quoting, integer=quoting == "arithmetic"))
            elif char == "\\":
                self._backslash(quoting)
            elif char == "$":
                self._dollar(quoting, quotes)
            elif char == "`":
                self._backticks(quoting)
            elif char in quotes:
                self._quoted(char, quoting)
            elif quoting == "arithmetic" and char in "([":
                self._enclosed(")" if char == "(" else "]")
            elif not self._take(_ORDINARY):
                self._copy(1)

    def _quoted(self, quote: str, outer: Quoting) -> None:
        self._copy(1)
        if outer == "arithmetic":
            self._until(quote, outer, quotes="")
        elif quote == "'":
            self._literally(self._find("'"), "single")
        else:
            self._until('"', "double", quotes="")
        self._copy(1)

    def _backslash(self, quoting: Quoting) -> None:
        if not self._sees("\\" + HOLE):
            self._copy(2)
            return
        # As before any ordinary character: kept inside quotes, dropped outside.
        self.pieces.append("" if quoting == "bare" else "\\\\")
        self.at += 1

    def _dollar(self, quoting: Quoting, quotes: str) -> None:
        if self._sees("$" + HOLE):
            self.pieces.append("\\$")
            self.at += 1
        elif self._sees("$((") and self._is_arithmetic(self.at + 1):
            self._copy(1)
            self._enclosed(")")
        elif self._sees("$("):
            self._copy(2)
            self.commands(nested=True)
        elif self._sees("$["):
            self._copy(1)
            self._enclosed("]")
        elif self._take(_PARAMETER):
            first = len(self.pieces)
            self._parameter(quoting)
            _mark_reread(self.pieces[first:])
        elif "'" in quotes and (match := self._match(_ANSI)):
            body = re.sub(r"\\.", lambda m: m[0].replace(HOLE, "\\" + HOLE), match[1])
            self.pieces += _split(f"$'{body}{match[2]}", "ansi")
            self.at = match.end()
        elif name := self._match(_NAME_BEFORE_A_HOLE):
            self.pieces.append(f"${{{name[1]}}}")
            self.at = name.end()
        else:
            self._copy(2 if self._sees("$$") else 1)

    def _parameter(self, outer: Quoting) -> None:
        """Read what follows `${name`."""
        if self._sees("["):
            self._enclosed("]")
        if self._sees(HOLE):
            raise Unquotable("a value cannot be the name of a shell variable in ${ }")
        substring = self._sees(":") and not self._sees((":-", ":=", ":?", ":+"))
        if substring or outer == "arithmetic":
            self._until("}", "arithmetic")
        elif outer == "bare":
            self._until("}", "bare")
        else:
            is_pattern = self._sees(("#", "%", "/", "^", ","))
            first = len(self.pieces)
            self._until("}", "operand", quotes="'\"" if is_pattern else '"')
            for hole in _holes(self.pieces[first:]):
                hole.globs |= is_pattern and self.is_document
        self._copy(1)

    def _enclosed(self, closing: str) -> None:
        """Read from an opening bracket to its partner, as arithmetic."""
        self._copy(1)
        self._until(closing, "arithmetic")
        self._copy(1)

    def _is_arithmetic(self, start: int) -> bool:
        """Whether the `((` at `start` ends in `))`, unlike `((cd a; make) | tee log)`."""
        depth = 0
        for match in re.compile("[()]").finditer(self.text, start + 1):
            depth += 1 if match[0] == "(" else -1
            if depth == 0:
                return self._sees(")", match.end())
        return True

    def _backticks(self, outer: Quoting) -> None:
        match = self._match(_BACKTICKS)
        assert match is not None
        if HOLE not in match[0]:
            if not re.search(r'\\[\\$`"]', match[1]):  # So that each character keeps its place.
                found, offset = producers(match[1]), match.start(1)
                self.producers += [
                    Producer(s + offset, e + offset, in_test) for s, e, in_test in found
                ]
            self._copy(len(match[0]))
            return
        escaped = r'\\([\\$`"])' if outer in ("double", "operand") else r"\\([\\$`])"
        inner = Scanner(re.sub(escaped, r"\1", match[1]))
        inner.commands()
        _mark_reread(inner.pieces)
        escape = (escape_backticks(p) if isinstance(p, str) else p for p in inner.pieces)
        self.pieces += ["`", *escape, match[2]]
        self.at = match.end()

    def _open_document(self, operator: str) -> _HereDocument:
        spelled = f"{self._take(_BLANKS)}{self._take(_DELIMITER)}"
        if HOLE in spelled:
            raise Unquotable("a value cannot be the delimiter of a here-document")
        spelled = spelled.replace("\\\n", "").lstrip(" \t")
        word = re.sub(_QUOTED, _unquote, spelled, flags=re.DOTALL)
        return _HereDocument(word, word != spelled, operator == "<<-", len(self.pieces) - 3)

    def _document(self, document: _HereDocument) -> None:
        """A here-document with holes becomes an unquoted `<<` one that reads the same."""
        start = self.at
        body = self._read_body(document)
        if HOLE not in body:
            self.pieces.append(self.text[start : self.at])
            return
        plain = re.fullmatch(_NAME, document.word)
        delimiter = Delimiter(document.word if plain else f"_END_{document.opener}")
        self.pieces[document.opener : document.opener + 3] = ["<<", delimiter, ""]
        if document.quoted:
            self.pieces += _split(re.sub(r"[\\$`]", r"\\\g<0>", body), "document")
        else:
            inner = Scanner(body, is_document=True)
            inner._until("", "document", quotes="")
            _mark_reread(hole for hole in _holes(inner.pieces) if hole.quoting != "document")
            self.pieces += inner.pieces
        self.pieces += [delimiter, "\n"]

    def _read_body(self, document: _HereDocument) -> str:
        lines = []
        continued = False
        while self.at < len(self.text):
            end = self._find("\n")
            line, self.at = self.text[self.at : end], end + 1
            if document.strip_tabs and not continued:
                line = line.lstrip("\t")
            if line == document.word and not continued:
                break
            lines.append(line + "\n")
            continued = not document.quoted and (len(line) - len(line.rstrip("\\"))) % 2 == 1
        return "".join(lines)

    def _sees(self, prefix: str | tuple[str, ...], at: int | None = None) -> bool:
        return self.text.startswith(prefix, self.at if at is None else at)

    def _find(self, char: str) -> int:
        found = self.text.find(char, self.at)
        return len(self.text) if found < 0 else found

    def _match(self, pattern: str) -> re.Match[str] | None:
        return _compiled(pattern).match(self.text, self.at)

    def _take(self, pattern: str) -> str | None:
        match = self._match(pattern)
        if match is None:
            return None
        self._copy(len(match[0]))
        return match[0]

    def _copy(self, count: int) -> None:
        self.pieces.append(self.text[self.at : self.at + count])
        self.at += count

    def _literally(self, end: int, quoting: Quoting) -> None:
        self.pieces += _split(self.text[self.at : end], quoting)
        self.at = end


def producers(script: str) -> list[Producer]:
    scanner = Scanner(script)
    with suppress(RecursionError):
        scanner.commands()
    return scanner.producers


def escape_backticks(text: str) -> str:
    return text.replace("\\", "\\\\").replace("`", "\\`")


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.DOTALL)


def _holes(pieces: Iterable[Piece]) -> list[Hole]:
    return [piece for piece in pieces if isinstance(piece, Hole)]


def _mark_reread(pieces: Iterable[Piece]) -> None:
    for hole in _holes(pieces):
        hole.reread = True


def _split(text: str, quoting: Quoting) -> list[Piece]:
    first, *rest = text.split(HOLE)
    pieces: list[Piece] = [first]
    for part in rest:
        pieces += [Hole(quoting), part]
    return pieces


def _unquote(match: re.Match[str]) -> str:
    return match[1] or match[2] or re.sub(r'\\([\\$`"])', r"\1", match[3] or "")
