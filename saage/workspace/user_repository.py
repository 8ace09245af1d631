"""The user's repository, as a `commit` step reads and changes it: trees, blobs, index and HEAD."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from saage.errors import StepError
from saage.values import listed
from saage.workspace.disk import as_prefix
from saage.workspace.git import Git, TreeEntry, UserGit
from saage.workspace.restore import Conflict, write_files
from saage.workspace.scan import Entries, Entry
from saage.workspace.snapshots import Snapshots
from saage.workspace.walk import folders_above

Blob = TreeEntry | None

_IN_PROGRESS = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}


class UserRepository:
    """Paths are relative to the repository's root, and every call blocks."""

    def __init__(self, snapshots: Snapshots, variables: Mapping[str, str]) -> None:
        here = UserGit(snapshots.top, variables)
        code, found, why = here.attempt("rev-parse", "--show-toplevel", "--absolute-git-dir")
        if code:
            raise StepError("exit", f"the workspace needs a git repository to commit to: {why}")
        top, self._git_dir = (Path(line).resolve() for line in os.fsdecode(found).splitlines())
        self.top, self.snapshots = top, snapshots
        self.prefix = as_prefix(snapshots.top.relative_to(top))
        self.user = UserGit(top, variables)
        # It runs no hooks, and a signal to saage does not reach it, so it leaves no lock behind.
        self.git = Git(top, variables).on(top, self._git_dir)
        self._blobs: dict[tuple[str, Entry], TreeEntry] = {}

    def head(self) -> tuple[str, str]:
        """The branch and its commit. The first is empty if detached, and the second if unborn."""
        return self.git.maybe("symbolic-ref", "-q", "HEAD") or "", self.git.resolve("HEAD") or ""

    def check_not_merging(self) -> None:
        for name, what in _IN_PROGRESS.items():
            if (self._git_dir / name).exists():
                raise StepError(
                    "conflict", f"a {what} is in progress. Finish or abort it, then resume."
                )
        if unmerged := self.git.names("ls-files", "--unmerged"):
            names = listed(sorted({line.partition("\t")[2] for line in unmerged}))
            message = f"git has conflicts in {names}. Resolve them, `git add` them, then resume."
            raise StepError("conflict", message)

    def ignored(self, paths: list[str]) -> set[str]:
        """No path may be inside a submodule. `./` keeps a name from being read as a pattern."""
        is_link = {f: (self.top / f).is_symlink() for path in paths for f in folders_above(path)}
        asked = (path for path in paths if not any(map(is_link.get, folders_above(path))))
        given = "".join(f"./{path}\0" for path in asked)
        found = self.user.attempt("check-ignore", "-z", "--stdin", stdin=given)[1]
        return {name[2:] for name in os.fsdecode(found).split("\0")[:-1]}

    # Trees

    def copy_index(self, to: Path) -> Git:
        with suppress(FileNotFoundError):
            shutil.copy2(self._git_dir / "index", to)
        return self.git.using(to)

    def index(self) -> str:
        """The user's index as a tree. It is made from a copy, since `write-tree` writes to it."""
        with self.git.scratch() as (_, folder):
            return self.copy_index(folder / "index")("write-tree")

    # Blobs

    def read(self, files: Entries) -> None:
        """Make blobs of these versions of files, as `git add` would. It is quicker in one go."""
        new = {p: entry for p, entry in files.items() if entry and (p, entry) not in self._blobs}
        stored: Entries = {path: entry for path, entry in new.items() if not entry.left_out}
        now = self.snapshots.files
        large = [p for p in new.keys() - stored.keys() if new[p] == now.get(self.name(p))]
        if not (stored or large):
            return
        with self.git.scratch() as (git, folder):
            (top := folder / "files").mkdir()
            write_files(self.snapshots, top, stored, durable=False)
            self._copy_attributes(top, stored)
            git("read-tree", git.resolve("HEAD") or "--empty")  # its line endings and modes count
            adding = ("update-index", "--add", "--replace")
            git.on(top, self._git_dir).using(folder / "index").feed(*adding, names=stored)
            git.feed(*adding, names=large)
            for line in git.names("ls-files", "--stage"):
                facts, _, path = line.partition("\t")
                if path in stored or path in large:
                    self._blobs[path, new[path]] = TreeEntry(*facts.split()[:2])

    def _copy_attributes(self, top: Path, files: Entries) -> None:
        """Git looks for `.gitattributes` beside the files, and a filter may be a script there."""
        for folder in {"", *(each for path in files for each in folders_above(path))}:
            if not os.path.lexists(rules := top / folder / ".gitattributes"):
                with suppress(OSError):
                    shutil.copyfile(self.top / folder / rules.name, rules)
        for name in set(os.listdir(self.top)) - {".git"}:
            with suppress(OSError):
                (top / name).symlink_to(self.top / name)

    def blob(self, path: str, entry: Entry | None) -> Blob:
        self.read({path: entry})
        if entry and (path, entry) not in self._blobs:
            raise Conflict(())  # too large for snapshots, and no longer in the workspace
        return self._blobs[path, entry] if entry else None

    def is_same(self, path: str, entry: Entry | None, blob: Blob) -> bool:
        with suppress(Conflict):
            return bool(entry) == bool(blob) and self.blob(path, entry) == blob
        return False

    def merged(self, ours: Blob, old: Blob, new: Blob) -> Blob:
        """`ours` with the change from `old` to `new`. Raises `Conflict`."""
        if ours in (old, new) or old == new:
            return new if ours == old else ours
        if not (ours and old and new and (merged := self.git.merge_file(ours, old, new))):
            raise Conflict(())
        return merged

    def name(self, path: str) -> str:
        """The path from the workspace, as snapshots have it."""
        return path.removeprefix(self.prefix)

    # Commits

    def hooks(self, *names: str) -> dict[str, Path]:
        folder = self.top / self.user("rev-parse", "--git-path", "hooks")
        return {name: folder / name for name in names if os.access(folder / name, os.X_OK)}

    def commit(self, tree: str, parent: str, message: bytes) -> str:
        """Create a commit without moving any ref. saage is the author if git has no identity."""
        if not (message := self.git.output("stripspace", stdin=message)):
            raise StepError("expression", "the commit's message is empty")
        user = self.user
        is_known = all(user.maybe("var", f"GIT_{role}_IDENT") for role in ("AUTHOR", "COMMITTER"))
        is_signed = user.maybe("config", "--type=bool", "commit.gpgSign") == "true"
        options = [*(["-S"] if is_signed else []), *(["-p", parent] if parent else [])]
        return (user if is_known else self.git)("commit-tree", *options, tree, stdin=message)
