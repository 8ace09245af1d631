"""A repository as a git bundle. Nothing is written to the user's own."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from saage.config import saage_home
from saage.errors import UsageError
from saage.values import listed
from saage.workspace.git import GITLINK, UserGit
from saage.workspace.walk import CACHES

Dirty = Literal["abort", "commit", "ship-head"]

PRIVATE = re.compile(r"\.env(\.(?!example$|sample$|template$).*)?|\.(ssh|aws|netrc|saage)")
_IDENTITY = {"user.name": "saage", "user.email": "saage@localhost"}
_REFS = ("refs/heads", "refs/tags", "refs/remotes")


def is_private(path: Path, top: Path) -> bool:
    """Whether it is, or is in, a usual place for credentials below `top`."""
    is_ours = path.is_relative_to(home := saage_home().resolve()) and not top.is_relative_to(home)
    return is_ours or any(map(PRIVATE.fullmatch, path.relative_to(top).parts))


class Repository:
    def __init__(self, top: Path) -> None:
        self.top, self._git = top, UserGit(top)
        self.head = self._git.resolve("HEAD")
        self.refs = self._git.refs(*_REFS)
        self.settings = {key: self._git.maybe("config", key) or it for key, it in _IDENTITY.items()}
        self.sent_head = self.head

    @classmethod
    def holding(cls, workspace: Path) -> Repository | None:
        """The repository that the workspace is part of: not one that merely ignores it."""
        existing = next(folder for folder in (workspace, *workspace.parents) if folder.is_dir())
        if not (found := UserGit(existing).maybe("rev-parse", "--show-toplevel")):
            return None
        top = Path(found).resolve()
        if not workspace.is_relative_to(top) or (workspace != top and top == Path.home().resolve()):
            return None
        inside = f"./{workspace.relative_to(top).as_posix()}/"
        is_ignored = workspace != top and UserGit(top).maybe("check-ignore", inside) is not None
        return None if is_ignored else cls(top)

    def has(self, folder: Path) -> bool:
        """Whether the bundle brings this folder."""
        if not (self.sent_head and folder.is_relative_to(self.top)):
            return False
        inside = folder.relative_to(self.top).as_posix()
        return inside == "." or bool(self._scratch("ls-tree", self.sent_head, "--", inside))

    def outside_git(self) -> list[Path]:
        """Submodules and LFS files, of which a bundle holds only the names, and untracked files.

        Those stay untracked on the box, since its commits come back to the user's repository.
        """
        staged = self._git.names("ls-files", "--stage")
        found = [line.partition("\t")[2] for line in staged if line.startswith(GITLINK)]
        found += self._git.names("ls-files", ":(attr:filter=lfs)")
        if self.sent_head != self.head:
            untracked = self._git.names("ls-files", "--others", "--exclude-standard")
            found += [name for name in untracked if not is_private(self.top / name, self.top)]
        return [self.top / name for name in found]

    def ignored_in(self, folder: Path) -> list[str]:
        found = UserGit(folder).ignored() if folder.is_dir() else []
        return [str(folder / name) for name in found if Path(name).name not in CACHES]

    def pack(self, into: Path, dirty: Dirty) -> tuple[str, ...]:
        """Fill `into` with what the box checks out. Returns the uncommitted paths."""
        changes = tuple(row[3:] for row in self._git.names("status", "--porcelain", "--no-renames"))
        if changes and dirty == "abort":
            raise UsageError(
                f"{self.top} has uncommitted changes: {listed(changes, 5)}\nCommit them, or pass "
                "--dirty commit (they travel, and your checkout is untouched) or --dirty ship-head"
            )
        scratch = into.with_name("repository")
        self._scratch = UserGit(scratch)
        hashing = self._git("rev-parse", "--show-object-format")
        options = [] if hashing == "sha1" else [f"--object-format={hashing}"]
        (into / "format").write_text(" ".join(options))
        UserGit(into)("init", "--quiet", "--bare", "--template=", *options, scratch)
        common = self.top / self._git("rev-parse", "--git-common-dir")
        (scratch / "objects/info/alternates").write_bytes(
            os.fsencode((common / "objects").as_posix())
        )
        for folder in (into, scratch) if (common / "shallow").exists() else ():
            shutil.copyfile(common / "shallow", folder / "shallow")
        if changes and dirty == "commit":
            self.sent_head = self._commit_changes(scratch)
        branch = self._git.maybe("symbolic-ref", "--quiet", "HEAD")
        for folder in (into, scratch):
            head = f"ref: {branch}" if branch else self.sent_head
            (folder / "HEAD").write_bytes(os.fsencode(f"{head}\n"))
        if self.sent_head:
            refs = self.refs | ({branch: self.sent_head} if branch else {})
            lines = "".join(f"{commit} {ref}\n" for ref, commit in refs.items())
            (scratch / "packed-refs").write_bytes(os.fsencode(lines))
            self._scratch("bundle", "create", into / "bundle", "HEAD", "--all")
        return changes

    def _commit_changes(self, scratch: Path) -> str:
        """Commit the changes to tracked files, using a separate index and object store."""
        index = scratch / "index"
        with suppress(FileNotFoundError):  # it knows which files are unchanged
            shutil.copy2(self.top / self._git("rev-parse", "--git-path", "index"), index)
        aside = {"GIT_INDEX_FILE": str(index), "GIT_OBJECT_DIRECTORY": str(scratch / "objects")}
        git = UserGit(self.top, aside)
        git("-c", "core.splitIndex=false", "add", "--update")
        tree = git("write-tree")
        identity = [part for key, it in self.settings.items() for part in ("-c", f"{key}={it}")]
        parent = ("-p", self.head) if self.head else ()
        message = ("-m", "Uncommitted changes at the handoff")
        return self._scratch(*identity, "commit-tree", "--no-gpg-sign", tree, *parent, *message)
