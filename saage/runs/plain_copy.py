"""Store values as plain dicts and lists, with commands' output read from the run's logs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

from saage.errors import Halt, UsageError
from saage.runs.output import CommandResult
from saage.values import entries

_LEAST_BYTES = 4096  # what it costs to open a file, however short


class PlainCopy:
    """Unlike `values.plain`, it keeps `nan` and keys that are numbers as they are."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored

    @cached_property
    def made(self) -> dict[str, Any]:
        try:
            return {name: self._copy(value) for name, value in self.stored.items()}
        except Halt as error:
            raise UsageError(f"{error}. Read so large a result before its run is pruned.") from None

    def make_if_within(self, most_bytes: float) -> None:
        """Values that need no log can be copied at any time, so they wait too."""
        total = 0
        for total in accumulate(self._log_bytes(self.stored)):
            if total > most_bytes:
                return
        if total:
            _ = self.made

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._copy(item) for key, item in entries(value)}
        return list(map(self._copy, value)) if isinstance(value, (list, tuple)) else value

    def _log_bytes(self, value: Any) -> Iterator[int]:
        if isinstance(value, CommandResult):
            for stream in (value.output.stdout, value.output.stderr):
                if stream.log:
                    yield max(stream.size, _LEAST_BYTES)
        elif isinstance(value, (dict, list, tuple)):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._log_bytes(item)
