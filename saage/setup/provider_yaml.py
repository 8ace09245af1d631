"""Changes the `provider` in config.yaml's text. What no longer applies becomes a comment."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import yaml

_Edit = tuple[int, int, str]  # start, end and the replacement text


def with_provider(text: str, values: Mapping[str, str], dropped: Collection[str]) -> str:
    """Raises `ValueError` for a layout, such as one with aliases, that an edit would damage."""
    try:
        edited = text
        for start, end, new in sorted(_edits(text, values, dropped), reverse=True):
            edited = edited[:start] + new + edited[end:]
        before = _read(text)
        earlier = before["provider"] if isinstance(before.get("provider"), dict) else {}
        kept = {k: v for k, v in earlier.items() if k not in dropped}
        if _read(edited) == before | {"provider": kept | dict(values)}:
            return edited
    except yaml.YAMLError:
        pass
    raise ValueError("its layout cannot be edited safely")


def _read(text: str) -> dict[str, Any]:
    return yaml.load(text, yaml.CSafeLoader) or {}


def _edits(text: str, values: Mapping[str, str], dropped: Collection[str]) -> Iterator[_Edit]:
    root = yaml.compose(text, yaml.CSafeLoader)
    entries = root.value if isinstance(root, yaml.MappingNode) else []
    key, node = next(((k, v) for k, v in entries if k.value == "provider"), (None, None))
    pairs = {name: f"{name}: {_scalar(value)}" for name, value in values.items()}
    if key is None:
        margin = "\n" + " " * (entries[0][0].start_mark.column if entries else 0)
        block = f"{margin}provider:" + "".join(f"{margin}  {pair}" for pair in pairs.values())
        is_closed = text.endswith("\n") or not text
        yield len(text), len(text), (block[1:] if is_closed else block) + "\n"
    elif not isinstance(node, yaml.MappingNode) or not node.value:
        yield key.end_mark.index, _end(node), f": {{{', '.join(pairs.values())}}}"
    elif node.flow_style and dropped:
        start = text.rfind("\n", 0, key.start_mark.index) + 1
        yield start, start, _commented(text[start : _end(node)], 0) + "\n"
        others = [(k, v) for k, v in node.value if k.value not in (*values, *dropped)]
        parts = [*pairs.values(), *(text[k.start_mark.index : _end(v)] for k, v in others)]
        yield node.start_mark.index, _end(node), f"{{{', '.join(parts)}}}"
    else:
        yield from _in_place(text, node, values, dropped)


def _in_place(
    text: str, node: yaml.MappingNode, values: Mapping[str, str], dropped: Collection[str]
) -> Iterator[_Edit]:
    first, missing = node.value[0][0].start_mark, dict(values)
    for key, value in node.value:
        start, end = key.start_mark.index, _end(value)
        if key.value in dropped:
            yield start, end, _commented(text[start:end], first.column)
        elif (new := missing.pop(key.value, value.value)) != value.value:
            yield key.end_mark.index, end, f": {_scalar(new)}"
    apart = ", " if node.flow_style else "\n" + " " * first.column
    added = "".join(f"{name}: {_scalar(value)}{apart}" for name, value in missing.items())
    yield first.index, first.index, added


def _end(node: Any) -> int:
    """A block's own end mark is after the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _commented(text: str, column: int) -> str:
    return "# " + re.sub(rf"\n {{0,{column}}}(?=.)", r"\g<0># ", text)


def _scalar(value: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w./@:-]*\w", value) and yaml.safe_load(value) == value
    return value if is_plain else json.dumps(value, ensure_ascii=False)
