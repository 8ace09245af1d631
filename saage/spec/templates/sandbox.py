"""What a running template works with: its values, its filters, and the limits on both."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from jinja2 import ChainableUndefined, Undefined, pass_context
from jinja2.exceptions import SecurityError
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing

from saage.spec.templates.problems import unset_mark
from saage.values import as_json, as_text, number_or_text

MAX_DIGITS = 4_000  # Python prints no integer of more than 4,300.
MAX_LENGTH = 10_000_000
MAX_RANGE = 1_000_000
GUARD_FILTERS = ("default", "d")

_MAX_BITS = MAX_DIGITS * 10 // 3
_MAPPING_METHODS = ("get", "items", "keys", "values")
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson")
_TEXT_FILTERS = (
    *("capitalize", "center", "indent", "lower", "replace", "string", "title", "trim"),
    *("truncate", "upper", "wordcount", "wordwrap", "lines", "split", "fromjson"),
)
_WIDE_FIELD = r"(?:%[-+ #.0]*|\{[^{}:]*:[^{}0-9]*[0-9]?\.?)[1-9][0-9]{7}"


class Missing(ChainableUndefined):
    """A name or key that is not set. Whatever is looked up in it, or made of it, is missing too."""

    __slots__ = ()


class Blank(Missing):
    """A missing value after its warning. It prints as nothing, and rendering continues."""

    __slots__ = ()

    def _compare(self, other: object) -> bool:
        return False

    def _same(self) -> Blank:
        return self

    __lt__ = __le__ = __gt__ = __ge__ = _compare  # type: ignore[assignment]
    __neg__ = __pos__ = __abs__ = _same  # type: ignore[assignment]


class MarkedBlank(Blank):
    """A blank that prints a mark, to show its position in the text."""

    __slots__ = ()

    def __str__(self) -> str:
        return unset_mark(str(self._undefined_name))


class RenderContext(Context):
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

    def to_value(self, value: Any) -> Any:
        """`value` as the store could hold it, with nothing of Jinja's left inside."""
        if type(value) is int:
            _check_bits(value.bit_length())
        if type(value) in (str, int, bool) or value is None or isinstance(value, float):
            return value
        if isinstance(value, str):
            return "".join([value, ""])
        if isinstance(value, Undefined):
            return str(self.read(value))
        if type(value) is dict:
            return {self.to_value(key): self.to_value(item) for key, item in value.items()}
        if isinstance(value, Mapping):
            return value
        if isinstance(value, Iterable) and not callable(value) and not isinstance(value, bytes):
            return [self.to_value(item) for item in value]
        raise TypeError(f"a {type(value).__name__} is not a value that a flow can use")


class Output(str):
    """Rendered text that remembers its pieces, even through Jinja's calls of `str()`."""

    pieces: Iterable[str] = ()

    def __str__(self) -> str:
        return self


class ShellText(Output):
    """The template's own text, or a value marked `raw`: the only text that a shell may run."""


class PrintedValue(Output):
    """The text of a `{{ }}`, with its value."""

    value: Any


def _capture(pieces: Iterable[str]) -> Output:
    """The output of a macro or a block, with values still kept separate from shell text."""
    pieces = list(pieces)
    text = Output("".join(pieces))
    text.pieces = pieces
    return text


def _printed(context: RenderContext, value: Any) -> str:
    if isinstance(value, ShellText):
        return value
    if type(value) is Undefined:  # `a if b` with no `else`: not even an empty word.
        return ShellText()
    value = context.to_value(value)
    text = PrintedValue(as_text(value))
    text.value = value
    return text


def _raw(context: RenderContext, value: Any) -> ShellText:
    pieces = value.pieces if isinstance(value, Output) else ()
    value = context.to_value(value)
    text = ShellText(" ".join(map(as_text, value)) if isinstance(value, list) else as_text(value))
    text.pieces = pieces
    return text


def split_output(pieces: Iterable[str]) -> Iterator[tuple[bool, Any]]:
    """Each piece as `(True, shell text)` or `(False, value)`. Text of unknown origin is a value."""
    for piece in pieces:
        if isinstance(piece, PrintedValue):
            yield False, piece.value
        elif isinstance(piece, Output) and (piece.pieces or not isinstance(piece, ShellText)):
            yield from split_output(piece.pieces)
        else:
            yield isinstance(piece, ShellText), piece


class Sandbox(ImmutableSandboxedEnvironment):
    context_class = RenderContext
    concat = staticmethod(_capture)
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Never a method: `results.items` is the step `items`, even before it has run."""
        if isinstance(obj, Undefined):
            return obj
        if isinstance(obj, Mapping):
            try:
                return obj[attribute]
            except KeyError:
                if not attribute.startswith("__"):
                    return Missing(obj=obj, name=attribute)
        value = super().getattr(obj, attribute)
        is_method = callable(value) and not isinstance(value, Undefined)
        return Missing(obj=obj, name=attribute) if is_method else value

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, Undefined):
            return argument
        if isinstance(argument, str):
            return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def method(self, obj: Any, name: str) -> Any:
        if isinstance(obj, Undefined):
            return obj
        if isinstance(obj, Mapping) and name not in _MAPPING_METHODS and hasattr(obj, name):
            self.unsafe_undefined(obj, name)
        if name in ("format", "format_map"):
            _check_format(obj)
        method = super().getattr(obj, name)
        if isinstance(method, Undefined):
            raise TypeError(f"a {type(obj).__name__} has no method '{name}'")
        return method

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"'{attribute}' of a {type(obj).__name__} is not allowed")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Undefined):
            return function
        _check_sizes(getattr(function, "__name__", ""), args, kwargs)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for operand in (left, right):
            if isinstance(operand, Undefined):
                return operand
        if operator == "%":
            _check_format(left)
        elif operator in ("*", "**"):
            _check_growth(operator, left, right)
        return super().call_binop(context, operator, left, right)


@functools.cache
def sandbox() -> Sandbox:
    env = Sandbox(
        undefined=Missing,
        keep_trailing_newline=True,
        optimized=False,
        # `${#x}` is shell, so comments get markers that nobody can type.
        comment_start_string="\0\0{#",
        comment_end_string="#}\0\0",
    )
    env.globals = {"len": len, "min": min, "max": max, "abs": abs}
    env.globals |= {"range": _range, "dict": dict, "namespace": Namespace}
    filters: dict[str, Callable[..., Any]] = {**env.filters, **_filters()}
    for name in ("random", "attr"):  # One differs on resume; the other reaches methods.
        del filters[name]
    env.filters = {name: _adapted(name, function) for name, function in filters.items()}
    # For the compiler alone: no template can write a filter's name that has a space in it.
    env.filters["the read"] = pass_context(
        lambda context, value, source: context.read(value, source)
    )
    env.filters["the output"] = pass_context(lambda context, value: _printed(context, value))
    env.filters["the source"] = pass_context(lambda context, text: ShellText(text))
    env.filters["the method"] = pass_context(lambda context, obj, name: env.method(obj, name))
    env.filters["the function"] = pass_context(lambda context, name: env.globals[name])
    return env


def _filters() -> dict[str, Callable[..., Any]]:
    @pass_context
    def tojson(context: RenderContext, value: Any, indent: int | None = None) -> str:
        return as_json(context.to_value(value), indent)

    @pass_context
    def join(
        context: RenderContext, items: Any, d: str = "", attribute: str | int | None = None
    ) -> str:
        if attribute is not None:
            items = map(make_attrgetter(context.environment, attribute), items)
        return str(d).join([as_text(context.to_value(item)) for item in items])

    return {
        "raw": pass_context(lambda context, value: _raw(context, value)),
        "tojson": tojson,
        "join": join,
        "fromjson": lambda text: json.loads(text, parse_float=number_or_text),
        "lines": lambda text: [line for line in re.split(r"\r?\n", text) if line.strip()],
        "split": lambda text, separator=None, limit=-1: text.split(separator, limit),
        "flatten": _flatten,
        "zip": _zip,
    }


def _flatten(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from item if isinstance(item, (list, tuple)) else [item]


def _zip(*lists: Collection[Any]) -> Iterator[list[Any]]:
    if len(set(lengths := [len(each) for each in lists])) > 1:
        raise ValueError(f"zip takes lists of one length, not of {lengths}")
    return map(list, zip(*lists, strict=True))


def _adapted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter that passes a missing value on, and gives a list where Jinja gives a generator."""
    if name in GUARD_FILTERS:
        return function
    at = 1 if hasattr(function, "jinja_pass_arg") else 0
    wants_text = name in _TEXT_FILTERS  # `indent` would even extend a list in place.

    @functools.wraps(function)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[at], Undefined):
            return args[at]
        if wants_text:
            args = (*args[:at], as_text(args[at]), *args[at + 1 :])
        elif name == "format":
            _check_format(args[at])
        _check_sizes(name, args[at + 1 :], kwargs)
        result = function(*args, **kwargs)
        return list(result) if isinstance(result, Iterator) else result

    return adapted


def _range(*bounds: int) -> range:
    numbers = range(*bounds)
    if numbers[MAX_RANGE:]:
        raise OverflowError(f"a range may have {MAX_RANGE:,} items at most")
    return numbers


def _check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise OverflowError(f"a number may have {MAX_DIGITS:,} digits at most")


def _check_growth(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() + right.bit_length()
        if operator == "**":
            bits = (left.bit_length() - 1) * max(right, 0)
        _check_bits(bits)
    for items, count in ((left, right), (right, left)):
        is_repeat = isinstance(items, (str, list, tuple)) and isinstance(count, int)
        if is_repeat and len(as_text(items)) * count > MAX_LENGTH:
            _too_long()


def _check_sizes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if name in _PADDING or name == "round":
        limit = MAX_DIGITS if name == "round" else MAX_LENGTH
        if any(isinstance(size, int) and abs(size) > limit for size in (*args, *kwargs.values())):
            raise OverflowError(f"'{name}' takes a size of {limit:,} at most")


def _check_format(text: Any) -> None:
    if isinstance(text, str) and re.search(_WIDE_FIELD, text):
        _too_long()


def _too_long() -> NoReturn:
    raise OverflowError(f"repeating or padding may make {MAX_LENGTH:,} characters at most")
