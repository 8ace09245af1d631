"""The options of `saage undo`, for a local or a remote run."""

from __future__ import annotations

from msgspec import Struct


class UndoOptions(Struct, frozen=True):
    keep: tuple[str, ...] = ()
    keep_conflicts: bool = False
    redo: bool | None = None
