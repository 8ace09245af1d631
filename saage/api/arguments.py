"""Checks a public function's arguments against its annotations, before it does anything."""

from __future__ import annotations

import inspect
import os
import reprlib
from collections.abc import Callable, Mapping
from functools import cache, wraps
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec
from typing_extensions import get_protocol_members, is_protocol

from saage.errors import UsageError, did_you_mean

F = TypeVar("F", bound=Callable[..., Any])


def checked(function: F) -> F:
    """A bad argument is a `UsageError`; an unknown or missing one is a `TypeError`."""

    def check(args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        signature, hints = _declared(function)
        for name in kwargs.keys() - hints.keys():
            raise TypeError(f"unknown option '{name}'{did_you_mean(name, hints)}")
        signature.bind(*args, **kwargs)
        for name, value in (*zip(signature.parameters, args, strict=False), *kwargs.items()):
            if problem := _problem(value, hints[name]):
                raise UsageError(f"{name} cannot be {reprlib.repr(value)}: {problem}")

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        check(args, kwargs)
        return function(*args, **kwargs)

    @wraps(function)
    async def call_async(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        check(args, kwargs)
        return await function(*args, **kwargs)

    return cast(F, call_async if inspect.iscoroutinefunction(function) else call)


@cache
def _declared(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    if "options" in hints:  # `**options: Unpack[SomeTypedDict]`
        hints |= get_type_hints(get_args(hints.pop("options"))[0], include_extras=True)
    return inspect.signature(function), hints


def _problem(value: object, hint: Any) -> str | None:
    """Unions and protocols are handled here, since msgspec supports only some of them."""
    if get_origin(hint) in (Union, UnionType):
        kinds = get_args(hint)
        if os.PathLike[str] in kinds and isinstance(value, (str, os.PathLike)):
            return "a path has no NUL in it" if "\0" in str(value) else None
        problems = [_problem(value, kind) for kind in kinds]
        return problems[0] if all(problems) else None
    if is_protocol(hint):
        methods = sorted(get_protocol_members(hint))
        fits = any(callable(getattr(value, name, None)) for name in methods)
        return None if fits else f"it has no method {' or '.join(methods)}"
    try:
        msgspec.convert(value, hint)
    except msgspec.ValidationError as error:
        return str(error)
    return None
