"""How an undo is asked for, here or on a box."""

from __future__ import annotations

from msgspec import Struct


class UndoOptions(Struct, frozen=True):
    keep: tuple[str, ...] = ()
    keep_conflicts: bool = False
    redo: bool | None = None
