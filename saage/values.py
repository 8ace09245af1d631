"""Reads values from text, and formats them for templates, JSON and people.

A store holds JSON's types, plus numbers that remember their spelling.
"""

from __future__ import annotations

import json
import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

MAX_DEPTH = 100
DECIMAL = re.compile(
    r"[-+]?(?:(?:(?:0|[1-9][0-9]{0,999})(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)",
    re.IGNORECASE,
)
_JSON_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_DURATION = r"\s*([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)\s*(ms|s|m|h|d|)\s*"
_SECONDS_PER = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[#%()*+][0-~]|[6-9=>DEHMNOc\\])"
_CONTROLS = rf"{_ESCAPES}|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_STRINGS = r"\x1b[\]PX^_k][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links' addresses, images
_TO_LINE_START = r"\x1b\[[01]?G"
_INNER_BAR = r"\n{1,9}(\r[^\n\r\x1b]*)(?:\x1b\[A)+"  # drawn below the cursor, as tqdm does
_HARMLESS = bytes((9, 10, *range(32, 127)))

_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


class Spelled(float):
    """A number that prints as it was written, so that version `3.10` never becomes `3.1`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type[Spelled], tuple[str]]:
        return Spelled, (self.text,)


class Lazy(Mapping[str, Any]):
    """A mapping that reads its values on use, and refuses one that is too large."""

    __slots__ = ()

    @abstractmethod
    def printable(self) -> dict[str, Any]:
        """All its values, with those that are too large cut short."""


def entries(mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """Its items, for printing."""
    return (mapping.printable() if isinstance(mapping, Lazy) else mapping).items()


def number_or_text(text: str) -> int | float | str:
    """`7`, `.5`, `1e-05` and `nan` are numbers; `007` and all else stay text."""
    if not DECIMAL.fullmatch(text):
        return text
    if text.lstrip("-").isdigit() and text != "-0":
        return int(text)
    number = float(text)
    return number if repr(number) == text else Spelled(text)


def seconds(duration: object) -> float:
    """Read `90`, `90s`, `15m` or `2h`."""
    match = re.fullmatch(_DURATION, str(duration))
    if match is None:
        raise ValueError(f"{duration!r} is not a duration; write seconds, or 90s, 15m or 2h")
    return float(match[1]) * _SECONDS_PER[match[2]]


def plain(value: Any) -> Any:
    """A copy made of JSON's types alone. JSON has no NaN or infinity, so those become text."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(value)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in entries(value)}
    if isinstance(value, Iterable):
        return [plain(item) for item in value]
    return str(value)


def as_text(value: Any) -> str:
    """How a template prints it."""
    if isinstance(value, str):
        return value
    return as_json(value) if isinstance(value, (list, tuple, Mapping)) else str(value)


def as_json(value: Any, indent: int | None = None, depth: int = 0) -> str:
    """JSON that keeps a number's spelling where JSON allows it, which `json.dumps` cannot."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return f'"{value}"'
        return repr(value) if re.fullmatch(_JSON_NUMBER, repr(value)) else repr(float(value))
    if isinstance(value, (list, tuple)):
        brackets, items = "[]", [as_json(item, indent, depth + 1) for item in value]
    elif isinstance(value, Mapping):
        brackets = "{}"
        items = [f"{_encode(str(k))}: {as_json(v, indent, depth + 1)}" for k, v in value.items()]
    else:
        return str(value) if type(value) is int else _encode(value)
    if indent is None or not items:
        return brackets[0] + ", ".join(items) + brackets[1]
    outer = "\n" + " " * indent * depth
    inner = outer + " " * indent
    return brackets[0] + inner + f",{inner}".join(items) + outer + brackets[1]


def is_shallow(value: Any) -> bool:
    """Whether it nests no deeper than recursive code can safely follow."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, (dict, list))
        )
        if not (level := [item for holder in holders for item in holder]):
            return True
    return False


def head_and_tail(text: str, limit: int) -> str:
    """At most `limit` characters of `text`, with a mark where the middle was cut."""
    if len(text) <= limit:
        return text
    mark = f"\n[... cut: {len(text):,} characters in all ...]\n"
    half = max((limit - len(mark)) // 2, 1)
    return text[:half] + mark + text[-half:]


def one_line(text: str, width: int | None = None) -> str:
    """Each run of white space becomes one space. Text longer than `width` ends in dots."""
    line = " ".join(text.split())
    return line if width is None or len(line) <= width else line[: width - 3] + "..."


def printable(text: str) -> str:
    """Without escape sequences, so that a model's or a command's text cannot drive the terminal."""
    if text.isascii() and not text.encode().translate(None, _HARMLESS):
        return text  # twenty times as fast as the search, which matters for a long log
    return re.sub(_CONTROLS, "", text.replace("\r\n", "\n").replace("\r", "\n"))


def without_strings(output: str) -> str:
    """Without the sequences that carry text. Not for a diff or a prompt, where that could hide."""
    return re.sub(_STRINGS, "", output)


def on_screen(output: str) -> str:
    """A command's output as a terminal leaves it: of a line that is redrawn, only the last."""
    return redrawn(output)[1]


def redrawn(output: str) -> tuple[bool, str]:
    """`on_screen` for a piece of output, and whether it draws over the line that it begins in."""
    if "\x1b" in output:
        output = re.sub(_TO_LINE_START, "\r", re.sub(_INNER_BAR, r"\1", without_strings(output)))
        output = re.sub(_ESCAPES, "", output)  # or one in a line end would seem to redraw the line
    if "\r" not in output:
        return False, printable(output)
    lines = [line.rstrip("\r").rpartition("\r") for line in output.split("\n")]
    return bool(lines[0][1]), printable("\n".join(last for _, _, last in lines))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def figures(*scores: float) -> list[str]:
    """Each with six digits, or with as many more as it takes to show how they differ."""

    def rounded(digits: int) -> list[float]:
        return [float(f"{score:.{digits}g}") for score in scores]

    exact = rounded(15)  # further digits are the noise of arithmetic
    slack = (max(exact) - min(exact)) / 50 if len(set(exact)) > 1 else math.inf

    def is_enough(digits: int) -> bool:
        errors = (abs(near - score) for near, score in zip(rounded(digits), exact, strict=True))
        return len(set(rounded(digits))) >= len(set(exact)) and max(errors, default=0) <= slack

    digits = next(filter(is_enough, range(5, 15)), 14) + 1
    return [f"{s:.0f}" if 10**digits - 1 < abs(s) < 1e15 else f"{s:.{digits}g}" for s in scores]


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min".removesuffix(" 0 min")
    return f"{minutes} min {seconds} s" if seconds else f"{minutes} min"


def cost(usd: float | None) -> str:
    return "cost unknown" if usd is None else f"${usd:.{4 if 0 < usd < 1 else 2}f}"
