"""Hides secrets in text before it reaches a model, the ledger, a kept log or the screen."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, AnyStr, NamedTuple
from urllib.parse import quote

MASK = re.compile(r"\[masked:\w+\]")
# Hiding these would protect nothing, and take them out of source files and of the ledger's terms.
_STOCK_WORD = re.compile(
    r"postgres(ql)?|password|change[-_]?(me|it)|minioadmin|(rabbit|active)mq|keycloak|localstack"
    r"|(admin|root|test|user|my|db)[-_]?(pass(word)?|secret)|administrator|development|localhost"
    r"|12345678|assistant|expression|protected|rejected|truncated|exhausted|conflict|provider",
    re.IGNORECASE,
)
# What filters make of a mask: another case or separator, and the pieces on each side of a cut.
_NAME_IN_A_MASK = re.compile(r"(?:(?:\[|%5B)masked(?:%3A|\W{1,4})|masked:)(\w+)", re.IGNORECASE)
_CUT_START = re.compile(r"(?:masked:|:)?(\w+)\]")
_CUT_END = re.compile(r"\[mask(?:e|ed|ed:(\w*))?(?:\.\.\.)?\Z", re.IGNORECASE)
_UNGUESSABLE = 16  # characters
LONG_CHECK = 8


class _Masks(NamedTuple):
    text: dict[str, str]  # by spelling
    data: dict[bytes, bytes]
    in_json: list[bytes]


class Masker:
    """Replaces each secret's value with `[masked:NAME]`. False when it knows of no secret."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self.names: frozenset[str] = frozenset()  # those whose masks may be about
        self._masks = _Masks({}, {}, [])
        self.add(secrets.items())

    def add(self, secrets: Iterable[tuple[str, str]]) -> None:
        """A value that has two names keeps the first."""
        masks = dict(self._masks.text)
        for name, value in secrets:
            if is_maskable(value):
                self.names |= {name}
                for spelling in _spellings(value):
                    masks.setdefault(spelling, f"[masked:{name}]")
        # In one step, since another thread may be masking.
        self._masks = _Masks(
            masks,
            {_bytes(spelling): mask.encode() for spelling, mask in masks.items()},
            [_bytes(_in_json(spelling)) for spelling in masks],
        )

    def extended(self, secrets: Mapping[str, str]) -> Masker:
        other = Masker({})
        other.names, other._masks = self.names, self._masks
        other.add(secrets.items())
        return other

    def by_line(self) -> Masker:
        """For a patch, which puts a sign before each line of a secret that has several."""
        spellings = self._masks.text.items()
        other = self.extended({})
        other.add(
            (mask.removeprefix("[masked:")[:-1], line)
            for spelling, mask in spellings
            if "\n" in spelling
            for line in spelling.split()
            if len(line) >= _UNGUESSABLE
        )
        return other

    def watch(self, text: str, folder: os.PathLike[str]) -> None:
        """For a masker that reads secrets from files: `text` may name some in `folder`."""

    def read(self, path: str) -> None:
        """For such a masker: this file is about to be shown."""

    def refresh(self) -> None:
        """For such a masker: the files may have changed."""

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def longest(self) -> int:
        """The length of the longest text that it replaces."""
        return max(map(len, self._masks.text), default=0)

    def text(self, text: str) -> str:
        return _replaced(text, self._masks.text)

    def value(self, value: Any) -> Any:
        """Mask every string in a JSON value, keys aside."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: self.value(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.value(item) for item in value]
        return value

    def found_in_json(self, document: bytes) -> bool:
        return max(map(document.find, self._masks.in_json), default=-1) >= 0

    def chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Mask a stream, also where a secret straddles two chunks."""
        held = b""
        for chunk in chunks:
            ready, held = self.split(held + chunk)
            yield ready
        yield _replaced(held, self._masks.data)

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """The masked part of `data` that is safe to show, and an end that may begin a secret."""
        masks = self._masks.data
        cut = min((_unfinished(data, secret) for secret in masks), default=len(data))
        present = {secret: mask for secret, mask in masks.items() if secret in data}
        for found in _any_of(present).finditer(data) if present and cut < len(data) else ():
            if found.start() < cut < found.end():
                cut = found.start()
        return _replaced(data[:cut], present), data[cut:]

    def mask_in(self, value: Any) -> str | None:
        """A mask of one of these secrets in a JSON value, also if it was cut or respelled."""
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        if isinstance(value, (list, tuple)):
            return next(filter(None, map(self.mask_in, value)), None)
        if not isinstance(value, str) or not self.names:
            return None
        whole = _NAME_IN_A_MASK.findall(value) if "masked" in value.lower() else []
        start, end = _CUT_START.match(value), _CUT_END.search(value[-200:])
        named = {name.upper() for name in (*whole, *(start.groups() if start else ()))}
        for name in sorted(self.names) if named or end else ():
            if name.upper() in named:
                return f"[masked:{name}]"
            if end and name.upper().startswith((end[1] or "").upper()):
                return end[0]
        return None


def is_maskable(value: str) -> bool:
    """Masking a shorter or a plainer value would mangle ordinary words and numbers."""
    shortest = 8 if value.isalpha() or value.isdigit() else 6
    return len(value) >= shortest and not _STOCK_WORD.fullmatch(value)


def check_value(secret: str, salt: str) -> str:
    """Enough to tell a secret from another value, and too little to recover it from.

    A short one could be guessed. It gives away four bits, and with no salt the same in every run.
    """
    if len(secret.strip()) < _UNGUESSABLE:
        return _digest(secret, "")[:1]
    return _digest(secret, salt)[:LONG_CHECK]


def fits(secret: str, salt: str, check: str) -> bool:
    """A ledger may also hold checks of three digits."""
    return check in (check_value(secret, salt), _digest(secret, salt)[:3])


def _digest(secret: str, salt: str) -> str:
    return hashlib.sha256(_bytes(f"{salt} {secret.strip()}")).hexdigest()


def _spellings(value: str) -> tuple[str, ...]:
    # bash's $'...', as `set -x` prints what the locale cannot show
    escaped = repr(b'"' + _bytes(value))[3:-1]
    octal = re.sub(r"\\(?:x(..)|.)", lambda m: f"\\{int(m[1], 16):03o}" if m[1] else m[0], escaped)
    return (
        value,
        _in_json(value),
        value.replace("\n", "\r\n"),
        value.replace("'", "'\\''"),  # `set -x`
        octal,
        re.sub(r'([\\"$`])', r"\\\1", value),  # `export -p`
        quote(_bytes(value), safe=""),
    )


def _replaced(text: AnyStr, masks: Mapping[AnyStr, AnyStr]) -> AnyStr:
    # Looking for each is much faster than one pattern for all.
    present = [secret for secret in masks if secret in text]
    return _any_of(present).sub(lambda found: masks[found[0]], text) if present else text


def _any_of(secrets: Iterable[AnyStr]) -> re.Pattern[AnyStr]:
    """Longest first, so that a secret that contains another is hidden whole."""
    escaped = [re.escape(secret) for secret in sorted(secrets, key=len, reverse=True)]
    return re.compile(("|" if isinstance(escaped[0], str) else b"|").join(escaped))


def _unfinished(data: bytes, secret: bytes) -> int:
    """Where the end of `data` begins to spell `secret`; its length if it does not."""
    find = partial(data.find, secret[:1])
    start = find(max(len(data) - len(secret), 0))
    while start >= 0 and not secret.startswith(data[start:]):
        start = find(start + 1)
    return len(data) if start < 0 else start


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
