"""Texts that many agents are given. The ledger stores each once, and effects use its digest."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from saage.runs.effect_kinds import SHARED_TEXTS, SharedTexts
from saage.runs.effects import Effects


def record(place: Effects, texts: Sequence[str]) -> None:
    if texts:
        known = place.recorder.history.texts
        named = {hashlib.sha256(t.encode(errors="replace")).hexdigest()[:16]: t for t in texts}
        new = {digest: text for digest, text in named.items() if digest not in known}
        place.record(SHARED_TEXTS, SharedTexts(tuple(named), new))


def recorded(place: Effects) -> list[str]:
    given = place.recorded(SHARED_TEXTS)
    return [place.recorder.history.texts[digest] for digest in given.digests] if given else []
