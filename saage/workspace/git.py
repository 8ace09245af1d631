"""Git's plumbing, on one repository. Every call blocks, so callers are in a thread."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "core.safecrlf=false",
    "core.quotePath=false",
    "core.fsync=committed",
    "core.fsyncMethod=batch",
    "commit.gpgSign=false",
)
_VARIABLES = {
    "GIT_AUTHOR_NAME": "saage",
    "GIT_AUTHOR_EMAIL": "saage@localhost",
    "GIT_COMMITTER_NAME": "saage",
    "GIT_COMMITTER_EMAIL": "saage@localhost",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LITERAL_PATHSPECS": "1",
}
LINK, GITLINK = "120000", "160000"


class GitError(Exception):
    pass


class Entry(NamedTuple):
    mode: str
    blob: str


class Change(NamedTuple):
    old: Entry | None
    new: Entry | None


@dataclass(frozen=True)
class Git:
    folder: Path  # the top of the files
    variables: Mapping[str, str]

    def on(self, folder: Path, git_dir: Path) -> Git:
        own = {"GIT_DIR": git_dir, "GIT_WORK_TREE": folder, "GIT_INDEX_FILE": git_dir / "index"}
        return Git(folder, {**self.variables, **{k: str(v) for k, v in own.items()}})

    def using(self, index: Path) -> Git:
        return replace(self, variables={**self.variables, "GIT_INDEX_FILE": str(index)})

    @contextmanager
    def scratch(self, parent: Path) -> Iterator[tuple[Git, Path]]:
        """With an index of its own, so that no kill leaves a lock in a later call's way."""
        with tempfile.TemporaryDirectory(dir=parent, prefix="scratch-") as folder:
            yield self.using(Path(folder, "index")), Path(folder)

    def attempt(self, *args: str, stdin: bytes = b"") -> tuple[int, bytes, str]:
        try:
            import git
        except ImportError:  # GitPython looks for the program as it loads
            raise GitError("git is not on PATH; install it") from None

        settings = (word for setting in _SETTINGS for word in ("-c", setting))
        with tempfile.TemporaryFile() as given:
            given.write(stdin)
            given.seek(0)
            try:
                answer: tuple[int, bytes, str] = git.Git(self.folder).execute(
                    ["git", *settings, *args],
                    istream=given,
                    env={**_VARIABLES, **self.variables},
                    with_extended_output=True,
                    with_exceptions=False,
                    stdout_as_string=False,
                    strip_newline_in_stdout=False,
                    start_new_session=True,  # Ctrl-C is for the engine, which lets this finish
                )
            except git.GitCommandNotFound as error:
                raise GitError(f"git cannot be started: {error}") from None
        return answer

    def output(self, *args: str, stdin: bytes = b"") -> bytes:
        code, stdout, stderr = self.attempt(*args, stdin=stdin)
        if code != 0:
            raise GitError(f"git {args[0]} failed in {self.folder}: {stderr[-1000:]}")
        return stdout

    def __call__(self, *args: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self.output(*args, stdin=stdin)).removesuffix("\n")

    def maybe(self, *args: str) -> str | None:
        code, stdout, _ = self.attempt(*args)
        return os.fsdecode(stdout).removesuffix("\n") if code == 0 else None

    def names(self, *args: str) -> list[str]:
        return os.fsdecode(self.output(args[0], "-z", *args[1:])).split("\0")[:-1]

    def feed(self, *args: str, names: Iterable[str], by: str = "--stdin") -> None:
        if listed := "".join(f"{name}\0" for name in names):
            self.output(*args, "-z", by, stdin=os.fsencode(listed))

    def resolve(self, name: str) -> str | None:
        return self.maybe("rev-parse", "-q", "--verify", f"{name}^{{commit}}")

    def commit(self, tree: str, parent: str | None, message: str) -> str:
        parents = ("-p", parent) if parent else ()
        text = message.replace("\0", "").encode(errors="replace")
        return self("commit-tree", *parents, tree, stdin=text + b"\n")

    def changes(self, old: str | None, new: str) -> dict[str, Change]:
        old = old or self("hash-object", "-t", "tree", "--stdin")
        fields = self.names("diff-tree", "-r", "--no-renames", "--ignore-submodules=none", old, new)
        changes = {}
        for facts, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_blob, new_blob, _ = facts[1:].split()
            changes[path] = Change(
                Entry(old_mode, old_blob) if int(old_mode) else None,
                Entry(new_mode, new_blob) if int(new_mode) else None,
            )
        return changes

    def extract(self, commit: str, names: Iterable[str], parent: Path) -> Path:
        """Write some of a commit's files to a new folder under `parent`, and return that."""
        folder = parent / "files"
        folder.mkdir()
        git = self.using(parent / "extracted")
        git("read-tree", commit)
        git.feed("checkout-index", f"--prefix={folder.as_posix()}/", names=names)
        return folder


def folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
