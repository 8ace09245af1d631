"""Finds and reads the files in which a workspace keeps credentials, such as `.env`."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from saage.config import saage_home
from saage.errors import is_exhaustion
from saage.workspace.walk import Walk

_NAME = re.compile(
    r"\.(env\..+|envrc|npmrc|pypirc|yarnrc\.yml|dev\.vars)|.*\.(env|tfvars)|pip\.conf"
    r"|\.?(client.)?(secrets?|credentials|service.?account)([._-].+)?\.(json|ya?ml|toml|ini)",
    re.IGNORECASE,
)
_SAMPLE = re.compile(r"example|sample|template|\.dist$", re.IGNORECASE)
_COMMENTED_OUT = re.compile(r"^[ \t]*#[# \t]*((?:export )?\w+=.*)", re.MULTILINE)
_YAML_PAIR = re.compile(r"([\w.-]+): (.+)")
_NEVER_WALKED = frozenset({".git", ".cache", "__pycache__", "node_modules", "site-packages"})
_MOST_ENTRIES, _MOST_IN_A_FOLDER, _MOST_FOLDERS = 5000, 500, 300
_MOST_BYTES = 256 * 1024


def is_credential_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _SAMPLE.search(name)


def nearest_files(workspace: str) -> Iterator[tuple[str, str]]:
    """Files' names and paths, shallowest first, up to a limit. It includes what git ignores."""
    tree = Walk(workspace, None, lenient=True)
    left, home = _MOST_ENTRIES, str(saage_home())
    for folder, _, found in islice(tree, _MOST_FOLDERS):
        if left <= 0:
            return
        most = _MOST_ENTRIES // 2 if folder == workspace else _MOST_IN_A_FOLDER
        entries = {entry.name: entry for entry in islice(found, most)}
        folders = {name for name, e in entries.items() if e.is_dir(follow_symlinks=False)}
        left -= len(entries)
        if len(entries) == most:
            yield ".env", os.path.join(folder, ".env")
        # A virtual environment, saage's own files, or a tree of data.
        if folder != workspace and ("pyvenv.cfg" in entries or folder == home):
            continue
        if folder == workspace or len(entries) < most:
            yield from ((name, e.path) for name, e in entries.items() if name not in folders)
            for name in sorted(folders - _NEVER_WALKED):
                tree.enter(entries[name].path, None)


def start_of(path: str) -> bytes:
    """The first bytes of a file. Empty unless it is a regular file that can be read."""
    try:
        if not os.path.isfile(path):
            return b""
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES)
    except OSError as error:
        if is_exhaustion(error):  # the file may hold secrets that must be masked
            raise
        return b""


def git_config_of(workspace: str) -> str:
    """The settings of the repository around it, where a remote's URL may include a token."""
    tops = (Path(workspace), *Path(workspace).parents)
    if (git := next((top / ".git" for top in tops if os.path.exists(top / ".git")), None)) is None:
        return ""
    if link := os.fsdecode(start_of(str(git))):  # a linked worktree or a submodule
        git = git.parent / link.removeprefix("gitdir:").strip()
        git /= os.fsdecode(start_of(str(git / "commondir"))).strip()
    return os.fsdecode(start_of(str(git / "config")))


def variables_in(path: str) -> Iterator[tuple[str, str]]:
    return variables_of(start_of(path))


def variables_of(data: bytes) -> Iterator[tuple[str, str]]:
    """Includes those that are commented out or set twice, since an old key may be valid."""
    if not data:
        return
    from dotenv.parser import parse_stream

    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    text = data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    for part in (text, *_COMMENTED_OUT.findall(text)):
        for line in parse_stream(io.StringIO(part)):
            if line.key and line.value:
                yield line.key, line.value
            elif line.error and (pair := _YAML_PAIR.match(line.original.string.lstrip(" \n-"))):
                yield pair[1], pair[2].partition(" #")[0].strip(" '\"")
            elif line.error and "=" in line.original.string:  # such as a password with a quote
                name, _, value = line.original.string.strip().partition("=")
                yield name.removeprefix("export ").strip(), value
    if text.lstrip().startswith("{"):
        yield "JSON_FILE", text  # `credentials_in` reads JSON
