"""How a run differs from a script's `expect`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from saage.errors import did_you_mean
from saage.runs.result import RunResult
from saage.spec.script_yaml import Expect, ExpectedError, keys_for
from saage.values import head_and_tail, plain


def differences(expect: Expect, result: RunResult, workspace: Path) -> Iterator[str]:
    status = expect.status or ("failed" if expect.error else "completed")
    if result.status != status:
        # All else would differ for this one reason.
        yield f"status: expected {status}, got {result.status}{_why(result)}"
        return
    if expect.error is not None:
        yield from _error_differences(expect.error, result)
    yield from value_differences("shared", expect.shared, result.shared)
    yield from value_differences("outputs", expect.outputs, result.outputs)
    for name, pattern in expect.files.items():
        if difference := file_difference(workspace / name, pattern):
            yield f"files.{name}: {difference}"


def value_differences(place: str, expected: Any, actual: Any) -> Iterator[str]:
    """A mapping may hold more than is expected, at any depth; a list may not."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        for key, part in expected.items():
            if key in actual:
                yield from value_differences(f"{place}.{key}", part, actual[key])
            else:
                hint = did_you_mean(key, map(str, actual))
                yield f"{place}.{key}: expected {_shown(part)}, but it is not set{hint}"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from value_differences(f"{place}[{index}]", *pair)
    elif plain(expected) != plain(actual) or isinstance(expected, bool) != isinstance(actual, bool):
        yield f"{place}: expected {_shown(expected)}, got {_shown(actual)}"


def file_difference(file: Path, pattern: str | None) -> str:
    if pattern is None:
        return "expected no such file, but it exists" if file.exists() else ""
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        near = did_you_mean(file.name, (other.name for other in file.parent.glob("*")))
        return f"cannot be read: {error.strerror}{near}"
    if re.search(pattern, text, re.MULTILINE):
        return ""
    return f"nothing matches `{pattern}`; it contains:\n{head_and_tail(text, 600).rstrip()}"


def _error_differences(expected: ExpectedError, result: RunResult) -> Iterator[str]:
    error = result.error
    if error is None:
        yield "error: expected one, got none"
        return
    if expected.kind not in (None, error.kind):
        yield f"error.kind: expected {expected.kind}, got {error.kind}{_why(result)}"
    if expected.step not in (None, *keys_for(error.step)):
        yield f"error.step: expected {expected.step}, got {error.step}"
    if not re.search(expected.message or "", error.message, re.MULTILINE):
        yield f"error.message: nothing matches `{expected.message}`; it is:\n{error.message}"


def _why(result: RunResult) -> str:
    if error := result.error:
        return f"\n{error.step or 'the flow'} ({error.kind}): {error.message}"
    return "".join(f"\nthe gate {gate.path} has no answer under `gates`" for gate in result.gates)


def _shown(value: Any) -> str:
    return head_and_tail(json.dumps(plain(value), ensure_ascii=False), 600)
