"""How the two ends of an ssh connection talk: frames of a kind, a length and a payload."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, TypeVar

import msgspec

from saage.errors import UsageError

T = TypeVar("T")
Say = Callable[[str], object]

# The bootstrap script cannot import this module, and writes the same frames itself.
_HEADER = struct.Struct("!cI")
_KINDS = _VALUE, _BYTES, _SAY, _ERROR, _MISSING = b"v", b"b", b"s", b"e", b"m"
_GARBLED = "something on the box, such as a login script, garbles replies"
BLOCK = 256 * 1024


class Unreachable(UsageError):
    """The box could not be reached, the connection was lost, or the box has lost the run."""


class Gone(Unreachable):
    """Trying again will not help."""


class Wire:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], on_say: Say = print) -> None:
        self._reader, self._writer, self._on_say = reader, writer, on_say

    def send(self, value: object) -> None:
        self._write(_VALUE, msgspec.json.encode(value))

    def say(self, text: str) -> None:
        """Progress, for the person at the other end."""
        self._write(_SAY, text.encode(errors="replace"))

    def refuse(self, text: str, *, is_missing: bool = False) -> None:
        """Makes the other end's next read raise `UsageError`."""
        self._write(_MISSING if is_missing else _ERROR, text.encode(errors="replace"))

    def send_bytes(self, data: bytes) -> None:
        self._write(_BYTES, data)

    def receive(self, type_: type[T]) -> T:
        try:
            return msgspec.json.decode(self.receive_bytes(), type=type_)
        except msgspec.DecodeError:
            raise Unreachable(_GARBLED) from None

    def receive_bytes(self, *, skip_stream: bool = False) -> bytes:
        """`skip_stream` passes over what is left of a transfer that was refused half-way."""
        while True:
            kind, size = _HEADER.unpack(self._read(_HEADER.size))
            if kind not in _KINDS:
                raise Unreachable(_GARBLED)
            payload = self._read(size)
            if kind in (_ERROR, _MISSING):
                raise (UsageError if kind == _ERROR else Gone)(payload.decode(errors="replace"))
            if kind == _SAY:
                self._on_say(payload.decode(errors="replace"))
            elif not (skip_stream and kind == _BYTES):
                return payload

    def send_all(self, blocks: Iterable[bytes]) -> None:
        for block in blocks:
            self.send_bytes(block)
        self.send_bytes(b"")

    def inflow(self) -> Iterator[bytes]:
        """What `send_all` or an `Outflow` sends. It raises unless that was sent to its end."""
        return iter(self.receive_bytes, b"")

    def close(self) -> None:
        for pipe in (self._writer, self._reader):
            with suppress(OSError):
                pipe.close()

    def lost(self) -> Unreachable:
        return Unreachable("the connection was lost")

    def _write(self, kind: bytes, payload: bytes) -> None:
        try:
            self._writer.write(_HEADER.pack(kind, len(payload)) + payload)
            self._writer.flush()
        except (OSError, ValueError):  # the latter if it is known to be lost, and closed
            raise self.lost() from None

    def _read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise self.lost()
        return data


class Outflow(io.RawIOBase):
    """A file to write to, whose bytes go over the wire. Only `finish` says that they are all."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self.size = 0

    def write(self, data: Any) -> int:
        if data:
            self._wire.send_bytes(bytes(data))
            self.size += len(data)
        return len(data)

    def finish(self) -> None:
        self._wire.send_bytes(b"")
