"""A file's bytes as the text that a model sees, and a model's text as that file's bytes."""

from __future__ import annotations

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import BinaryIO

from saage.harness.tools.base import ToolError
from saage.masking import Masker

CHUNK_BYTES = 256 * 1024
SAMPLE_BYTES = 1024 * 1024  # of a file that is added to, for its encoding and line endings
_SNIFFED_BYTES = 8000  # as in git
_BOMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_STRAY = re.compile("[\udc80-\udcff]")  # bytes that are not UTF-8
_NOT_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")
_STRAY_SHOWN = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)
}


class Binary(Exception):
    """The file is not text."""


def visible(text: str) -> str:
    """Shows each byte that is not UTF-8 as Windows-1252 would. Offsets stay the same."""
    return text.translate(_STRAY_SHOWN) if not text.isascii() and _STRAY.search(text) else text


def unix(text: str) -> str:
    return text.replace("\r\n", "\n")


def masked(text: str, masker: Masker) -> str:
    # Twice, since a secret of several lines has its own line endings, or else the file's.
    return visible(masker.text(unix(masker.text(text))))


def shown_chunks(file: BinaryIO, masker: Masker) -> Iterator[str]:
    """All of `file` as the model sees it, in bounded memory."""
    head = file.read(CHUNK_BYTES)
    bom, encoding = _encoding(head)
    if len(head) < CHUNK_BYTES:
        yield masked(head[len(bom) :].decode(encoding, _errors(encoding)), masker)
        return
    data: Iterable[bytes] = chain([head[len(bom) :]], iter(partial(file.read, CHUNK_BYTES), b""))
    if encoding != "utf-8":
        data = (text.encode() for text in codecs.iterdecode(data, encoding, "replace"))
    data = masker.chunks(_unix_chunks(masker.chunks(data))) if masker else _unix_chunks(data)
    yield from map(visible, codecs.iterdecode(data, "utf-8", "surrogateescape"))


def _unix_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        data = held + chunk
        held = b"\r" if data.endswith(b"\r") else b""
        yield data.removesuffix(held).replace(b"\r\n", b"\n")
    yield held


def _encoding(head: bytes) -> tuple[bytes, str]:
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return bom, encoding
    if head.find(0, 0, _SNIFFED_BYTES) >= 0:
        raise Binary
    return b"", "utf-8"


def _errors(encoding: str) -> str:
    return "surrogateescape" if encoding == "utf-8" else "replace"


@dataclass(frozen=True)
class Document:
    """A file's text, such that `bom + encode(text)` is its bytes again."""

    text: str = ""
    bom: bytes = b""
    encoding: str = "utf-8"

    @classmethod
    def of(cls, data: bytes) -> Document:
        bom, encoding = _encoding(data)
        try:
            return cls(data[len(bom) :].decode(encoding, _lossless(encoding)), bom, encoding)
        except UnicodeDecodeError:
            raise Binary from None

    @classmethod
    def of_start(cls, data: bytes) -> Document:
        document = cls.of(data[:SAMPLE_BYTES])
        if len(data) < SAMPLE_BYTES:
            return document
        # A character that the cut has split is no sign of another encoding.
        return replace(document, text=document.text[:-3])

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, _lossless(self.encoding))

    def adapt(self, new: str, replaced: str = "") -> str:
        """The model's text in this file's line endings and character set."""
        eight_bit = not self.bom and _STRAY.search(self.text) and not _NOT_ASCII.search(self.text)
        try:
            encoded = new.encode("cp1252" if eight_bit else "utf-8")
        except UnicodeEncodeError as error:
            why = "the file is not UTF-8" if eight_bit else "it is half of a character"
            raise ToolError(f"cannot write {new[error.start]!r}: {why}") from None
        return self._with_endings(
            encoded.decode("ascii", "surrogateescape") if eight_bit else new, replaced
        )

    def _with_endings(self, new: str, replaced: str) -> str:
        lines, with_cr = self.text.count("\n"), self.text.count("\r\n")
        if not lines:
            return new
        usual = "\r\n" if with_cr * 2 > lines else "\n"
        if with_cr in (0, lines):
            return unix(new).replace("\n", usual)
        # Mixed: a line keeps the ending that it had, or that the line in its place had.
        *new_lines, last = unix(new).split("\n")
        old = re.findall(r"(?m)^(.*?)(\r?\n)", replaced)
        if len(old) == len(new_lines):
            endings = [ending for _, ending in old]
        else:
            had: dict[str, deque[str]] = defaultdict(deque)
            for line, ending in old:
                had[line].append(ending)
            endings = [had[line].popleft() if had.get(line) else usual for line in new_lines]
        return "".join(chain.from_iterable(zip(new_lines, endings, strict=True))) + last


def _lossless(encoding: str) -> str:
    return "surrogateescape" if encoding == "utf-8" else "surrogatepass"
