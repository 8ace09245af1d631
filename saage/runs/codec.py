"""Records to lines and back, with secrets masked and store values kept exactly."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct

from saage.masking import Masker
from saage.runs.output import CommandOutput, CommandResult
from saage.runs.records import Record
from saage.values import Spelled, number_or_text

T = TypeVar("T")

# Only these fields are masked. Masking a name that replay looks things up by would break the run.
_CONTENT = frozenset(
    {"given", "knobs", "result", "writes", "metrics", "feedback", "value", "text"}
    | {"changes", "failure", "receipts", "error", "files"}
)


class Codec:
    def __init__(self, logs: Path, masker: Masker | None = None) -> None:
        self._logs = logs
        self._masker = masker or Masker({})
        self._decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)

    def encode(self, record: Record) -> bytes:
        if record.value_fields:
            packed = {name: _pack(getattr(record, name)) for name in record.value_fields}
            record = msgspec.structs.replace(record, **packed)
        line = _json(record)
        if self._masker.found_in_json(line):
            fields = msgspec.json.decode(line).items()
            line = _json({k: self._masker.value(v) if k in _CONTENT else v for k, v in fields})
        return line + b"\n"

    def decode(self, line: bytes) -> Record:
        record = self._decoder.decode(line)
        if b'{"$' in line:
            for name in record.value_fields:
                setattr(record, name, self._unpack(getattr(record, name)))
        return record

    def encode_value(self, value: object) -> Raw:
        """An effect's value: a Struct, or a store value."""
        return Raw(_json(value if isinstance(value, Struct) else _pack(value)))

    def decode_value(self, raw: Raw, type_: type[T]) -> T:
        if isinstance(type_, type) and issubclass(type_, Struct):
            return msgspec.json.decode(raw, type=type_)
        value: T = self._unpack(msgspec.json.decode(raw))
        return value

    def _unpack(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._unpack(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$number" in value:
            return number_or_text(value["$number"])
        if "$command" in value:
            output = msgspec.convert(value["$command"], CommandOutput)
            return CommandResult(output, self._logs, value.get("json", False))
        pairs = value["$pairs"] if "$pairs" in value else value.items()
        return {key: self._unpack(item) for key, item in pairs}


def _pack(value: Any) -> Any:
    """Wrap values that JSON cannot represent in objects whose first key starts with `$`."""
    if value is None or value is UNSET or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        exact = math.isfinite(value) and not isinstance(value, Spelled)
        return float(value) if exact else {"$number": repr(value)}
    if type(value) is CommandResult:
        return {"$command": value.output, **({"json": True} if value.has_json else {})}
    if isinstance(value, (dict, Mapping)):  # `dict` first, as the `Mapping` check is slow
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _pack(item) for key, item in value.items()}
        return {"$pairs": [[_key(key), _pack(item)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        return [_pack(item) for item in value]
    return str(value)


def _key(key: object) -> object:
    return key if key is None or isinstance(key, (str, int)) else str(key)


def _json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, from a file name or a model
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="replace")
