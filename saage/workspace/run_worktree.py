"""Makes the worktree for a whole run: its files, and its own git repository.

The files come from the run's snapshots. Anything that those leave out is copied from the workspace,
so that the run cannot change the original. Only virtual environments and very large inputs are
shared.
"""

from __future__ import annotations

import math
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from saage.config import saage_home
from saage.files import remove
from saage.runs.folder import RunFolder
from saage.runs.records import Origin
from saage.values import listed
from saage.workspace.git import Git, UserGit
from saage.workspace.restore import write_files
from saage.workspace.run_repository import BY_PRODUCTS, pattern, quoted
from saage.workspace.scan import IGNORED, MOST_BYTES, MOST_FILES
from saage.workspace.snapshots import Snapshots
from saage.workspace.walk import CACHES, folders_above, is_venv, walk_all

_CONFIG = """\
[include]
path = {theirs}
[core]
bare = false
hooksPath = {nowhere}
fsmonitor = false
[gc]
auto = 0
"""
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}")


class ForkState(NamedTuple):
    """For a fork: the time that its files should be from, and what the original run changed."""

    at: float = math.inf
    added: Collection[str] = ()  # paths that the original run added after that time
    changed: Collection[str] = ()  # paths that it changed after that time
    results: Collection[str] = ()  # all paths that it wrote, with their parent folders
    newer: Collection[str] = ()  # ignored paths that someone else has added since
    commits: Collection[str] = ()  # the commits that its `commit` steps had made by then


def place_in(folder: RunFolder) -> Path:
    return folder.path.resolve() / "worktree"


def top_of(workspace: Path, origin: Origin | None) -> Path:
    """The top of the repository that `workspace` is a part of; with none, `workspace` itself."""
    if origin is not None:
        return (workspace, *workspace.parents)[len(_prefix(origin).parts)]
    git = UserGit(workspace)
    top = Path(git.maybe("rev-parse", "--show-toplevel") or workspace).resolve()
    is_part = workspace.is_relative_to(top) and git.maybe("check-ignore", ".") is None
    return top if is_part else workspace


def _prefix(origin: Origin) -> Path:
    return Path(origin.workspace).relative_to(origin.top)


# Files


def fill(
    workspace: Path, snapshots: Snapshots, fork: ForkState, *, may_share: bool
) -> tuple[dict[str, str], list[str]]:
    """Fill `workspace` with the last snapshot's files. Returns the links made, and warnings.

    `may_share` is false when the source is another run's worktree, which could be pruned.
    """
    files, source = snapshots.files, snapshots.top
    left_out = {path for path, entry in files.items() if entry.left_out} | {*fork.newer}
    links, large, missed = {}, [], []
    for path in sorted(p for p in left_out if left_out.isdisjoint(folders_above(p))):
        theirs, ours = source / path, workspace / path
        ours.parent.mkdir(parents=True, exist_ok=True)
        real = Path(os.path.realpath(theirs))
        is_ignored = path not in files or files[path].left_out == IGNORED
        is_input = is_ignored and path not in fork.results
        is_environment = is_venv(str(theirs)) and not theirs.is_symlink()
        try:
            if may_share and (is_environment or (is_input and _is_too_large(theirs))):
                ours.symlink_to(theirs, theirs.is_dir())
                links[path] = str(theirs)
                large += [] if is_environment else [path]
            elif theirs.is_symlink() and not real.is_relative_to(source):
                ours.symlink_to(real, theirs.is_dir())  # it may be a relative link
            else:
                _copy(theirs, ours)
                if is_environment:
                    _repoint(ours, source, workspace)
        except (FileNotFoundError, PermissionError):
            missed.append(path)
    for path in fork.added:
        folder = (workspace / path).parent
        if path not in files and folder == Path(os.path.realpath(folder)):  # through no link
            remove(workspace / path)
    recorded = {p: e for p, e in files.items() if e.digest or not e.left_out}
    write_files(snapshots, workspace, {**recorded}, durable=False)
    missed += [p for p in fork.changed if p in files and p not in recorded and p not in missed]
    warnings = {
        f"too large to copy, so the run shares them with {source}": large,
        "not copied as they were, because they are ignored, too large or unreadable": missed,
    }
    return links, [f"{text}: {listed(names)}" for text, names in warnings.items() if names]


def stray_links(workspace: Path, snapshots: Snapshots, origin: Origin) -> Iterator[str]:
    """Warnings for links that resolve differently in the copy. Fixing them would be an edit."""
    back, broken = [], []
    for path, entry in snapshots.files.items():
        if stat.S_ISLNK(entry.mode) and path not in origin.links:
            real = Path(os.path.realpath(workspace / path))
            if real.is_relative_to(origin.workspace) and not real.is_relative_to(workspace):
                back.append(path)
            elif os.path.exists(snapshots.top / path) and not os.path.exists(workspace / path):
                broken.append(path)
    if back:
        yield f"the run can change {origin.workspace} through these links: {listed(back)}"
    if broken:
        yield f"these relative links are broken in the copy: {listed(broken)}"


def _is_too_large(path: Path) -> bool:
    total = path.lstat().st_size
    if not path.is_symlink():
        for count, (_, entry) in enumerate(walk_all(path, CACHES)):
            total += entry.stat(follow_symlinks=False).st_size
            if count > MOST_FILES or total > MOST_BYTES:
                return True
    return total > MOST_BYTES


def _copy(source: Path, target: Path) -> None:
    """Preserves mtimes, which snapshots use to track the files that they do not store."""
    mode = source.lstat().st_mode
    if stat.S_ISDIR(mode) and source != saage_home().resolve():
        target.mkdir()
        for name in set(os.listdir(source)) - CACHES:
            with suppress(FileNotFoundError):  # a live run's temporary file
                _copy(source / name, target / name)
        shutil.copystat(source, target)
    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        shutil.copy2(source, target, follow_symlinks=False)


def _repoint(venv: Path, old: Path, new: Path) -> None:
    """Update the paths in a copied venv's scripts and editable installs."""
    for glob in ("bin/*", "lib/*/site-packages/*.pth", "lib/*/site-packages/__editable__*.py"):
        for file in (each for each in venv.glob(glob) if each.is_file() and not each.is_symlink()):
            if b"\0" not in (text := file.read_bytes()) and os.fsencode(old) in text:
                file.write_bytes(text.replace(os.fsencode(old), os.fsencode(new)))


# The repository


def give_repository(top: Path, source: Path, origin: Origin, fork: ForkState) -> None:
    """Make `top` a copy of the repository in `source`, sharing its objects read-only."""
    git, theirs, prefix = Git(top).on(top, top / ".git"), UserGit(source), _prefix(origin)
    if not (source / ".git").exists():
        git("init", "--quiet", "--template=")
        _exclude(top, origin)
        git.maybe("add", "--all", "--ignore-errors")
        git("commit", "--quiet", "--allow-empty", "--message=The workspace as saage found it")
        return
    if source == Path(origin.top):
        _clone(theirs, git)
    else:  # another run's worktree, which may be pruned
        locks = shutil.ignore_patterns("*.lock")
        shutil.copytree(source / ".git", top / ".git", symlinks=True, ignore=locks)
    _exclude(top, origin)
    index = top / ".git/index"
    if (commit := _head_at(theirs, fork)) is not None:
        git("update-ref", "-m", "fork", *(("HEAD", commit) if commit else ("-d", "HEAD")))
    if commit is not None or (index.exists() and index.stat().st_mtime > fork.at):
        # `--reset` keeps the skip-worktree bits, so a sparse checkout's files do not look deleted.
        git("read-tree", *(("--reset", "HEAD") if git.resolve("HEAD") else ("--empty",)))
    for name in set(git.names("ls-files")) if prefix.parts else ():
        if not Path(name).is_relative_to(prefix) and not (source / name).is_dir():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError, PermissionError):
                _copy(source / name, top / name)


def _clone(theirs: UserGit, git: Git) -> None:
    """Clone with the same branch, index and settings, but with no remote for the original."""
    own = git.folder / ".git"
    options = (*_NO_HOOKS, "-c", "clone.defaultRemoteName=origin")
    cloning = ("clone", "--quiet", "--mirror", "--shared", "--template=", theirs.folder, own)
    UserGit(theirs.folder, options=options)(*cloning)
    git("config", "--remove-section", "remote.origin")
    # git ignores `--shared` for a shallow repository, and `has_own_commits` needs the link.
    (own / "objects/info/alternates").write_bytes(os.fsencode(_git_path(theirs, "objects")))
    with (own / "config").open("ab") as config:
        text = _CONFIG.format(theirs=quoted(_git_path(theirs, "config")), nowhere=os.devnull)
        config.write(os.fsencode(text))
    if branch := theirs.maybe("symbolic-ref", "--quiet", "HEAD"):
        git("symbolic-ref", "HEAD", branch)
    else:
        git("update-ref", "--no-deref", "HEAD", theirs("rev-parse", "HEAD"))
    shared = [file.name for file in _git_path(theirs, "index").parent.glob("sharedindex.*")]
    for name in ("index", *shared, "logs/HEAD", "info/exclude", "info/attributes"):
        (own / name).parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy2(_git_path(theirs, name), own / name)


def _git_path(git: Git, name: str) -> Path:
    return git.folder / git("rev-parse", "--git-path", name)


def _exclude(top: Path, origin: Origin) -> None:
    """A rule such as `data/` does not match a link to that folder."""
    links = (pattern((_prefix(origin) / path).as_posix()) for path in origin.links)
    (top / ".git/info").mkdir(exist_ok=True)
    with (top / ".git/info/exclude").open("ab") as rules:
        rules.write(os.fsencode("\n".join(["", *BY_PRODUCTS, *links, ""])))


def _head_at(git: Git, fork: ForkState) -> str | None:
    """HEAD at the time of the fork point: None if it has not moved, empty if it was unborn."""
    if (at := fork.at) == math.inf:
        return None
    subject = commit = ""
    for number, (commit, second, subject) in enumerate(_reflog(git)):
        when: float = second
        # Git keeps whole seconds, but the file that the move wrote has a finer time.
        if second == int(at) and (number == 0 or subject.startswith("commit")):
            written = f"objects/{commit[:2]}/{commit[2:]}" if number else "logs/HEAD"
            with suppress(FileNotFoundError):
                when = _git_path(git, written).stat().st_mtime
        # An earlier fork that made the very same commit has touched that file.
        if when <= at or (subject.startswith("commit") and commit in fork.commits):
            return commit if number else None
    is_first = subject.startswith("commit") and not git.resolve(f"{commit}^")
    return "" if is_first and git.maybe("symbolic-ref", "--quiet", "HEAD") else None


def _reflog(git: Git) -> Iterator[tuple[str, int, str]]:
    """HEAD's reflog, newest first: commit, time and subject."""
    options = ("--walk-reflogs", "--no-show-signature", "--date=unix", "--format=%H %gd %gs")
    for line in filter(None, (git.maybe("log", *options, "HEAD", "--") or "").split("\n")):
        commit, selector, subject = line.split(" ", 2)
        yield commit, int(selector.partition("{")[2].rstrip("}")), subject


def has_own_commits(top: Path, but: str | None = None) -> bool:
    """Whether the worktree has commits that are in neither the original repository nor `but`."""
    own = ("--all", "--not", "--alternate-refs", *filter(None, [but]))
    return bool(UserGit(top).maybe("--git-dir=.git", "rev-list", "--max-count=1", *own))


def stashed_files(top: Path) -> Iterator[str]:
    """The files in stashes made in the worktree. The user's stashes have no reflog there."""
    git = UserGit(top)
    for stash in (git.maybe("--git-dir=.git", "stash", "list", "--format=%H") or "").split():
        yield from git.changes(f"{stash}^", stash)
        if untracked := git.resolve(f"{stash}^3"):
            yield from git.names("ls-tree", "-r", "--name-only", untracked)
