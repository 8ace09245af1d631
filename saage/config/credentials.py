"""The user's own folder, the credentials file in it, and secrets that name a variable."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from saage.config.field_types import Frozen
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, Problem, UsageError


class Credentials(Frozen, frozen=True):
    keys: dict[str, str] = {}
    secrets: dict[str, str] = {}
    storage: dict[str, str] = {}  # where remote runs are mirrored


def saage_home() -> Path:
    return Path(os.environ.get("SAAGE_HOME") or "~/.saage").expanduser().absolute()


def credentials_path() -> Path:
    return saage_home() / "credentials.toml"


def variable_in(written: str) -> str | None:
    """The name in a secret that is written as `$NAME` or `${NAME}`."""
    match = re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", written, re.ASCII)
    return (match[1] or match[2]) if match else None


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
            raise UsageError(f"{path}: every entry must stand under [keys], [secrets] or [storage]")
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
        message = 'invalid TOML; write each section once, and each entry as NAME = "value"'
        raise InvalidFile([Problem(str(path), getattr(error, "line", 1), message)]) from None
