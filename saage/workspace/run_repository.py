"""The run's private git repository, which stores the commits of its worktrees."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import stat
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from saage.config import saage_home
from saage.files import write_whole
from saage.runs.folder import RunFolder
from saage.workspace.checkout import Checkout
from saage.workspace.disk import as_prefix
from saage.workspace.git import Git, GitError, TreeEntry
from saage.workspace.modes import Modes, empty_folders, read_modes
from saage.workspace.protect import Globs
from saage.workspace.spares import Spares
from saage.workspace.walk import CACHES

# Tools write these as they run, and they would cause needless merge conflicts.
BY_PRODUCTS = (*sorted(CACHES), ".DS_Store")
_IGNORING = tuple(f"--exclude={name}" for name in BY_PRODUCTS)
_BYTE_FOR_BYTE = b"* -text -eol -filter -ident -working-tree-encoding\n"
_CONFIG = """\
[include]
path = {theirs}
[core]
repositoryformatversion = 1
bare = false
filemode = {posix}
autocrlf = false
ignoreStat = false
trustctime = true
checkStat = default
sparseCheckout = false
hooksPath = {nowhere}
[gc]
auto = 0
[maintenance]
auto = false
[extensions]
worktreeConfig = true
objectFormat = {hashing}
"""
_MANY_FILES = 200
AS_FOUND = "The workspace as saage found it"


class Repository:
    def __init__(self, run_folder: Path, workspace: Path, variables: Mapping[str, str]) -> None:
        run_folder = run_folder.resolve()
        self.run_folder, self.folder = run_folder, run_folder / "git"
        self.publishing = threading.Lock()
        self.checkouts: dict[str, Checkout] = {}  # by the name of an open worktree
        self.spares = Spares(RunFolder(run_folder).spares)
        self.varied: set[str] = set()  # files that have differed between worktrees
        self.first_opened = ""
        self._bare = Git(workspace, variables)
        self._resolved: dict[str, str] = {}
        # A `git init` in the middle of a run must not change what its worktrees are copies of.
        is_made = (self.folder / "config").exists()
        self.user = self._users_repository(workspace) if self.borrows or not is_made else None
        self.top = self.user.folder if self.user else workspace
        self.prefix = workspace.relative_to(self.top)
        self.git = self._bare.on(self.folder, self.folder)
        self.changes = lru_cache(8)(self.git.changes)  # for commits given by their hashes
        if not is_made:
            self._create()
        # The default mode when the run began. A resume may have a different umask.
        self.usual_mode = (self.folder / "HEAD").stat().st_mode & 0o666

    @property
    def borrows(self) -> bool:
        return (self.folder / "objects/info/alternates").exists()

    def snapshot(self, excluded: Collection[str]) -> str:
        """Commit the workspace's current files, without the `excluded` and ignored paths."""
        if self.user is None:
            names = self.unignored(self._bare.on(self.top, self.folder), excluded)
        else:  # outside the workspace, only tracked files: the repository may be all of $HOME
            names = self.unignored(self.user, excluded, self.prefix.as_posix())
        tree = self.write_tree(self.top, names, self.folder / "workspace-index")
        head = self.user.resolve("HEAD") if self.user else None
        empty = empty_folders(self.top, self.prefix, names, _with_home(self.top, excluded))
        modes = read_modes(self.top, names, set(empty), self.usual_mode)
        return self.commit(tree, head, AS_FOUND, modes)

    def snapshot_under(self, commit: str) -> str:
        """The latest commit of the workspace that `commit` builds on, or is."""
        return self._parsed(f"{commit}^{{/^{AS_FOUND}}}")

    def tree_of(self, commit: str) -> str:
        return self._parsed(f"{commit}^{{tree}}")

    def parent_of(self, commit: str) -> str | None:
        return self._parsed(f"{commit}^@").partition("\n")[0] or None

    def _parsed(self, name: str) -> str:
        """Cached, so `name` must start with a commit's hash."""
        if name not in self._resolved:
            self._resolved[name] = self.git("rev-parse", name)
        return self._resolved[name]

    def commit(self, tree: str, parent: str | None, message: str, modes: Modes) -> str:
        """The modes go in a separate file. Their hash in the message keeps the id unique."""
        if not modes:
            return self.git.commit(tree, parent, message)
        data = json.dumps(modes, sort_keys=True).encode()
        message += f"\n\nModes: {hashlib.sha256(data).hexdigest()[:16]}"
        commit = self.git.commit(tree, parent, message)
        (self.folder / "modes").mkdir(exist_ok=True)
        write_whole(self.folder / "modes" / commit, data)
        return commit

    def modes(self, commit: str) -> Modes:
        file = self.folder / "modes" / commit
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def edited(
        self, commit: str, entries: Mapping[str, TreeEntry | None], modes: Modes | None = None
    ) -> str:
        """A commit on `commit`, with these paths replaced or deleted."""
        tree = self.git.tree_with(commit, entries, self.folder)
        modes = self.modes(commit) if modes is None else modes
        return self.commit(tree, commit, "The step's changes, merged", modes)

    def is_same(self, one: str, other: str) -> bool:
        return self.modes(one) == self.modes(other) and self.tree_of(one) == self.tree_of(other)

    def matching(self, names: Iterable[str], globs: Sequence[str]) -> list[str]:
        """Globs are relative to the workspace, and names to the top of the repository."""
        if not globs:
            return []
        spec, start = Globs(globs), as_prefix(self.prefix)
        return [name for name in names if name.startswith(start) and spec.match(name[len(start) :])]

    def unignored(
        self,
        git: Git,
        excluded: Collection[str],
        within: str = ".",
        tracked: Set[str] | None = None,
    ) -> set[str]:
        """The files that git would add, and those of submodules and other nested repositories.

        `tracked` replaces the index's list of files. New files are searched for only under
        `within`.
        """
        excluded = _with_home(git.folder, excluded)
        skipped = (f"--exclude={pattern(path)}" for path in excluded)
        options = ("--others", "--exclude-standard", *_IGNORING, *skipped)
        listed = git.names("ls-files") if tracked is None else list(tracked)
        listed += git.names("ls-files", *options, "--", within) if within else ()
        found: set[str] = set()
        for name, mode in _readable(git.folder, listed, excluded):
            if stat.S_ISDIR(mode):
                nested = git.folder / name
                if (nested / ".git").exists():
                    inside = [p[len(name) + 1 :] for p in excluded if p.startswith(f"{name}/")]
                    files = self.unignored(self._bare.on(nested, self._git_dir(nested)), inside)
                    found.update(f"{name}/{file}" for file in files)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                found.add(name)
        return found

    # git gives up on a file that changes as it reads, such as another step's log.
    @retry(retry=retry_if_exception_type(GitError), stop=stop_after_attempt(3), reraise=True)
    def write_tree(
        self,
        top: Path,
        names: set[str],
        index: Path,
        known: set[str] | None = None,
        untouched: Set[str] = frozenset(),
    ) -> str:
        """Write these files as a tree. `index` has their mtimes, so only changed files are read.

        As a shortcut, `known` gives the files in the index, and `untouched` those that have not
        changed.
        """
        with self._bare.on(top, self.folder).scratch(self.folder) as (git, scratch):
            with suppress(FileNotFoundError):
                shutil.copy2(index, scratch / "index")
            known = set(git.names("ls-files")) if known is None else known
            git.feed("update-index", "--force-remove", names=known - names)
            # One pack is far quicker to write than a file for each object.
            packed = ("-c", "core.bigFileThreshold=1") if len(names - known) > _MANY_FILES else ()
            adding = ("update-index", "--add", "--remove", "--replace")
            git.feed(*packed, *adding, names=sorted(names - untouched))
            tree = git("write-tree")
            with suppress(FileNotFoundError):
                os.replace(scratch / "index", index)
        return tree

    def _users_repository(self, workspace: Path) -> Git | None:
        top = self._bare.maybe("rev-parse", "--show-toplevel")
        if not top or not workspace.is_relative_to(folder := Path(top).resolve()):
            return None
        user = self._bare.on(folder, self._git_dir(workspace))
        # `check-ignore` takes no literal pathspecs, and `./` keeps a name from being magic.
        asking = Git(folder, {**user.variables, "GIT_LITERAL_PATHSPECS": "0"})
        inside = f"./{workspace.relative_to(folder).as_posix()}"
        is_ignored = workspace != folder and asking.maybe("check-ignore", inside) is not None
        return None if is_ignored else user

    def _git_dir(self, folder: Path) -> Path:
        return Path(Git(folder, self._bare.variables)("rev-parse", "--absolute-git-dir"))

    def _create(self) -> None:
        """Avoids `git init` and its templates. The config is written last, and marks it done."""
        for name in ("objects/info", "refs/heads", "info", "worktrees"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "HEAD").write_bytes(b"ref: refs/heads/saage-unborn\n")
        (self.folder / "info/attributes").write_bytes(_BYTE_FOR_BYTE)
        theirs, hashing = self.folder / "no-config", "sha1"
        if (user := self.user) is not None:
            common = (user.folder / user("rev-parse", "--git-common-dir")).resolve()
            theirs, hashing = common / "config", user("rev-parse", "--show-object-format")
            if "\n" in str(common):
                raise GitError(
                    f"worktrees do not work if the repository's path has a line break: {common!r}"
                )
            (self.folder / "objects/info/alternates").write_bytes(os.fsencode(common / "objects"))
            refs = ("--format=%(objectname) %(refname)", "refs/heads", "refs/tags", "refs/remotes")
            (self.folder / "packed-refs").write_bytes(user.output("for-each-ref", *refs))
            for name in ("shallow", "info/exclude"):
                with suppress(FileNotFoundError):
                    shutil.copyfile(common / name, self.folder / name)
        config = _CONFIG.format(
            theirs=quoted(theirs), posix=os.name == "posix", nowhere=os.devnull, hashing=hashing
        )
        write_whole(self.folder / "config", os.fsencode(config))


def quoted(path: Path) -> str:
    """For git's config files."""
    return json.dumps(path.as_posix(), ensure_ascii=False)


def pattern(path: str) -> str:
    """The ignore rule for exactly this path."""
    return "/" + re.sub(r"([\\*?\[ ])", r"\\\1", path)


def _with_home(top: Path, excluded: Collection[str]) -> Collection[str]:
    home = saage_home().resolve()
    return [*excluded, home.relative_to(top).as_posix()] if home.is_relative_to(top) else excluded


def _readable(
    top: Path, names: Iterable[str], excluded: Iterable[str]
) -> Iterator[tuple[str, int]]:
    """The names that can be read without passing through a link, each with its mode."""
    start, left_out = os.path.join(top, ""), set(excluded)

    @cache
    def is_open(folder: str) -> bool:
        if not folder:
            return True
        is_plain = folder not in left_out and not os.path.islink(start + folder)
        return is_plain and is_open(folder.rpartition("/")[0])

    for name in {name.rstrip("/") for name in names} - left_out:
        if is_open(name.rpartition("/")[0]):
            with suppress(OSError):
                mode = os.lstat(start + name).st_mode
                if stat.S_ISLNK(mode) or os.access(start + name, os.R_OK):
                    yield name, mode
