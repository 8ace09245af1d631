"""Gets the files of a flow from a folder or a git repository, and runs nothing that is in them."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from saage.config import saage_home
from saage.errors import UsageError
from saage.workspace.git import UserGit
from saage.workspace.walk import walk, walk_all

MOST_FILES = 10_000
MOST_BYTES = 256 * 1024**2

_GITHUB = re.compile(r"gh:(\w[\w-]*/(?!\.\.?(?:[/@]|$))[\w.-]+)(?:/([^@]*))?(?:@(.+))?", re.ASCII)
_URL = re.compile(
    r"(https?|ssh|git|file)://.+|(\w[\w.-]*@)?\w[\w.-]+:[^:/\\].*|\w[\w.-]*@[\w.-]+:/.+"
)
# The repository's own .gitattributes could name a filter program of the user's.
_NO_FILTERS = "* -filter -ident -text -working-tree-encoding\n"
_OTHER_REPOSITORY = r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|\w*OBJECT_DIRECTOR\w*)"
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}", "-c", "maintenance.auto=false")


class Source(NamedTuple):
    place: str  # a path, or what git fetches
    is_git: bool
    folder: str
    ref: str | None

    @property
    def shown(self) -> str:
        return without_login(self.place)


def read_source(text: str, folder: str | None, ref: str | None) -> Source:
    path = os.path.expanduser(text)
    if os.path.exists(path):
        is_git = bool(ref) or all(os.path.exists(Path(path, p)) for p in ("HEAD", "objects"))
        return Source(os.path.abspath(path) if is_git else path, is_git, folder or "", ref)
    if text.startswith("gh:"):
        if not (match := _GITHUB.fullmatch(text)):
            raise UsageError(f"cannot read {text}; write gh:USER/REPO or gh:USER/REPO/FOLDER@REF")
        url = f"https://github.com/{match[1].removesuffix('.git')}.git"
        return Source(url, True, folder or match[2] or "", ref or match[3])
    if _URL.fullmatch(text):
        return Source(text, True, folder or "", ref)
    raise UsageError(f"{without_login(text)!r} is not a file, a folder, a git URL or gh:USER/REPO")


def without_login(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def check_out(source: Source, scratch: Path) -> tuple[Path, str]:
    """The files of one commit, and its id."""
    if source.ref and not re.fullmatch(r"\w[\w./+@-]*", source.ref):
        raise UsageError(f"{source.ref!r} is not the name of a branch, a tag or a commit")
    repository, files = scratch / "git", scratch / "checkout"
    files.mkdir()
    (repository / "info").mkdir(parents=True)
    (repository / "info/attributes").write_text(_NO_FILTERS)
    variables = {} if sys.stdin and sys.stdin.isatty() else {"GIT_TERMINAL_PROMPT": "0"}
    options = (f"--git-dir={repository}", *_NO_HOOKS)
    user_git = UserGit(files, variables, options, unset=_OTHER_REPOSITORY)

    def git(*arguments: str) -> str:
        code, stdout, stderr = user_git.attempt(*arguments)
        if code:
            why = without_login(stderr.strip()[-1000:])
            raise UsageError(f"cannot fetch {source.shown}: {why}")
        return stdout.decode(errors="replace").strip()

    git("init", "--bare", "--template=")
    fetch = ("fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules")
    git(*fetch, "--", source.place, source.ref or "HEAD")
    checkout = ("read-tree", "--reset", "-u", "--no-recurse-submodules", "FETCH_HEAD")
    git(f"--work-tree={files}", *checkout)
    return files, git("rev-parse", "--short=12", "FETCH_HEAD^{commit}")


def copy_files(folder: Path, target: Path, *, committed: bool) -> list[str]:
    """Copy every file if `committed`, or else those not ignored by git. Returns their names."""
    found = walk_all(folder) if committed else walk(folder, folder, saage_home())
    names = _within_limits(folder, (name for name, _ in found))
    target.mkdir()
    for name in names:
        _copy(folder, name, target)
    return sorted(
        name for name in names if (target / name).is_symlink() or (target / name).is_file()
    )


def _within_limits(folder: Path, names: Iterable[str]) -> list[str]:
    listed, size = [], 0
    for name in names:
        listed.append(name)
        size += (folder / name).lstat().st_size
        if len(listed) > MOST_FILES or size > MOST_BYTES:
            raise UsageError(f"the flow is over the limit of {MOST_FILES:,} files or 256 MiB")
    return listed


def _copy(folder: Path, name: str, target: Path) -> None:
    file, copy = folder / name, target / name
    real = Path(os.path.realpath(file))
    if not real.is_relative_to(folder):
        raise UsageError(f"{name} is a link that leads outside the flow's folder")
    if file.is_symlink():
        # Recreate the link, since its old target may include the name of the original folder.
        inside = os.path.relpath(target / real.relative_to(folder), copy.parent)
        copy.symlink_to(inside, target_is_directory=real.is_dir())
    elif file.is_dir():
        copy.mkdir()
    elif file.is_file():
        shutil.copyfile(file, copy)
        copy.chmod(file.stat().st_mode & 0o755 | 0o600)
    else:
        raise UsageError(f"{name} is not a file, a folder or a link")
