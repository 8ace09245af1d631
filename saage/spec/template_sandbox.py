"""The Jinja environment: what a template may reach, its filters, and how much it may build."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from jinja2 import Undefined, pass_context
from jinja2.exceptions import SecurityError
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from saage.spec.template_text import as_json, as_text
from saage.spec.template_values import (
    MAX_DIGITS,
    Missing,
    Scope,
    Shell,
    capture,
    check_bits,
    printed,
    raw,
)
from saage.values import number_or_text

MAX_LENGTH = 10_000_000
MAX_RANGE = 1_000_000
GUARD_FILTERS = ("default", "d")

_MAPPING_METHODS = ("get", "items", "keys", "values")
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson")
_ON_TEXT = ("capitalize", "center", "indent", "lower", "replace", "string", "title", "trim")
_ON_TEXT_TOO = ("truncate", "upper", "wordcount", "wordwrap", "lines", "split", "fromjson")
_WIDE_FIELD = re.compile(r"(?:%[-+ #.0]*|\{[^{}:]*:[^{}0-9]*[0-9]?\.?)[1-9][0-9]{7}")


class Sandbox(ImmutableSandboxedEnvironment):
    context_class = Scope
    concat = staticmethod(capture)
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A key or an attribute, never a method: `results.items` is a step, run or not."""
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
    for name in ("random", "attr"):  # One would not replay; the other hands out methods.
        del filters[name]
    env.filters = {name: _adapted(name, function) for name, function in filters.items()}
    # Only compiled code can spell these.
    env.filters["the read"] = pass_context(lambda scope, value, source: scope.read(value, source))
    env.filters["the output"] = pass_context(lambda scope, value: printed(scope, value))
    env.filters["the source"] = pass_context(lambda scope, text: Shell(text))
    env.filters["the method"] = pass_context(lambda scope, obj, name: env.method(obj, name))
    env.filters["the function"] = pass_context(lambda scope, name: env.globals[name])
    return env


def _filters() -> dict[str, Callable[..., Any]]:
    @pass_context
    def tojson(scope: Scope, value: Any, indent: int | None = None) -> str:
        return as_json(scope.settle(value), indent)

    @pass_context
    def join(scope: Scope, items: Any, d: str = "", attribute: str | int | None = None) -> str:
        if attribute is not None:
            items = map(make_attrgetter(scope.environment, attribute), items)
        return str(d).join([as_text(scope.settle(item)) for item in items])

    return {
        "raw": pass_context(lambda scope, value: raw(scope, value)),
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
    wants_text = name in _ON_TEXT + _ON_TEXT_TOO  # `indent` would even extend a list in place.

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


def _check_growth(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() + right.bit_length()
        if operator == "**":
            bits = (left.bit_length() - 1) * max(right, 0)
        check_bits(bits)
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
    if isinstance(text, str) and _WIDE_FIELD.search(text):
        _too_long()


def _too_long() -> NoReturn:
    raise OverflowError(f"repeating or padding may make {MAX_LENGTH:,} characters at most")
