"""The user's saved keys and secrets: credentials.toml."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from saage.config.field_types import Frozen
from saage.config.settings import saage_home, variable_in
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, Problem, UsageError

_FORM = 'write each section once, and each entry as NAME = "value"'
_CAUSES = {  # what copying from a web page or a chat leaves
    "```": "remove the lines with ```",
    "\xa0": "replace this line's no-break spaces with plain ones",
    "\u201c": 'replace the curly quotes with plain ones: "value"',
}


class Credentials(Frozen, frozen=True):
    keys: dict[str, str] = {}
    secrets: dict[str, str] = {}
    storage: dict[str, str] = {}  # where remote runs are mirrored


def credentials_path() -> Path:
    return saage_home() / "credentials.toml"


def secret_value(written: str, credentials: Callable[[], Credentials]) -> str:
    """Empty if it names a variable that is neither exported nor saved."""
    if name := variable_in(written):
        return os.environ.get(name, "").strip() or credentials().secrets.get(name, "").strip()
    return written.strip()


def load_credentials() -> Credentials:
    """No message from here quotes the file, since any part of it may be a secret."""
    path = credentials_path()
    if not os.path.lexists(path):
        return Credentials()
    text = decode(read_bytes(path), str(path))
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise UsageError(f"{path} is open to other users; run: chmod 600 {shlex.quote(str(path))}")
    tables = _read_toml(text, path)
    for section, table in tables.items():
        if section not in Credentials.__struct_fields__ or not isinstance(table, dict):
            raise UsageError(f"{path}: every entry must be under [keys], [secrets] or [storage]")
        if not all(isinstance(value, str) for value in table.values()):
            raise UsageError(f'{path}: write each entry under [{section}] as NAME = "value"')
    return Credentials(**tables)


def _read_toml(text: str, path: Path) -> dict[str, Any]:
    import tomlkit
    from tomlkit.exceptions import KeyAlreadyPresent, TOMLKitError

    try:
        return tomlkit.parse(text).unwrap()
    except KeyAlreadyPresent:
        raise UsageError(f"{path}: a name is given twice in one section") from None
    except TOMLKitError as error:
        line = getattr(error, "line", 1)
        written = "".join(text.split("\n")[line - 1 : line])
        advice = next((say for sign, say in _CAUSES.items() if sign in written), _FORM)
        raise InvalidFile([Problem(str(path), line, f"invalid TOML; {advice}")]) from None
