"""Finds and reads a project's instructions for agents: AGENTS.md, or else CLAUDE.md."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from saage.workspace.credential_files import is_credential_file
from saage.workspace.walk import is_installed

_NAMES = ("AGENTS.md", "CLAUDE.md")
MOST_CHARS = 40_000
_MOST_BYTES = 1024 * 1024
_IMPORT = re.compile(r"^```(?s:.*?)^```|^@(\S+\.md)[ \t]*$", re.MULTILINE)  # not in fenced code
_WORD = re.compile(r"""[^\s'"`;&|<>()=,:\0]+""")
_MOST_WORDS = 40


def folders_down_to(workspace: Path, top: Path) -> list[Path]:
    """The folders whose instructions apply to the whole workspace, outermost first."""
    return [f for f in (*reversed(workspace.parents), workspace) if f.is_relative_to(top)]


def folders_named(workspace: Path, path: str, command: str) -> Iterator[Path]:
    """The sub-folders that a tool call works in, outermost first. Dependencies are skipped."""
    for word in (path, *_WORD.findall(command)[:_MOST_WORDS]):
        full, folder = os.path.normpath(os.path.join(workspace, word)), str(workspace)
        inside = os.path.join(folder, "")
        for name in full[len(inside) :].split(os.sep) if full.startswith(inside) else ():
            folder = os.path.join(folder, name)
            if not os.path.isdir(folder) or is_installed(folder):
                break
            yield Path(folder)


def read(
    folder: Path, top: Path, seen: set[str], copy_of: Path | None = None
) -> tuple[Path, str] | None:
    """The folder's instructions file and its text. Files whose real path is in `seen` are skipped.

    A worktree lacks ignored files, so those are read from the original repository, `copy_of`.
    """
    for name in _NAMES:
        place, root = folder, top
        if copy_of and not os.path.exists(folder / name):
            place, root = copy_of / folder.relative_to(top), copy_of
        try:
            # Some file systems ignore case, and a page called agents.md is something else.
            is_there = os.path.isfile(file := os.path.join(place, name))
            if is_there and name in os.listdir(place) and (text := _text(file, root, seen)):
                return folder / name, text
        except OSError:
            continue
    return None


def section(workspace: Path, file: Path, text: str, room: int = MOST_CHARS) -> str:
    name = Path(os.path.relpath(file, workspace)).as_posix()
    cut = f"\n[Cut here; the rest is in {name}.]" if len(text) > room else ""
    return f"# Project instructions, from {name}\n{text[:room]}{cut}"


def _text(file: str, top: Path, seen: set[str]) -> str:
    """With the files that it imports by a line such as `@docs/style.md`."""
    real = Path(os.path.realpath(file))
    # A repository must not get the user's other files sent to a model by linking to them.
    is_private = not real.is_relative_to(top) or ".git" in real.relative_to(top).parts
    if is_private or is_credential_file(real.name) or str(real) in seen or not os.path.isfile(real):
        return ""
    seen.add(str(real))
    with real.open("rb") as opened:
        data = opened.read(_MOST_BYTES)
    text = data.decode(json.detect_encoding(data), errors="replace")

    def imported(line: re.Match[str]) -> str:
        return (line[1] and _text(os.path.join(real.parent, line[1]), top, seen)) or line[0]

    return _IMPORT.sub(imported, text.replace("\r\n", "\n").replace("\0", "")).strip()
