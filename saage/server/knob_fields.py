"""Knobs as form fields: converts between a value and its text.

Values are sent as text, since a browser would round a long integer and turn `3.10` into `3.1`.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from saage.errors import UsageError
from saage.spec import knobs
from saage.spec.flow import Flow
from saage.spec.knob_types import Input, KnobType, read_as, read_untyped, type_of
from saage.values import as_json

_ALTERED = re.compile("[\r\0\ud800-\udfff]")  # what a page cannot hold as it is


class KnobField(Struct):
    name: str
    type: KnobType | None = None
    value: Any = None  # what it shows at first
    default: Any = None  # what it falls back to when it is cleared
    declared: Input = Input()
    doubt: str = ""

    def text_of(self, value: Any) -> str:
        if value is None:
            return "" if self.default is None or self.type == "string" else "null"
        if isinstance(value, str) and (self.type or _is_only_text(value)):
            return value
        return repr(value) if isinstance(value, float) else as_json(value)

    @property
    def text(self) -> str:
        return self.text_of(self.value)

    @property
    def exact(self) -> str:
        """JSON to send while the field is unchanged, if its text would lose something."""
        is_lost = _ALTERED.search(self.text) or (self.value is None and self.default is not None)
        return json.dumps(self.value if self.value is None else self.text) if is_lost else ""

    @property
    def choices(self) -> list[str]:
        choices = self.declared.choices or ((True, False) if self.type == "boolean" else ())
        return [self.text_of(read_as(self.type, choice)) for choice in choices]

    @property
    def version(self) -> int:
        """Changes whenever the knob's definition does."""
        return zlib.crc32(ascii((self.default, self.declared)).encode())

    @property
    def is_required(self) -> bool:
        return self.declared.required

    def read(self, text: Any) -> Any:
        """A `ValueError` says what is wrong. Anything but text is taken to be the value."""
        is_text = isinstance(text, str)
        if self.is_required and (text is None or (is_text and not text.strip())):
            raise ValueError("is required")
        if text is None or (is_text and self.type != "string" and text.strip() in ("", "null")):
            return None
        if self.declared.type:
            return self.declared.accept(text)
        if self.type is None:
            return read_untyped(text) if is_text else text
        # A default of `1` does not rule out `0.5`.
        return read_as("number" if self.type == "integer" else self.type, text)


def fields_of(flow: Flow | None, values: Mapping[str, Any] | None = None) -> list[KnobField]:
    """A flow's knobs with their defaults or, where a run has them, with its `values`."""
    inputs = flow.spec.inputs if flow else {}
    defaults = knobs.expanded_defaults(flow) if flow else {}
    shown = defaults | dict(values or {})
    fields = []
    for name in inputs | shown:
        declared, default = inputs.get(name, Input()), defaults.get(name)
        field = KnobField(
            name, declared.type or type_of(default), shown.get(name), default, declared
        )
        if declared.type and field.value is not None:
            with suppress(ValueError):  # the flow has changed; a launch will say so
                field.value = declared.accept(field.value)
        fields.append(field)
    return fields


def changed_values(fields: Iterable[KnobField], texts: Mapping[str, Any]) -> dict[str, Any]:
    """The values that differ from the fields' own. The rest are left to the flow or the run."""
    known = {field.name: field for field in fields}
    values, problems = {}, []
    for name, text in texts.items():
        field = known.get(name) or KnobField(name)
        is_same = name in known and text == field.text
        try:
            if not is_same:
                values[name] = field.read(text)
            elif field.is_required:
                field.read(text)
        except ValueError as error:
            problems.append(UsageError(f"{name} {error}", field=f"overrides.{name}"))
    if problems:
        raise UsageError.of(*problems)
    return values


def _is_only_text(text: str) -> bool:
    """Whether a knob with no type reads it back as itself. If not, it is shown in quotes."""
    return bool(text.strip()) and read_untyped(text) == text
