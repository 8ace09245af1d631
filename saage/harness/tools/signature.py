"""Makes a tool from a typed function, with its docstring as the description."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec

from saage.errors import UsageError, did_you_mean
from saage.harness.tools.base import Access, Output, Tool, ToolContext, ToolError, at_most_once
from saage.providers.base import ToolSchema
from saage.threads import in_daemon_thread

LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider accepts


def builtin(
    function: Callable[..., Awaitable[str | Output]],
    access: Access,
    *,
    concurrent: bool = False,
    ends: bool = False,
) -> Tool:
    """`function` takes the ToolContext, then the model's arguments."""
    signature = _Signature(function, function.__name__, skip=1)

    async def call(ctx: ToolContext, arguments: dict[str, Any]) -> str | Output:
        return await function(ctx, **signature.check(arguments))

    return Tool(signature.schema, access, call, concurrent, ends)


def from_function(function: Callable[..., Any], name: str = "") -> Tool:
    """A caller's own function, sync or async. It is never called twice for one tool call."""
    try:
        signature = _Signature(function, name or getattr(function, "__name__", ""), skip=0)
    except (TypeError, NameError, ValueError) as error:
        raise UsageError(f"cannot make a tool of {function!r}: {error}") from None

    async def call(ctx: ToolContext, arguments: dict[str, Any]) -> str:
        bound = partial(function, **signature.check(arguments))
        return await at_most_once(ctx, signature.schema.name, lambda: _text_of(bound))

    return Tool(signature.schema, "full", call)


async def _text_of(bound: Callable[[], Any]) -> str:
    try:
        result = bound() if inspect.iscoroutinefunction(bound) else await in_daemon_thread(bound)
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, str):
            return result
        return msgspec.json.encode(result, enc_hook=_as_json).decode()
    except ToolError:
        raise
    except (Exception, SystemExit) as error:
        raise ToolError(f"{type(error).__name__}: {error}") from error


def _as_json(value: Any) -> Any:
    for method in ("model_dump", "tolist"):  # pydantic's models; numpy's arrays and numbers
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


class _Signature:
    def __init__(self, function: Callable[..., Any], name: str, skip: int) -> None:
        if not LEGAL_NAME.fullmatch(name):
            raise ValueError("its name must be 1 to 64 letters, digits, `_` or `-`")
        parameters = list(inspect.signature(function).parameters.values())[skip:]
        for p in parameters:
            if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                raise ValueError(f"`{p}` cannot be passed by name")
        hints = get_type_hints(function, include_extras=True)
        self._types = {p.name: hints.get(p.name, Any) for p in parameters}
        self._required = [p.name for p in parameters if p.default is p.empty]
        for optional in self._types.keys() - self._required:
            self._types[optional] = _without_none(self._types[optional])
        schemas, definitions = msgspec.json.schema_components(
            self._types.values(), schema_hook=_path_schema
        )
        schema: dict[str, Any] = {
            "type": "object",
            "properties": dict(zip(self._types, schemas, strict=True)),
            "required": self._required,
            "additionalProperties": False,
        }
        if definitions:
            schema["$defs"] = definitions
        self.schema = ToolSchema(name, inspect.getdoc(function) or name, schema)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if name not in self._types:
                raise self._error(f"unknown argument '{name}'{did_you_mean(name, self._types)}")
        for name in self._required:
            if name not in arguments:
                raise self._error(f"missing argument '{name}'")
        return {
            name: self._convert(name, value)
            for name, value in arguments.items()
            if value is not None or name in self._required
        }

    def _convert(self, name: str, value: Any) -> Any:
        type_ = self._types[name]
        try:
            return msgspec.convert(value, type_, strict=False, dec_hook=_path_value)
        except (msgspec.ValidationError, UnicodeError) as error:
            for other in _other_readings(value):
                with contextlib.suppress(msgspec.ValidationError, UnicodeError):
                    return msgspec.convert(other, type_, strict=False, dec_hook=_path_value)
            raise self._error(f"bad argument '{name}': {error}") from None

    def _error(self, problem: str) -> ToolError:
        expected = ", ".join(
            f"{name}{'' if name in self._required else '?'}: {schema.get('type', 'value')}"
            for name, schema in self.schema.parameters["properties"].items()
        )
        return ToolError(f"{problem}\nExpected: {self.schema.name}({expected})")


def _path_schema(type_: type) -> dict[str, Any]:
    if type_ is not Path:
        raise TypeError(
            f"{type_.__name__} cannot be represented in JSON; use a dataclass or a TypedDict"
        )
    return {"type": "string"}


def _path_value(type_: type, value: Any) -> Path:
    return Path(value)


def _other_readings(value: Any) -> list[Any]:
    """Models send a number for text, a list as its JSON, and one item for a list."""
    if type(value) is int:
        return [str(value)]
    if not isinstance(value, str):
        return []
    try:
        return [msgspec.json.decode(value), [value]]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return [[value]]


def _without_none(type_: Any) -> Any:
    """Leaving an argument out says the same as null, and some servers refuse `anyOf`."""
    if get_origin(type_) not in (Union, UnionType):
        return type_
    return Union[tuple(part for part in get_args(type_) if part is not type(None))]  # noqa: UP007
