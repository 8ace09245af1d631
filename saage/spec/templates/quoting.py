"""Puts values into a shell command so that they stay data.

The script assigns each value to a variable, in single quotes, before the command's own text
begins, and the command only expands that variable. A shell never parses what it expands, so
even a place whose quoting was misjudged cannot run a value.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from saage.spec.templates.shell_scanner import (
    HOLE,
    Delimiter,
    Hole,
    Piece,
    Scanner,
    Unquotable,
    escape_backticks,
)
from saage.values import as_text, head_and_tail

_is_inert = re.compile(r"[A-Za-z0-9_./-]+").fullmatch  # Means nothing to a shell, inside quotes.
_SURVIVES_REREADING = r"[\w ./:=@%+,*-]*"
_INTEGER = r"[-+]?(?:0|[1-9][0-9]{0,18})"
_RESERVED = (
    *("case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function"),
    *("if", "in", "select", "then", "time", "until", "while"),
)
_NEEDS_QUOTES_BEFORE = ("<", ">", "=", "(")  # Or it would be a descriptor or a name.
_AROUND_A_VARIABLE = {
    "bare": ('"', '"'),
    "operand": ('"', '"'),
    "single": ("'\"", "\"'"),
    "ansi": ("'\"", "\"$'"),
    "double": ("", ""),
    "document": ("", ""),
}

Variables = dict[str, str]  # From a value to the name that holds it.
Spelling = Callable[[Variables, Hole, str | None, str], str]


class Quoted(NamedTuple):
    script: str
    shown: str


def quote(skeleton: str, values: Sequence[Any]) -> Quoted:
    """Fill each `HOLE` of `skeleton` with its value."""
    if skeleton.count(HOLE) != len(values):
        raise Unquotable("a command cannot contain a NUL character")
    if not values:
        return Quoted(skeleton, skeleton)
    pieces = scan(skeleton)
    holes = (piece for piece in pieces if isinstance(piece, Hole))
    words = [_words(hole, value) for hole, value in zip(holes, values, strict=True)]
    return Quoted(_fill(pieces, words, _by_variable), _fill(pieces, words, _in_place))


@functools.lru_cache(maxsize=1024)
def scan(skeleton: str) -> tuple[Piece, ...]:
    """The command as text, holes and delimiters. Text follows each hole, even if it is empty."""
    scanner = Scanner(skeleton)
    try:
        scanner.commands()
    except RecursionError:
        raise Unquotable("the command is nested too deeply") from None
    pieces: list[Piece] = []
    texts: list[str] = []
    for piece in scanner.pieces:
        if isinstance(piece, str):
            texts.append(piece)
        else:
            pieces += ["".join(texts), piece]
            texts = []
    return (*pieces, "".join(texts))


def _words(hole: Hole, value: Any) -> list[str]:
    if hole.quoting == "comment":
        return [" ".join(as_text(value).replace(HOLE, " ").split())]
    items = value if hole.alone and isinstance(value, list) else (value,)
    return [_checked(hole, as_text(item)) for item in items]


def _checked(hole: Hole, text: str) -> str:
    if HOLE in text:
        raise Unquotable("a value contains a NUL character, which no shell can pass on")
    if hole.integer and not (re.fullmatch(_INTEGER, text) and abs(int(text)) < 2**63):
        raise Unquotable(f"shell arithmetic needs an integer, not {head_and_tail(text, 100)!r}")
    if hole.globs and re.search(r"[*?[\\]", text):
        raise Unquotable("a value with * ? [ or \\ cannot be a ${ } pattern in a here-document")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unquotable("a value is not valid Unicode") from None
    return text


def _fill(pieces: Sequence[Piece], words: list[list[str]], spell: Spelling) -> str:
    out: list[str] = []
    variables: Variables = {}
    delimiters: dict[int, str] = {}
    upcoming = iter(words)
    for index, piece in enumerate(pieces):
        if isinstance(piece, str):
            out.append(piece)
        elif isinstance(piece, Delimiter):
            delimiters[index] = piece.word
            out.append("")
        elif piece.quoting == "arithmetic":
            [number] = next(upcoming)
            out.append(number if number.isdigit() else f"({number})")
        else:
            following = str(pieces[index + 1])[:1]
            spelled = [spell(variables, piece, word, following) for word in next(upcoming)]
            out.append(" ".join(spelled) if spelled else spell(variables, piece, None, following))
    if delimiters:
        _name_delimiters(out, delimiters)
    return "".join([f"{name}={_single(text)}; " for text, name in variables.items()] + out)


def _name_delimiters(out: list[str], delimiters: dict[int, str]) -> None:
    """Give each here-document its own delimiter, or another if a value could end it early."""
    text = "".join(out)
    suffix = ""
    if any(word in text for word in set(delimiters.values())):
        import hashlib

        suffix = "_" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    for index, word in delimiters.items():
        out[index] = word + suffix


def _by_variable(variables: Variables, hole: Hole, word: str | None, following: str) -> str:
    if hole.quoting == "comment":
        return ""
    if word is None or not _is_inert(word):
        name = variables.setdefault(word or "", f"_saage_{len(variables) + 1}")
        if word is None:
            return f"${{{name}}}"  # No word at all, yet a command that is only this still parses.
        word = f"${{{name}}}"
    before, after = _AROUND_A_VARIABLE[hole.quoting]
    return before + word + after


def _in_place(variables: Variables, hole: Hole, word: str | None, following: str) -> str:
    if word is None:
        return ""
    if hole.reread and not re.fullmatch(_SURVIVES_REREADING, word):
        return _by_variable(variables, hole, word, following)
    match hole.quoting:
        case "bare":
            plain = _is_inert(word) and word not in _RESERVED
            if plain and not following.startswith(_NEEDS_QUOTES_BEFORE):
                return word
            return "" if not word and following == "/" else _single(word)
        case "single":
            return _single(word)[1:-1]
        case "ansi":
            return f"'{_single(word)}$'"
        case "double":
            return _escaped(word).replace('"', '\\"')
        case "operand":
            return f'"{word}"'
        case "document":
            return _escaped(word)
        case _:
            return word


def _single(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _escaped(text: str) -> str:
    return escape_backticks(text).replace("$", "\\$")
