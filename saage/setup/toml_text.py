"""Changes values in TOML text, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def read(text: str) -> dict[str, Any]:
    """Raises `ValueError`, with a line but none of the text, which may hold secrets."""
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    try:
        return tomlkit.parse(text).unwrap()
    except TOMLKitError as error:
        where = f"line {error.line}" if hasattr(error, "line") else "it"
        raise ValueError(f"{where} is not valid TOML") from None


def update(text: str, changes: Mapping[str, Any]) -> str:
    """`text`, which `read` accepts, with `changes` merged into it."""
    import tomlkit

    before = read(text)
    wanted = merged(before, changes)
    if wanted == before:
        return text
    # Append a new table, so that no comment is separated from the table that it describes.
    appended = f"{text.rstrip()}\n\n{tomlkit.dumps(changes)}".lstrip("\n")
    if _holds(appended, wanted):
        return appended
    document = tomlkit.parse(text)
    _update(document, changes, is_inline=False)
    if not _holds(document.as_string(), wanted):
        raise ValueError("its layout cannot be edited safely")
    return document.as_string()


def _holds(text: str, wanted: dict[str, Any]) -> bool:
    try:
        return read(text) == wanted
    except ValueError:
        return False


def _update(table: Any, changes: Mapping[str, Any], is_inline: bool) -> None:
    from tomlkit import inline_table
    from tomlkit.items import InlineTable

    for key, value in changes.items():
        if isinstance(value, Mapping) and (is_inline or key in table):
            if not isinstance(table.get(key), Mapping):
                table[key] = inline_table()
            _update(table[key], value, is_inline or isinstance(table[key], InlineTable))
        elif table.get(key) != value:
            table[key] = value


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` over it, mapping by mapping."""
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if is_nested else value
    return result
