"""The store's first values: a flow's defaults, and what `--set`, `with` or a caller gives."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from saage.documents.text import decode
from saage.errors import StepError, UsageError, did_you_mean
from saage.spec.flow import Flow
from saage.spec.knob_types import read_as, read_untyped, type_of
from saage.spec.templates import render

_HOME = r"(?:~|\$HOME|\$\{HOME\})(?=/)"


def parse_sets(flow: Flow, pairs: Sequence[str]) -> dict[str, Any]:
    """Read `key=value` pairs. `key=@file` takes a file's text; `key=@@x` is the text `@x`."""
    values, problems = {}, []
    for pair in pairs:
        key, equals, text = pair.partition("=")
        key = key.strip()
        if not equals or not key:
            problems.append(f"--set {pair}: write key=value")
            continue
        try:
            values[key] = _read(flow, key, text)
        except ValueError as error:
            problems.append(f"--set {key} {error}")
        except UsageError as error:
            problems.append(f"--set {key}: {error}")
    if problems:
        raise UsageError("\n".join(problems))
    return values


def names_in(pairs: Sequence[str]) -> dict[str, str]:
    """Each with its value as it was typed."""
    return {name.strip(): text for name, _, text in (pair.partition("=") for pair in pairs)}


def with_file_read(pair: str) -> str:
    """`key=@file` as a pair that means the same on another machine."""
    key, _, value = pair.partition("=")
    if not value.startswith("@") or value.startswith("@@"):
        return pair
    text = _read_file(value[1:])
    return f"{key}=@{text}" if text.startswith("@") else f"{key}={text}"


def first_values(flow: Flow, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults with `given` over them, checked. An optional input with neither stays unset."""
    values = expanded_defaults(flow) | dict(given)
    if flow.is_workflow_md and (values.get("prompt") is None or not str(values["prompt"]).strip()):
        raise UsageError(
            f"flow {flow.name} needs a task, which is its knob 'prompt'",
            cli=f': saage run {flow.name} "TASK"',
            field="overrides.prompt",
        )
    problems = [
        UsageError(unknown_knob(flow, key), field=f"overrides.{key}")
        for key in given
        if key not in flow.mentions
    ]
    for key, declared in flow.spec.inputs.items():
        field = f"overrides.{key}"
        if declared.required and values.get(key) is None:
            about = f" ({declared.description.strip()})" if declared.description else ""
            how = f"; give it with --set {key}=VALUE"
            problems.append(UsageError(f"input {key!r}{about} is required", cli=how, field=field))
        elif key in values:
            try:
                values[key] = declared.accept(values[key])
            except ValueError as error:
                problems.append(UsageError(f"input {key!r} {error}", field=field))
    if problems:
        raise UsageError.of(*problems)
    return values


def workspace(flow: Flow, given: Mapping[str, Any]) -> str:
    """The flow's `workspace`, which may be a template over its knobs."""
    try:
        text = render(flow.spec.workspace or "", {**defaults(flow), **given}, lambda warning: None)
    except StepError as error:
        raise UsageError(f"workspace: {error}") from None
    return os.path.expanduser(text.strip() or ".")


def required_inputs(flow: Flow) -> list[str]:
    """The inputs that have no value unless one is given."""
    known = defaults(flow)
    return [k for k, input_ in flow.spec.inputs.items() if input_.required and known.get(k) is None]


def unknown_knob(flow: Flow, key: str) -> str:
    knobs = ", ".join({**flow.spec.inputs, **flow.spec.shared})
    hint = did_you_mean(str(key)[:100], flow.mentions) or (knobs and f"; its knobs are {knobs}")
    return f"flow {flow.name} never mentions {key!r}{hint}"


def defaults(flow: Flow) -> dict[str, Any]:
    inputs = flow.spec.inputs.items()
    return flow.spec.shared | {
        k: input_.default for k, input_ in inputs if input_.default is not ...
    }


def expanded_defaults(flow: Flow) -> dict[str, Any]:
    """As a run gets them, with the home folder in place of `~`."""
    return {key: _expand_home(value) for key, value in defaults(flow).items()}


def _read(flow: Flow, key: str, text: str) -> Any:
    if key not in flow.mentions:
        raise UsageError(unknown_knob(flow, key))
    if text.startswith("@"):
        text = text[1:] if text.startswith("@@") else _read_file(text[1:])
    if (declared := flow.spec.inputs.get(key)) and declared.type:
        return declared.accept(text)
    knob_type = type_of(flow.spec.shared.get(key))
    if knob_type is None:
        return read_untyped(text)
    # A default of `1` does not say that `0.5` is wrong.
    return read_as("number" if knob_type == "integer" else knob_type, text)


def _read_file(name: str) -> str:
    try:
        return decode(Path(os.path.expanduser(name)).read_bytes(), name)
    except OSError as error:
        raise UsageError(
            f"cannot read {name}: {error.strerror}; for text that starts with @, write @@"
        ) from None


def _expand_home(value: Any) -> Any:
    """Always a copy, so that no run can change the flow's own lists and mappings."""
    if isinstance(value, list):
        return [_expand_home(item) for item in value]
    if isinstance(value, dict):
        return {key: _expand_home(item) for key, item in value.items()}
    if isinstance(value, str) and (match := re.match(_HOME, value)):
        return os.path.expanduser("~").rstrip("/") + value[match.end() :]
    return value
