"""Runs git for saage's own purposes, through GitPython. Every call blocks.

`Git` is for a run's snapshots and worktrees: it overrides the settings that would get in their way.
`UserGit` is for work that needs the user's credentials, filters and identity.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from saage.errors import UsageError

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
_NO_GIT = "git is not on PATH; install it"
LINK, GITLINK = "120000", "160000"


class GitError(UsageError):
    pass


class TreeEntry(NamedTuple):
    mode: str
    blob: str


class Change(NamedTuple):
    old: TreeEntry | None
    new: TreeEntry | None


@dataclass(frozen=True)
class Git:
    folder: Path  # the root of the working tree
    variables: Mapping[str, str] = field(default_factory=dict)

    def on(self, folder: Path, git_dir: Path) -> Git:
        own = {"GIT_DIR": git_dir, "GIT_WORK_TREE": folder, "GIT_INDEX_FILE": git_dir / "index"}
        return Git(folder, {**self.variables, **{k: str(v) for k, v in own.items()}})

    def using(self, index: Path) -> Git:
        return replace(self, variables={**self.variables, "GIT_INDEX_FILE": str(index)})

    @contextmanager
    def scratch(self, parent: Path | None = None) -> Iterator[tuple[Git, Path]]:
        """A temporary folder and index, so that a kill leaves no lock on a real index."""
        with tempfile.TemporaryDirectory(dir=parent, prefix="scratch-") as folder:
            yield self.using(Path(folder, "index")), Path(folder).resolve()

    def attempt(self, *args: str | Path, stdin: bytes | str = b"") -> tuple[int, bytes, str]:
        """The exit code, stdout and stderr."""
        settings = (word for setting in _SETTINGS for word in ("-c", setting))
        command = ("-C", self.folder, *settings, *args)
        # Ctrl-C is for the engine, which lets git finish.
        return _execute(command, {**_VARIABLES, **self.variables}, stdin, new_session=True)

    def output(self, *args: str | Path, stdin: bytes | str = b"") -> bytes:
        code, stdout, stderr = self.attempt(*args, stdin=stdin)
        if code != 0:
            raise GitError(self._failure(str(args[0]), stderr))
        return stdout

    def _failure(self, command: str, stderr: str) -> str:
        return f"git {command} failed in {self.folder}: {stderr[-1000:]}"

    def __call__(self, *args: str | Path, stdin: bytes | str = b"") -> str:
        return os.fsdecode(self.output(*args, stdin=stdin)).removesuffix("\n")

    def maybe(self, *args: str) -> str | None:
        code, stdout, _ = self.attempt(*args)
        return os.fsdecode(stdout).removesuffix("\n") if code == 0 else None

    def names(self, *args: str) -> list[str]:
        return os.fsdecode(self.output(args[0], "-z", *args[1:])).split("\0")[:-1]

    def feed(self, *args: str, names: Iterable[str], by: str = "--stdin") -> None:
        if listed := "".join(f"{name}\0" for name in names):
            self.output(*args, "-z", by, stdin=listed)

    def resolve(self, name: str) -> str | None:
        return self.maybe("rev-parse", "-q", "--verify", f"{name}^{{commit}}")

    def refs(self, *patterns: str) -> dict[str, str]:
        lines = self("for-each-ref", "--format=%(refname) %(objectname)", *patterns)
        return dict(line.split(" ") for line in lines.splitlines())

    def ignored(self) -> list[str]:
        """An ignored folder is given once, with a `/` at its end."""
        return self.names("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")

    def global_ignore_rules(self, top: Path) -> bytes:
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        try:
            file = self.maybe("config", "--path", "core.excludesFile") or settings / "git/ignore"
            return (top / file).read_bytes()
        except (OSError, GitError):
            return b""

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
                TreeEntry(old_mode, old_blob) if int(old_mode) else None,
                TreeEntry(new_mode, new_blob) if int(new_mode) else None,
            )
        return changes

    def files(self, tree: str) -> dict[str, TreeEntry]:
        lines = self.names("ls-tree", "-r", tree) if tree else []
        entries = (line.partition("\t") for line in lines)
        return {path: TreeEntry(*facts.split()[::2]) for facts, _, path in entries}

    def read(self, entry: TreeEntry | None) -> bytes:
        return self.output("cat-file", "blob", entry.blob) if entry else b""

    def stage(self, entries: Mapping[str, TreeEntry | None]) -> None:
        """Put these entries in the index. None removes a path."""
        self.feed("update-index", "--force-remove", names=[p for p in entries if not entries[p]])
        lines = (f"{entry.mode} {entry.blob}\t{path}" for path, entry in entries.items() if entry)
        self.feed("update-index", names=lines, by="--index-info")

    def tree_with(
        self, base: str, entries: Mapping[str, TreeEntry | None], scratch: Path | None = None
    ) -> str:
        """The tree of `base`, with these paths replaced or deleted."""
        with self.scratch(scratch) as (git, _):
            git("read-tree", base or "--empty")
            git.stage(entries)
            return git("write-tree")

    def merge_file(self, ours: TreeEntry, base: TreeEntry, theirs: TreeEntry) -> TreeEntry | None:
        """A three-way merge of one file's content and mode. None on a conflict."""
        if {LINK, GITLINK} & {ours.mode, base.mode, theirs.mode}:
            return None
        mode = theirs.mode if ours.mode == base.mode else ours.mode
        if base.blob in (ours.blob, theirs.blob) or ours.blob == theirs.blob:
            return TreeEntry(mode, theirs.blob if ours.blob == base.blob else ours.blob)
        if (text := merge_text(*map(self.read, (ours, base, theirs)))) is None:
            return None
        return TreeEntry(mode, self("hash-object", "-w", "--stdin", stdin=text))

    def extract(self, entries: Mapping[str, TreeEntry], parent: Path) -> Path:
        """Write these files to a new folder under `parent`, and return that folder."""
        folder = parent / "files"
        folder.mkdir()
        git = self.using(parent / "extracted")
        git.stage(entries)
        git.feed("checkout-index", f"--prefix={folder.as_posix()}/", names=entries)
        return folder


@dataclass(frozen=True)
class UserGit(Git):
    """Git with the user's configuration, except that it takes no optional locks."""

    options: Sequence[str] = ()  # go before the subcommand
    # A regex of the variables that are not inherited. These are set when saage runs in a git hook.
    unset: str = "GIT_(DIR|WORK_TREE|INDEX_FILE)"

    def attempt(self, *args: str | Path, stdin: bytes | str = b"") -> tuple[int, bytes, str]:
        options = ("--no-optional-locks", "-c", "core.fsmonitor=false", *self.options)
        command = ("-C", self.folder, *options, *args)
        # GitPython sets the locale to C.
        variables = {name: os.environ.get(name, "") for name in ("LC_ALL", "LANGUAGE")}
        if inherited := {name for name in os.environ if re.fullmatch(self.unset, name, re.ASCII)}:
            # GitPython cannot remove a variable, so a shell alias does, which git has on Windows
            # too. The empty GIT_DIR keeps the outer git from looking for a repository.
            names = " ".join((inherited | {"GIT_DIR"}) - self.variables.keys())
            command = ("-c", f"alias.without=!unset {names}; git", "without", *command)
            variables["GIT_DIR"] = ""
        return _execute(command, {**variables, **self.variables}, stdin, new_session=False)

    def without_local_filters(self) -> UserGit:
        """For running outside the sandbox, since an agent may have set the repository's filters."""
        listed = self.names("config", "--list", "--show-scope", "--name-only")
        options = [
            f"--config-env={key}=SAAGE_NOTHING"
            for scope, key in zip(listed[::2], listed[1::2], strict=False)
            if key.startswith("filter.") and scope not in ("system", "global")
        ]
        variables = {**self.variables, "SAAGE_NOTHING": ""}
        return replace(self, options=[*self.options, *options], variables=variables)

    def _failure(self, command: str, stderr: str) -> str:
        return f"git, in {self.folder}: {stderr.strip()}"


def _execute(
    args: Iterable[str | Path], variables: dict[str, str], stdin: bytes | str, *, new_session: bool
) -> tuple[int, bytes, str]:
    """Callers name the folder with `-C`: GitPython would swap a missing one for the current one."""
    try:
        import git
    except ImportError:  # GitPython looks for the program as it loads
        raise GitError(_NO_GIT) from None

    with tempfile.TemporaryFile() as given:
        given.write(os.fsencode(stdin))
        given.seek(0)
        try:
            code, stdout, stderr = git.Git().execute(
                ["git", *map(str, args)],
                istream=given,
                env=variables,
                with_extended_output=True,
                with_exceptions=False,
                stdout_as_string=False,
                strip_newline_in_stdout=False,
                start_new_session=new_session,
                allow_unsafe_options=True,  # such as --prefix; saage writes every option itself
            )
        except git.GitCommandNotFound:
            raise GitError(_NO_GIT) from None
    # GitPython keeps bytes that are not UTF-8 as surrogates, which cannot be printed.
    return code, stdout, stderr.encode(errors="surrogateescape").decode(errors="replace")


def new_files(changes: Mapping[str, Change]) -> dict[str, TreeEntry]:
    return {path: change.new for path, change in changes.items() if change.new}


def merge_text(ours: bytes, base: bytes, theirs: bytes) -> bytes | None:
    """A three-way merge by lines. None if they conflict, or are not text."""
    with tempfile.TemporaryDirectory(prefix="saage-") as folder:
        sides = {"ours": ours, "base": base, "theirs": theirs}
        for name, content in sides.items():
            Path(folder, name).write_bytes(content)
        code, text, _ = Git(Path(folder)).attempt("merge-file", "--stdout", *sides)
    return None if code else text


def valid_ref(ref: str) -> str:
    """A run's id may have dots where a ref may not."""
    return re.sub(r"\.(?=\.|/|$|lock(/|$))", "_", ref)
