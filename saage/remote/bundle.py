"""A repository as a git bundle. Nothing is written to the user's own."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from saage.errors import UsageError
from saage.remote.git import git, ignored, maybe, names, refs_of
from saage.remote.walking import CACHES, is_private
from saage.runs.narration import listed

Dirty = Literal["abort", "commit", "ship-head"]

_IDENTITY = {"user.name": "saage", "user.email": "saage@localhost"}
_REFS = ("refs/heads", "refs/tags", "refs/remotes")


class Repository:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.head = maybe(top, "rev-parse", "--verify", "--quiet", "HEAD^{commit}")
        self.refs = refs_of(top, *_REFS)
        self.settings = {key: maybe(top, "config", key) or it for key, it in _IDENTITY.items()}
        self.sent_head = self.head

    @classmethod
    def holding(cls, workspace: Path) -> Repository | None:
        """The repository that the workspace is part of: not one that merely ignores it."""
        existing = next(folder for folder in (workspace, *workspace.parents) if folder.is_dir())
        if not (found := maybe(existing, "rev-parse", "--show-toplevel")):
            return None
        top = Path(found).resolve()
        if not workspace.is_relative_to(top) or (workspace != top and top == Path.home().resolve()):
            return None
        inside = f"./{workspace.relative_to(top).as_posix()}/"
        return cls(top) if workspace == top or maybe(top, "check-ignore", inside) is None else None

    def has(self, folder: Path) -> bool:
        """Whether the bundle brings this folder."""
        if not (self.sent_head and folder.is_relative_to(self.top)):
            return False
        inside = folder.relative_to(self.top).as_posix()
        return inside == "." or bool(git(self._scratch, "ls-tree", self.sent_head, "--", inside))

    def outside_git(self) -> list[Path]:
        """Submodules and LFS files, of which a bundle holds only the names."""
        staged = names(self.top, "ls-files", "--stage")
        found = [line.partition("\t")[2] for line in staged if line.startswith("160000")]
        found += names(self.top, "ls-files", ":(attr:filter=lfs)")
        if self.sent_head != self.head:
            found += [name for name in self._untracked() if name.endswith("/")]
        return [self.top / name for name in found]

    def ignored_in(self, folder: Path) -> list[str]:
        found = ignored(folder) if folder.is_dir() else []
        return [str(folder / name) for name in found if Path(name).name not in CACHES]

    def _untracked(self) -> list[str]:
        return names(self.top, "ls-files", "--others", "--exclude-standard")

    def pack(self, into: Path, dirty: Dirty) -> tuple[str, ...]:
        """Fill `into` with what the box checks out. Returns the uncommitted paths."""
        changes = tuple(row[3:] for row in names(self.top, "status", "--porcelain", "--no-renames"))
        if changes and dirty == "abort":
            raise UsageError(
                f"{self.top} has uncommitted changes: {listed(changes, 5)}\nCommit them, or pass "
                "--dirty commit (they travel, and your checkout is untouched) or --dirty ship-head"
            )
        self._scratch = scratch = into.with_name("repository")
        hashing = git(self.top, "rev-parse", "--show-object-format")
        options = [] if hashing == "sha1" else [f"--object-format={hashing}"]
        (into / "format").write_text(" ".join(options))
        git(into, "init", "--quiet", "--bare", "--template=", *options, scratch)
        common = self.top / git(self.top, "rev-parse", "--git-common-dir")
        (scratch / "objects/info/alternates").write_bytes(
            os.fsencode((common / "objects").as_posix())
        )
        for folder in (into, scratch) if (common / "shallow").exists() else ():
            shutil.copyfile(common / "shallow", folder / "shallow")
        if changes and dirty == "commit":
            self.sent_head = self._commit_changes(scratch)
        branch = maybe(self.top, "symbolic-ref", "--quiet", "HEAD")
        for folder in (into, scratch):
            head = f"ref: {branch}" if branch else self.sent_head
            (folder / "HEAD").write_bytes(os.fsencode(f"{head}\n"))
        if self.sent_head:
            refs = self.refs | ({branch: self.sent_head} if branch else {})
            lines = "".join(f"{commit} {ref}\n" for ref, commit in refs.items())
            (scratch / "packed-refs").write_bytes(os.fsencode(lines))
            git(scratch, "bundle", "create", into / "bundle", "HEAD", "--all")
        return changes

    def _commit_changes(self, scratch: Path) -> str:
        """With the user's filters and ignore rules, but another index and object store."""
        index = scratch / "index"
        with suppress(FileNotFoundError):  # it knows which files are unchanged
            shutil.copy2(self.top / git(self.top, "rev-parse", "--git-path", "index"), index)
        aside = {"GIT_INDEX_FILE": str(index), "GIT_OBJECT_DIRECTORY": str(scratch / "objects")}
        git(self.top, "-c", "core.splitIndex=false", "add", "--all", env=aside)
        private = "".join(f"{n}\0" for n in self._untracked() if is_private(self.top / n, self.top))
        git(self.top, "update-index", "--force-remove", "-z", "--stdin", stdin=private, env=aside)
        tree = git(self.top, "write-tree", env=aside)
        identity = [part for key, it in self.settings.items() for part in ("-c", f"{key}={it}")]
        parent = ("-p", self.head) if self.head else ()
        message = ("-m", "Uncommitted changes at the handoff")
        return git(scratch, *identity, "commit-tree", "--no-gpg-sign", tree, *parent, *message)
