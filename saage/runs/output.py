"""A command's output. Short streams are stored in the ledger, and long ones in the run's logs."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct

from saage.errors import Halt, StepError
from saage.values import MAX_DEPTH, Lazy, is_shallow, number_or_text

INLINE_BYTES = 1024
DATA_BYTES = 64 * 1024 * 1024  # the most of a stream that a flow can read
_CUT_BYTES = 1024 * 1024  # how much of a larger one is printed
NAMED_FILE = re.compile(r"\[\.\.\. cut: [\d,]+ bytes in all, in (.+) \.\.\.\]")


class Stream(Struct, frozen=True, omit_defaults=True):
    """Masked output: either `text`, or the first `size` bytes of the file `log`."""

    text: str = ""
    log: str | None = None
    size: int = 0

    def open(self, logs: Path) -> BinaryIO:
        if self.log is None:
            return io.BytesIO(self.text.encode())
        try:
            return (logs / self.log).open("rb")
        except OSError as error:
            raise Halt("storage", f"cannot read a command's saved output: {error}") from None

    def excerpt(self, logs: Path, limit: int, start: int = 0, *, names_file: bool = False) -> str:
        """All from byte `start` on, or its head and tail in about `limit` bytes."""
        size = self.size if self.log else len(self.text.encode())
        with self.open(logs) as file:
            file.seek(start)
            if size - start <= limit:
                return file.read(size - start).decode(errors="replace")
            where = f", in {(logs / self.log).resolve()}" if names_file and self.log else ""
            mark = f"\n[... cut: {size:,} bytes in all{where} ...]\n".encode(errors="replace")
            half = max((limit - len(mark)) // 2, 1)
            head = file.read(half)
            file.seek(size - half)
            return (head + mark + file.read(half)).decode(errors="replace")

    def tail(self, logs: Path, limit: int) -> str:
        if self.log is None:
            return self.text[-limit:]
        with self.open(logs) as file:
            file.seek(max(self.size - limit, 0))
            return file.read(min(limit, self.size)).decode(errors="replace")


class CommandOutput(Struct, frozen=True, omit_defaults=True):
    exit: int
    stdout: Stream = Stream()
    stderr: Stream = Stream()
    timed_out: bool = False
    hardware: dict[str, float | None] = {}
    reason: str = ""  # why a cluster job failed, if the command itself was not the cause


class CommandResult(Lazy):
    """`results.<id>` of a command. Streams are read on use, so results cost no memory."""

    __slots__ = ("has_json", "logs", "output")

    def __init__(self, output: CommandOutput, logs: Path, has_json: bool = False) -> None:
        self.output, self.logs, self.has_json = output, logs, has_json

    def __getitem__(self, key: str) -> Any:
        if key == "exit":
            return self.output.exit
        if key in ("stdout", "stderr"):
            stream: Stream = getattr(self.output, key)
            if stream.size > DATA_BYTES:
                raise StepError(
                    "expression",
                    f"a command's {key} of {stream.size:,} bytes is over the limit of 64 MiB for "
                    "data; have the command write to a file, or capture a part with `set`",
                )
            return _whole(stream, self.logs) if stream.log else stream.text
        if key == "json" and self.has_json:
            return stream_json(self.output.stdout, self.logs)
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(("exit", "stdout", "stderr", "json")[: len(self)])

    def __len__(self) -> int:
        return 3 + self.has_json

    def __repr__(self) -> str:
        return repr(self.printable())

    def __contains__(self, key: object) -> bool:
        return key in tuple(self)

    def printable(self) -> dict[str, Any]:
        streams = {"stdout": self.output.stdout, "stderr": self.output.stderr}
        cut = {
            k: s.excerpt(self.logs, _CUT_BYTES) for k, s in streams.items() if s.size > DATA_BYTES
        }
        return {key: cut[key] if key in cut else self[key] for key in self}


def parse_json(text: str) -> Any:
    value = json.loads(text, parse_float=number_or_text)
    if not is_shallow(value):
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    return value


# A fan-out reads one command's output for every item; a kept stream never changes.
@lru_cache(maxsize=2)
def _whole(stream: Stream, logs: Path) -> str:
    return stream.excerpt(logs, stream.size)


@lru_cache(maxsize=4)
def stream_json(stream: Stream, logs: Path) -> Any:
    return parse_json(stream.excerpt(logs, DATA_BYTES).removeprefix("\ufeff"))
