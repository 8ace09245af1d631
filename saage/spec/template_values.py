"""What flows through a running template: missing values, and text that knows where it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jinja2 import ChainableUndefined, Undefined
from jinja2.exceptions import UndefinedError
from jinja2.runtime import Context
from jinja2.utils import missing

from saage.spec.template_text import as_text, unset_mark

MAX_DIGITS = 4_000  # Python prints no integer of more than 4,300.
_MAX_BITS = MAX_DIGITS * 10 // 3


class Missing(ChainableUndefined):
    """A name or key that is not set. Whatever is looked up in it, or made of it, is missing too."""

    __slots__ = ()


class Blank(Missing):
    """A missing value that has been warned of, and that the template carries on with."""

    __slots__ = ()

    def _compare(self, other: object) -> bool:
        return False

    def _same(self) -> Blank:
        return self

    __lt__ = __le__ = __gt__ = __ge__ = _compare  # type: ignore[assignment]
    __neg__ = __pos__ = __abs__ = _same  # type: ignore[assignment]


class Marked(Blank):
    """A blank that shows where it lands."""

    __slots__ = ()

    def __str__(self) -> str:
        return unset_mark(str(self._undefined_name))


class Scope(Context):
    """One rendering. `parent` is the store, which is never copied."""

    on_missing: Callable[[str], None]
    blank: type[Blank]

    def resolve_or_missing(self, key: str) -> Any:
        return self.vars[key] if key in self.vars else self.parent.get(key, missing)

    def read(self, value: Any, source: str = "") -> Any:
        """`value` is about to be used, with no `default` or `is defined` to guard it."""
        if type(value) is not Missing:
            return value
        name = source or str(value._undefined_name)
        self.on_missing(name)
        return self.blank(name=name)

    def settle(self, value: Any) -> Any:
        """`value` as the store could hold it, with nothing of Jinja's left inside."""
        if type(value) is int:
            check_bits(value.bit_length())
        if type(value) in (str, int, bool) or value is None or isinstance(value, float):
            return value
        if isinstance(value, str):
            return "".join([value, ""])
        if isinstance(value, Undefined):
            return str(self.read(value))
        if type(value) is dict:
            return {self.settle(key): self.settle(item) for key, item in value.items()}
        if isinstance(value, Mapping):
            return value
        if isinstance(value, Iterable) and not callable(value) and not isinstance(value, bytes):
            return [self.settle(item) for item in value]
        raise TypeError(f"a {type(value).__name__} is not a value that a flow can use")


class Text(str):
    """Rendered text that remembers its pieces. Jinja passes it through `str()`."""

    pieces: Iterable[str] = ()

    def __str__(self) -> str:
        return self


class Shell(Text):
    """The template's own text, or a value marked `raw`: the only text that a shell may run."""


class Printed(Text):
    """The text of a `{{ }}`, with its value."""

    value: Any


def check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise OverflowError(f"a number may have {MAX_DIGITS:,} digits at most")


def capture(pieces: Iterable[str]) -> Text:
    """The output of a macro or a block, in which values are still told from shell text."""
    pieces = list(pieces)
    text = Text("".join(pieces))
    text.pieces = pieces
    return text


def printed(scope: Scope, value: Any) -> str:
    if isinstance(value, Shell):
        return value
    if type(value) is Undefined:  # `a if b` with no `else`: not even an empty word.
        return Shell()
    value = scope.settle(value)
    text = Printed(as_text(value))
    text.value = value
    return text


def raw(scope: Scope, value: Any) -> Shell:
    pieces = value.pieces if isinstance(value, Text) else ()
    value = scope.settle(value)
    text = Shell(" ".join(map(as_text, value)) if isinstance(value, list) else as_text(value))
    text.pieces = pieces
    return text


def flatten(pieces: Iterable[str]) -> Iterator[tuple[bool, Any]]:
    """Each piece as `(True, shell text)` or `(False, value)`. Text of unknown origin is a value."""
    for piece in pieces:
        if isinstance(piece, Printed):
            yield False, piece.value
        elif isinstance(piece, Text) and (piece.pieces or not isinstance(piece, Shell)):
            yield from flatten(piece.pieces)
        else:
            yield isinstance(piece, Shell), piece


def name_in(error: UndefinedError) -> str:
    """The name that Jinja's own complaint about a missing value ends with."""
    quoted = str(error).split("'")
    return quoted[-2] if len(quoted) > 2 else str(error)
