"""Refuses a command line that would lose the user's work, given the files as they are now."""

from __future__ import annotations

import glob
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from saage.harness.policy.git_losses import Loss, Repository
from saage.harness.policy.ownership import Ownership
from saage.harness.policy.parsed_command import Command, git_subcommand, option_values
from saage.harness.policy.parser import Reader
from saage.harness.policy.programs import find_roots
from saage.harness.policy.rules import deleted, discards, overwritten, sources_and_targets
from saage.runs.folder import RunFolder
from saage.workspace.git import GitError, UserGit
from saage.workspace.walk import CACHES, Walk, is_installed, repository_top

if TYPE_CHECKING:
    from tree_sitter import Node

_MOST_NAMED = 8
_FIND_SECONDS = 20
_TOP = "$(git rev-parse --show-toplevel)"
_CACHES = re.compile(
    "|".join(map(re.escape, CACHES))
    + r"|\.(cache|hypothesis|tox|nox|gradle|next|turbo|parcel-cache|eslintcache|coverage|DS_Store)"
    + r"|.*\.(py[co]|egg-info|tsbuildinfo)|index\.lock"
)
# The actions of `find`, with the number of values that each takes.
_FIND_ACTIONS = {
    **dict.fromkeys(("-delete", "-rm", "-print", "-print0", "-ls"), 0),
    **dict.fromkeys(("-printf", "-fprint", "-fprint0", "-fls"), 1),
    "-fprintf": 2,
}
_ASK = (
    "If the task needs this, say so in your answer: the user can do it, or list the command under"
    " `command_policy.allow`."
)
_DISCARDS = (
    "would discard the user's own work: {}. Name only files that the user has not changed, as in"
    " `git restore -- FILE` or `rm FILE`. In other files, undo your edits by editing them again."
    f" To undo a commit, use `git revert`. {_ASK}"
)
_STASHES = (
    "would stash the user's own work: {}. `git stash pop` does not restore what they had staged."
    " Stash only files that they have not changed: `git stash push -- FILE`. To see how the last"
    " commit behaves, use `git show HEAD:FILE`, or unpack it in a temporary folder:"
    f" `git archive HEAD | tar -x -C FOLDER`. {_ASK}"
)
_DROPS = (
    "would remove a stash that has the user's own work: {}. Leave their stashes alone, and pop only"
    f" a stash that this run has made. {_ASK}"
)
_DELETES = (
    "would destroy files that this run did not create and that are in no snapshot: {}. Leave them"
    " in place, and name only files that you created. To change one, use the file tools, which"
    f" keep a copy. {_ASK}"
)


def first_loss(line: str, folder: RunFolder, cwd: Path) -> tuple[Command, str] | None:
    """The first command that would lose something, with what to tell the model."""
    reader, finder = _Reader(cwd), _LossFinder(folder, cwd)
    reader.read(line.replace("\0", ""))
    for command in reader.commands:
        found: dict[str, None] = {}
        for loss in finder.losses(command) if _is_local(command) else ():
            found[finder.owner.name(loss) if isinstance(loss, Path) else loss] = None
            if len(found) > _MOST_NAMED:
                break
        if found:
            more = " and more" if len(found) > _MOST_NAMED else ""
            names = os.fsencode(", ".join([*found][:_MOST_NAMED])).decode(errors="replace")
            return reader.as_written(command), _message(command).format(names + more)
    return None


def _message(command: Command) -> str:
    subcommand, args = git_subcommand(command)
    if subcommand == "stash":
        return _DROPS if {"pop", "drop", "clear"} & set(args[:1]) else _STASHES
    return _DELETES if subcommand in ("", "mv") else _DISCARDS


def lost_file(path: Path, folder: RunFolder) -> str | None:
    """Why delete_file may not delete this file, if it may not."""
    finder = _LossFinder(folder, path.parent)
    is_lost = not _is_folder(path) and any(finder.lost_with(path))
    return _DELETES.format(finder.owner.name(path)) if is_lost else None


class _LossFinder:
    def __init__(self, run: RunFolder, cwd: Path) -> None:
        self._run, self._cwd = run, cwd
        self._repositories: dict[str, Repository] = {}  # by their git folder
        self._above: dict[Path, Repository] = {}  # by the top of their files
        self._moved: dict[Path, Path] = {}  # by the line so far: where to, and where from

    @cached_property
    def owner(self) -> Ownership:
        return Ownership(self._run)  # it reads the ledger, which most lines do not need

    def losses(self, command: Command) -> Iterator[Loss]:
        folder = _folder_of(command, self._cwd)
        for path in (path for word in overwritten(command) for path in _paths(word, folder)):
            yield from self._overwritten(path)
        subcommand, args = git_subcommand(command)
        if subcommand:
            before = command.args[: -len(args) - 1]
            if command.launcher and command.launcher.name == "xargs" and not command.stdin:
                args = [*args, "{}"]  # paths that the line does not show
            for step in option_values(before, "-C"):
                folder /= _expanded(step, folder)
            places = ("--git-dir", "--work-tree")
            options = [
                f"{name}={value}" for name in places for value in option_values(before, name)
            ]
            git = UserGit(folder, {"LC_ALL": "C"}, options)
            if subcommand == "mv":
                yield from self._replaced(Command(("mv", *args)), folder)
            elif subcommand == "add" or discards(command):
                with suppress(GitError):
                    yield from self._repository(git).losses(git, subcommand, args)
        elif command.name in ("mv", "cp"):
            yield from self._replaced(command, folder)
        else:
            is_recursive = command.name != "rm" or command.has("rR", "recursive")
            for path in (path for word in deleted(command) for path in _paths(word, folder)):
                if (is_recursive and command.name != "find") or not _is_folder(path):
                    yield from self.lost_with(path)

    def lost_with(self, path: Path) -> Iterator[Path]:
        owner = self.owner
        moved = [old for new, old in self._moved.items() if new.is_relative_to(path)]
        moved += [
            old / path.relative_to(new) for new, old in self._moved.items() if new in path.parents
        ]
        for file in chain.from_iterable(map(self._files_at, (path, *moved))):
            with suppress(FileNotFoundError):
                if not (
                    owner.is_in_snapshot(file)
                    or owner.is_made_by_run(file)
                    or self._is_committed(file)
                ):
                    yield file

    def _replaced(self, command: Command, folder: Path) -> Iterator[Path]:
        words, targets = sources_and_targets(command)
        for source in (path for word in words for path in _paths(word, folder)):
            target = _entry(folder / _expanded(targets[0], folder))
            if target.is_dir() and not command.has("T", "no-target-directory"):
                target = _real(target) / source.name
            is_careful = command.has("nbi", "no-clobber", "backup", "interactive")
            if command.name == "cp":
                yield from () if is_careful else self._overwritten(target)
                continue
            if not (is_careful or _is_folder(target) or target in self._moved.values()):
                yield from self.lost_with(target)
            self._moved[target] = source

    def _overwritten(self, path: Path) -> Iterator[Path]:
        """Only where the agent works: the sandbox decides what else it may write."""
        file = _real(path)
        is_there = os.path.isfile(file) and file not in self._moved.values()
        if is_there and file.is_relative_to(_real(self._cwd)):
            yield from self.lost_with(file)

    def _files_at(self, top: Path) -> Iterator[Path]:
        """The files and links that would go with `top`, except copies and caches."""
        workspace = self.owner.workspace
        line = takewhile(lambda path: not workspace.is_relative_to(path), (top, *top.parents))
        if self.owner.is_copy(top) or any(map(self._is_cache, line)):
            return
        if os.path.islink(top) or os.path.isfile(top):
            yield top
        tree = Walk(str(top), None, lenient=True)
        for _, _, entries in tree if _is_folder(top) else ():
            for path in sorted(Path(entry.path) for entry in entries):
                if self._is_cache(path) and not workspace.is_relative_to(path):
                    continue
                if _is_folder(path):
                    tree.enter(str(path), None)
                elif path.is_symlink() or path.is_file():
                    yield path

    def _is_cache(self, path: Path) -> bool:
        """The workspace's packages count: they can be installed again, which is a usual repair."""
        if _CACHES.fullmatch(path.name):
            return True
        return _is_folder(path) and (
            os.path.exists(path / "CACHEDIR.TAG")
            or (is_installed(str(path)) and path.is_relative_to(self.owner.workspace))
        )

    def _is_committed(self, file: Path) -> bool:
        if (top := repository_top(file.parent)) is None:
            return False
        try:
            if top not in self._above:
                self._above[top] = self._repository(UserGit(top))
            return self._above[top].has_committed(file)
        except GitError:
            return False

    def _repository(self, git: UserGit) -> Repository:
        key = git("rev-parse", "--absolute-git-dir")
        if key not in self._repositories:
            self._repositories[key] = Repository(git, self.owner, self._files_at)
        return self._repositories[key]


class _Reader(Reader):
    """Looks at the disk: a `find` gets the files that it would match in place of its folders."""

    def __init__(self, cwd: Path) -> None:
        super().__init__(guess=True)
        self._cwd = cwd
        self._written: dict[tuple[str, ...], tuple[str, ...]] = {}

    def as_written(self, command: Command) -> Command:
        if command.launcher and command.launcher.name in ("find", "xargs"):
            command = command.launcher
        return replace(command, words=self._written.get(command.words, command.words))

    def _walk(self, node: Node, context: Command, redirects: Sequence[Node] = ()) -> str:
        """After `cd missing;`, the line continues in the same folder."""
        before = self._folder
        output = super()._walk(node, context, redirects)
        if self._folder != before and node.parent and node.parent.type != "list":
            folder = _expanded(self._folder, self._cwd)
            texts = (c.text for c in self.commands if c.name not in ("cd", "pushd"))
            may_be_made = "$" in folder or any(Path(folder).name in text for text in texts)
            if not (may_be_made or os.path.isdir(self._cwd / folder)):
                self._folder = before
        return output

    def _run(self, context: Command, words: Sequence[str]) -> str:
        command = replace(context, words=tuple(words), folder=self._folder)
        if command.name == "read" and command.operands:  # `find ... | while read file`
            self._remember(command.operands[-1], " ".join(command.stdin.split()))
        if command.name == "find" and _is_local(command):
            words = _found(command, _folder_of(command, self._cwd))
            self._written[tuple(words)] = command.words
        return super()._run(context, words)


def _found(command: Command, folder: Path) -> list[str]:
    """Runs `find` with each action turned into a print, and gives its words with the matches."""
    links = list(takewhile(lambda arg: arg in ("-H", "-L", "-P"), command.args))
    roots, rest = find_roots(command), list(command.args[len(links) :])
    rest = rest[len(roots) :] if rest[: len(roots)] == roots else rest
    tests, words = [], iter(rest)
    for word in words:
        if word in ("-exec", "-execdir", "-ok", "-okdir"):
            list(takewhile(lambda word: word not in (";", "+"), words))
        elif word in _FIND_ACTIONS:
            list(islice(words, _FIND_ACTIONS[word]))
        else:
            tests.append(word)
            continue
        tests.append("-print0")
    if "-print0" not in tests:
        tests = ["(", *(tests or ["-true"]), ")", "-print0"]
    starts = [match for root in roots for match in _matches(root, folder)] or [os.devnull]
    argv = ["find", *links, *(os.path.join(".", start) for start in starts), *tests]
    try:
        printed = subprocess.run(
            argv, input=b"", cwd=folder, capture_output=True, timeout=_FIND_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return list(command.words)
    # The parser cuts words at white space, and each of them is then read as a glob.
    names = dict.fromkeys(filter(None, os.fsdecode(printed).split("\0")))
    matches = [re.sub(r"\s", "?", glob.escape(name)) for name in names]
    return ["find", *(matches or [os.devnull]), *rest]


def _is_local(command: Command | None) -> bool:
    return command is None or (command.name != "ssh" and _is_local(command.launcher))


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _folder_of(command: Command, cwd: Path) -> Path:
    return cwd / _expanded(command.folder, cwd)


def _expanded(word: str, folder: Path) -> str:
    word = re.sub(r"\$PWD\b|\$\(pwd\)|`pwd`", lambda _: str(folder), word)
    if _TOP in word:
        word = word.replace(_TOP, str(repository_top(folder) or folder))
    return os.path.expanduser(os.path.expandvars(word))


def _matches(word: str, folder: Path) -> list[str]:
    """A loop's variable expands to all its values, with spaces between."""
    word = _expanded(word, folder)
    if os.path.lexists(folder / word):
        return [word] if word else []
    found = glob.glob(word, root_dir=folder)
    found = found or [m for part in word.split() for m in glob.glob(part, root_dir=folder)]
    return sorted(found) or [word]  # the line may yet make it


def _paths(word: str, folder: Path) -> Iterator[Path]:
    for match in _matches(word, folder):
        is_followed = os.path.basename(match) in ("", ".", "..")  # as is the link in `link/`
        yield _real(folder / match) if is_followed else _entry(folder / match)


def _entry(path: Path) -> Path:
    return _real(path.parent) / path.name


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises at a loop of links
