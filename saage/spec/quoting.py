"""Puts values into a shell command so that they stay data.

The script assigns each value to a variable, in single quotes, before the command's own text
begins, and the command only expands that variable. A shell never parses what it expands, so
even a place whose quoting was misjudged cannot run a value.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from saage.spec.quoting_scan import (
    HOLE,
    Delimiter,
    Hole,
    Piece,
    Scanner,
    Unquotable,
    escape_backticks,
)
from saage.spec.template_text import as_text
from saage.values import head_and_tail

_is_inert = re.compile(r"[A-Za-z0-9_./-]+").fullmatch  # Means nothing to a shell, inside quotes.
_is_integer = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,18})").fullmatch
_RESERVED = re.compile(
    "case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while"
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

Spelling = Callable[[Hole, "str | None", str], str]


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
    variables: dict[str, str] = {}
    body = _fill(pieces, words, functools.partial(_by_variable, variables))
    assignments = "".join(f"{name}={_single(text)}; " for text, name in variables.items())
    return Quoted(assignments + body, _fill(pieces, words, _in_place))


@functools.lru_cache(maxsize=1024)
def scan(skeleton: str) -> tuple[Piece, ...]:
    """The command as text, holes and delimiters. Text follows each hole, even if it is empty."""
    scanner = Scanner(skeleton)
    try:
        scanner.commands()
    except RecursionError:
        raise Unquotable("the command is nested too deeply") from None
    pieces: list[Piece] = []
    for is_text, run in itertools.groupby(scanner.pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            pieces.append("".join(map(str, run)))
        else:
            pieces += itertools.chain.from_iterable((piece, "") for piece in run)
    return tuple(pieces)


def _words(hole: Hole, value: Any) -> list[str]:
    if hole.quoting == "comment":
        return [" ".join(as_text(value).replace(HOLE, " ").split())]
    items = value if hole.alone and isinstance(value, list) else (value,)
    return [_checked(hole, as_text(item)) for item in items]


def _checked(hole: Hole, text: str) -> str:
    if HOLE in text:
        raise Unquotable("a value contains a NUL character, which no shell can pass on")
    if hole.integer and not (_is_integer(text) and abs(int(text)) < 2**63):
        raise Unquotable(f"shell arithmetic needs an integer, not {head_and_tail(text, 100)!r}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unquotable("a value is not valid Unicode") from None
    return text


def _fill(pieces: Sequence[Piece], words: list[list[str]], spell: Spelling) -> str:
    out: list[str] = []
    delimiters: dict[int, str] = {}
    upcoming = iter(words)
    for index, piece in enumerate(pieces):
        if isinstance(piece, str):
            out.append(piece)
        elif isinstance(piece, Delimiter):
            delimiters[index] = piece.word
            out.append("")
        else:
            following = "".join(p[:1] for p in pieces[index + 1 : index + 3] if isinstance(p, str))
            out.append(_spell_hole(piece, next(upcoming), following, spell))
    if delimiters:
        _name_delimiters(out, delimiters)
    return "".join(out)


def _spell_hole(hole: Hole, words: list[str], following: str, spell: Spelling) -> str:
    if hole.quoting == "arithmetic":
        return words[0] if words[0].isdigit() else f"({words[0]})"
    if not words:
        return spell(hole, None, following)
    text = " ".join([spell(hole, word, following) for word in words])
    for _ in range(hole.backticks):
        text = escape_backticks(text)
    return text


def _name_delimiters(out: list[str], delimiters: dict[int, str]) -> None:
    """Give each here-document its own delimiter, or another if a line would end it early."""
    text = "".join(out)
    suffix = ""
    if not set(delimiters.values()).isdisjoint(text.split("\n")):
        import hashlib

        suffix = "_" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    for index, word in delimiters.items():
        out[index] = word + suffix


def _by_variable(variables: dict[str, str], hole: Hole, word: str | None, following: str) -> str:
    if hole.quoting == "comment":
        return ""
    if word is None or not _is_inert(word):
        name = variables.setdefault(word or "", f"_saage_{len(variables) + 1}")
        if word is None:
            return f"${{{name}}}"  # No word at all, yet a command that is only this still parses.
        word = f"${{{name}}}"
    before, after = _AROUND_A_VARIABLE[hole.quoting]
    return before + word + after


def _in_place(hole: Hole, word: str | None, following: str) -> str:
    if word is None:
        return ""
    match hole.quoting:
        case "bare":
            plain = _is_inert(word) and not _RESERVED.fullmatch(word)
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
            return '"' + _escaped(word).replace('"', '\\"') + '"'
        case "document":
            return _escaped(word)
        case _:
            return word


def _single(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _escaped(text: str) -> str:
    return escape_backticks(text).replace("$", "\\$")
