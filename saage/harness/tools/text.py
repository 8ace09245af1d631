"""Converts between a file's bytes and the text that a model reads and writes."""

from __future__ import annotations

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import BinaryIO

from saage.harness.tools.base import ToolError
from saage.masking import Masker

CHUNK_BYTES = 256 * 1024
SAMPLE_BYTES = 1024 * 1024  # of a file that is added to, for its line endings
_SNIFFED_BYTES = 8000  # as in git
_BOMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_STRAY = re.compile("[\udc80-\udcff]")  # bytes that are not UTF-8
# ISO 2022 is all ASCII bytes, and declares itself by these. Terminals use `ESC ( B` as well.
_ISO_2022 = re.compile(rb"\x1b(?:\$[@AB()*+]|\([IJ]|\.[AF])")
# What looks like ASCII but may be part of another character: the second byte of one in Shift-JIS,
# GBK or Big5, and all that ISO 2022 has shifted.
_MAYBE_NOT_ASCII = re.compile(
    r"(?<=[^\0-\x7f])[0-~]|\x1b(?:\$\(?[@-~]|\(I).*?(?:\x1b\([BJ]|\Z)|\x0e.*?(?:\x0f|\Z)"
    r"|\x1b[ -/]+[0-~]|\x1bN..?",
    re.DOTALL,
)
_UNREADABLE = "\ufffd"


class Binary(Exception):
    """The file is not text."""


def visible(text: str) -> str:
    """Shows each byte that is not UTF-8 as U+FFFD. Offsets stay the same."""
    return text if text.isascii() else _STRAY.sub(_UNREADABLE, text)


def surely_ascii(text: str) -> str:
    """Replaces what only looks like ASCII in some encoding. Offsets and lines stay the same."""
    return _MAYBE_NOT_ASCII.sub(lambda found: re.sub("[^\n]", _UNREADABLE, found[0]), text)


def is_utf8(file: BinaryIO, size: int) -> bool:
    """Judged by the first `size` bytes."""
    decoder, edge = codecs.getincrementaldecoder("utf-8")(), b""
    try:
        while chunk := file.read(min(CHUNK_BYTES, size - file.tell())):
            decoder.decode(chunk)
            if _ISO_2022.search(edge + chunk):
                return False
            edge = chunk[-2:]
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def numbered(lines: Iterable[str], first: int) -> Iterator[str]:
    return (f"{number}\t{line}" for number, line in enumerate(lines, first))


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

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, _lossless(self.encoding))

    def adapt(self, new: str, replaced: str = "") -> str:
        """The model's text with this file's line endings."""
        try:
            new.encode()
        except UnicodeEncodeError as error:
            raise ToolError(
                f"cannot write {new[error.start]!r}: it is a lone surrogate, not a character"
            ) from None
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
