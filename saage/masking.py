"""Hides secrets in text before it reaches a model, the ledger, a kept log or the screen."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Masking a shorter value would mangle ordinary words and numbers.
SHORTEST_SECRET = 8
MASK = re.compile(r"\[masked:\w+\]")


class Masker:
    """Replaces each secret's value with `[masked:NAME]`. False when it has nothing to hide."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._masks = {
            spelling: f"[masked:{name}]"
            for name, value in sorted(secrets.items())
            if len(value) >= SHORTEST_SECRET
            for spelling in (value, _in_json(value))
        }
        # Longest first, so that a secret that contains another is hidden whole.
        spellings = sorted(self._masks, key=len, reverse=True)
        self._text = re.compile("|".join(map(re.escape, spellings)))
        self._byte_masks = {_bytes(s): self._masks[s].encode() for s in spellings}
        self._bytes = re.compile(b"|".join(map(re.escape, self._byte_masks)))
        self._encoded = [_bytes(_in_json(spelling)) for spelling in spellings]

    def __bool__(self) -> bool:
        return bool(self._masks)

    def text(self, text: str) -> str:
        return self._text.sub(lambda found: self._masks[found[0]], text) if self else text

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
        return any(secret in document for secret in self._encoded)

    def chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Mask a stream, also where a secret straddles two chunks."""
        held = b""
        for chunk in chunks:
            ready, held = self.split(held + chunk)
            yield ready
        yield self._mask_bytes(held)

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """The masked part of `data` that is safe to show, and an end that may begin a secret."""
        longest = max(map(len, self._byte_masks), default=0)
        cut = next(
            (
                start
                for start in range(max(len(data) - longest, 0), len(data))
                if any(secret.startswith(data[start:]) for secret in self._byte_masks)
            ),
            len(data),
        )
        if not any(secret in data for secret in self._byte_masks):
            return data[:cut], data[cut:]
        for found in self._bytes.finditer(data):
            if found.start() < cut < found.end():
                cut = found.start()
        return self._mask_bytes(data[:cut]), data[cut:]

    def _mask_bytes(self, data: bytes) -> bytes:
        return self._bytes.sub(lambda found: self._byte_masks[found[0]], data) if self else data


def check_value(secret: str, salt: str) -> str:
    """Enough to tell a secret from another value, and too little to recover it from."""
    return hashlib.sha256(_bytes(f"{salt} {secret.strip()}")).hexdigest()[:3]


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
