"""Runs git as the user has set it up, and takes none of its optional locks."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from saage.errors import UsageError

_PLACING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # set when saage runs in a git hook


class GitError(UsageError):
    pass


def git(
    folder: str | Path, *args: str | Path, stdin: str = "", env: Mapping[str, str] | None = None
) -> str:
    variables = {name: value for name, value in os.environ.items() if name not in _PLACING}
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", folder, *args],
            input=os.fsencode(stdin),
            capture_output=True,
            env={**variables, **(env or {})},
        )
    except FileNotFoundError:
        raise UsageError("git is not on PATH; install it") from None
    if done.returncode:
        raise GitError(f"git, in {folder}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def names(folder: str | Path, *args: str) -> list[str]:
    return git(folder, *args, "-z").split("\0")[:-1]


def ignored(folder: str | Path, *settings: str) -> list[str]:
    query = ("--others", "--ignored", "--exclude-standard", "--directory")
    return names(folder, *settings, "ls-files", *query)


def refs_of(folder: Path, *patterns: str) -> dict[str, str]:
    lines = git(folder, "for-each-ref", "--format=%(refname) %(objectname)", *patterns)
    return dict(line.split(" ") for line in lines.splitlines())


def maybe(folder: Path, *args: str) -> str | None:
    with suppress(GitError):
        return git(folder, *args)
    return None
