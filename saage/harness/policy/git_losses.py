"""Finds the user's work that a git command would discard. It runs only git commands that read."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

from saage.harness.policy.ownership import Ownership, content_of
from saage.harness.policy.parsed_command import has_option
from saage.workspace.git import GITLINK, UserGit

# The places, other than a commit, where a version of a file can be.
_FILES, _INDEX, _NOWHERE = "the files", "the index", "nowhere"
_VALUED = {
    "checkout": ("-b", "-B", "--orphan"),
    "switch": ("-c", "-C", "--create", "--force-create", "--orphan"),
    "restore": ("-s", "--source"),
    "clean": ("-e", "--exclude"),
    "stash": ("-m", "--message"),
}

Loss = Path | str  # a file, or the words for a stash or a commit


class _Arguments:
    def __init__(self, args: Sequence[str], valued: Sequence[str]) -> None:
        self.options: list[str] = []
        self.values: list[str] = []  # of the options in `valued`
        self.operands: list[str] = []
        self.paths: list[str] | None = None  # after `--`
        words, letters = iter(args), "".join(name[1] for name in valued if len(name) == 2)
        for word in words:
            if word == "--":
                self.paths = list(words)
            elif not word.startswith("-") or word == "-":
                self.operands.append(word)
            elif word.startswith("--") and word.partition("=")[0] in valued:
                self.values.append(word.partition("=")[2] or next(words, ""))
            elif letters and (found := re.fullmatch(f"(-[a-zA-Z]*?)[{letters}](.*)", word)):
                self.options.append(found[1])
                self.values.append(found[2] or next(words, ""))
            else:
                self.options.append(word)
        self.pathspecs = [*self.operands, *(self.paths or ())]

    def has(self, letters: str, *long_names: str) -> bool:
        return has_option(self.options, letters, *long_names)


class Repository:
    """Checks the git commands of one line, in order. After a `GitError`, they would fail too."""

    def __init__(
        self, git: UserGit, owner: Ownership, files_at: Callable[[Path], Iterator[Path]]
    ) -> None:
        self._git, self._owner, self._files_at = git.without_local_filters(), owner, files_at
        self._top = Path(git("rev-parse", "--show-toplevel")).resolve()
        self._blobs, self._read = cache(self._list_blobs), cache(self._content)
        self._added: set[str] = set()  # by the line so far
        self._pushed = 0  # stashes that it has made so far

    def losses(self, git: UserGit, subcommand: str, args: Sequence[str]) -> Iterator[Loss]:
        """`git` runs where the command would."""
        self._git = git.without_local_filters()
        given = _Arguments(args, _VALUED.get(subcommand, ()))
        if self._owner.is_copy(self._top) or given.has("h", "help"):
            return
        if subcommand == "stash":
            yield from self._stash(given)
        elif subcommand == "add":
            self._added.update(self._untracked(given.pathspecs))
        else:
            yield from self._discarded(subcommand, given)

    def has_committed(self, path: Path) -> bool:
        return path in self._unchanged

    # What each command does

    def _discarded(self, subcommand: str, given: _Arguments) -> Iterator[Loss]:
        is_forced = given.has("f", "force")
        takes_commit = subcommand in ("reset", "checkout", "switch", "read-tree")
        source, paths = self._source_and_paths(given) if takes_commit else (None, given.pathspecs)
        if subcommand == "reset" and given.has("", "hard", "merge"):
            yield from self._overwritten(source or "HEAD", (), is_head_kept=False)
            yield from self._dropped_commits(source or "HEAD")
        elif subcommand == "reset" and not given.has("p", "soft", "patch"):
            yield from self._unstaged(paths, (_FILES,))
        elif subcommand == "checkout" and (paths or given.has("", "pathspec-from-file")):
            yield from self._overwritten(
                source or _INDEX, paths, deletes=given.has("", "no-overlay")
            )
        elif subcommand in ("checkout", "switch"):
            if is_forced or given.has("", "discard-changes"):
                yield from self._overwritten(source or "HEAD", ())
        elif subcommand == "restore":
            is_staged = given.has("S", "staged")
            source = self._commit(given.values) or ("HEAD" if is_staged else _INDEX)
            if is_staged and not given.has("W", "worktree"):
                yield from self._unstaged(paths, (_FILES,))
            else:
                yield from self._overwritten(source, paths, resets_index=is_staged)
        elif subcommand == "read-tree" and given.has("u") and given.has("", "reset"):
            yield from self._overwritten(source or "HEAD", ())
        elif subcommand == "checkout-index" and is_forced:
            yield from self._overwritten(_INDEX, given.pathspecs)
        elif subcommand == "rm" and is_forced and not given.has("n", "dry-run"):
            if given.has("", "cached"):
                yield from self._unstaged(paths, (_FILES,))
            else:
                yield from self._overwritten("HEAD", paths)
        elif subcommand == "clean" and not given.has("n", "dry-run"):
            flags = [f"-{letter}" for letter in "dxX" if given.has(letter)]
            forces = sum(word.count("f") for word in given.options if word[1:2] != "-")
            flags += ["-f"] * (forces + given.options.count("--force"))
            flags += [f"--exclude={pattern}" for pattern in given.values]
            yield from self._cleaned(flags, paths)
        elif "--autostash" in given.options:  # it restores the files, but not the index
            yield from self._unstaged((), (_FILES,))

    def _source_and_paths(self, given: _Arguments) -> tuple[str | None, list[str]]:
        """Parse `[COMMIT] [--] [PATH...]`."""
        if (commit := self._commit(given.operands)) or given.paths is not None:
            return commit, [*given.operands[1:], *(given.paths or ())]
        if len(given.operands) != 1:
            return None, given.operands
        # A lone word may be a branch that is still to be fetched, or that an expansion names.
        word = given.operands[0]
        is_path = re.search(r"--name-only|ls-files|\{\}", word) or self._git("ls-files", "--", word)
        return None, [word] if is_path else []

    def _commit(self, words: Sequence[str]) -> str | None:
        name = "@{-1}" if words and words[0] == "-" else words[0] if words else "-"
        return None if name.startswith("-") else self._git.resolve(name)

    def _overwritten(
        self,
        source: str,
        paths: Sequence[str],
        *,
        deletes: bool = True,
        resets_index: bool = True,
        is_head_kept: bool = True,
    ) -> Iterator[Loss]:
        kept = (source, "HEAD") if is_head_kept else (source,)
        added = self._added.intersection(self._untracked(paths)) if self._added else ()
        for name in sorted({*self._differing(source, paths), *added}):
            is_written = deletes or name in self._blobs(source)
            if is_written and self._has_users_work(name, _FILES, kept):
                yield self._top / name
        if resets_index and source != _INDEX:
            yield from self._unstaged(paths, kept)

    def _unstaged(self, paths: Sequence[str], kept: Sequence[str]) -> Iterator[Loss]:
        for name in self._changed(["--cached"], paths):
            if self._has_staged_work(name, _INDEX, _FILES, kept):
                yield self._top / name

    def _cleaned(self, flags: Sequence[str], paths: Sequence[str]) -> Iterator[Loss]:
        # None of the model's options is passed on, since one could turn the dry run off.
        listed = self._git.output("clean", "--dry-run", *flags, "--", *_known(paths))
        here = self._top / self._git("rev-parse", "--show-prefix")
        for quoted, plain in re.findall(rb'^Would remove (?:"(.*)"|(.*))$', listed, re.M):
            name = os.fsdecode(plain or codecs.escape_decode(quoted)[0])
            for file in self._files_at(Path(os.path.normpath(here / name))):
                if self._has_users_work(file.relative_to(self._top).as_posix(), _FILES, ("HEAD",)):
                    yield file

    def _dropped_commits(self, target: str) -> Iterator[Loss]:
        branch = self._git.maybe("symbolic-ref", "-q", "--short", "HEAD")
        others = (f"--exclude={branch}", "--branches", "--tags", "--remotes")
        for commit in self._git("rev-list", "HEAD", "--not", target, *others, "--").split():
            if not self._is_new(commit):
                yield f"the commit {commit[:8]}"

    def _stash(self, given: _Arguments) -> Iterator[Loss]:
        action, *rest = given.operands or ["push"]
        number = int(found[0]) if (found := re.search(r"\d+", " ".join(rest))) else 0
        if action in ("push", "save"):
            paths = [*rest, *(given.paths or ())] if action == "push" else []
            # Even with a `pop` on the same line: that may never run, and it loses the index.
            yield from self._overwritten("HEAD", paths)
            taken = self._differing("HEAD", paths)
            if given.has("ua", "include-untracked", "all"):
                yield from self._cleaned(["-dx" if given.has("a", "all") else "-d"], paths)
                taken.update(self._untracked(paths))
            self._pushed += bool(taken)  # if it saves nothing, a later `pop` takes an older stash
        elif action in ("pop", "drop") and number < self._pushed:
            self._pushed -= 1
        elif action in ("pop", "drop", "clear"):
            for index, stash in enumerate(self._git("stash", "list", "--format=%H").split()):
                if action != "clear" and index != number - self._pushed:
                    continue
                if not self._is_new(stash):
                    yield f"stash@{{{index}}}"
                elif action != "pop":
                    yield from self._in_stash(stash)

    def _in_stash(self, stash: str) -> Iterator[Loss]:
        base, index, *untracked = self._git("rev-parse", f"{stash}^@").split()
        kept = (_FILES, _INDEX, "HEAD")
        changed = [(name, stash) for name in self._changed([base, stash], ())]
        changed += [(name, commit) for commit in untracked for name in self._blobs(commit)]
        for name, commit in changed:
            if self._has_users_work(name, commit, kept):
                yield self._top / name
        for name in self._changed([base, index], ()):
            if self._has_staged_work(name, index, stash, kept):
                yield self._top / name

    # Whose work is in a version of a file

    def _has_users_work(self, name: str, place: str, kept: Sequence[str]) -> bool:
        """Whether the file, as it is at `place`, has an edit of the user's that `kept` all lack."""
        path, owner, origin = self._top / name, self._owner, name
        if place == _FILES and path.is_dir() and not path.is_symlink():
            return False  # a submodule, whose files git leaves
        if (timeline := owner.timeline(path)) is None:
            return self._may_have_users_work(name, place, kept)
        if not timeline and not os.path.lexists(path):
            return name in self._blobs(self._start)  # the user had deleted it
        if all(cause != "user" for cause, _ in timeline):
            first = owner.read(timeline[0][1].new) if timeline else content_of(path)
            moved = owner.moved_from(first)
            if not (moved and moved.is_relative_to(self._top)):
                return False
            origin, timeline = moved.relative_to(self._top).as_posix(), owner.timeline(moved) or []
        edits = [[*map(owner.read, edit)] for cause, edit in timeline if cause == "user"]
        if not edits or (len(edits) == 1 and self._was_at_start(origin, edits[0][1])):
            return False
        if edits[0][0] is None:  # the first snapshot: their work is what git lacked
            edits[0][0] = self._read(origin, self._start)
        others = [self._read(each, where) for each in {name, origin} for where in kept]
        is_lost = _has_edits(self._read(name, place), edits, others)
        return is_lost and not self._was_committed(origin, edits[-1][1])

    def _was_at_start(self, name: str, content: bytes | None) -> bool:
        """A quick check, which decides most files without running git."""
        blob = b"blob %d\0%b" % (len(content or b""), content or b"")
        return hashlib.sha1(blob).hexdigest() == self._blobs(self._start).get(name)

    def _may_have_users_work(self, name: str, place: str, kept: Sequence[str]) -> bool:
        """For a file whose content is not in the snapshots."""
        path, owner = self._top / name, self._owner
        if place != _FILES:
            content = self._read(name, place)
            is_kept = any(content == self._read(name, each) for each in kept)
            is_ignored = self._git.maybe("check-ignore", "-q", str(path)) is not None
            return not is_kept and (is_ignored or owner.may_have_users_edit(path, self._top))
        if os.path.lexists(path) and name not in self._blobs("HEAD"):
            return not owner.is_made_by_run(path)
        return not self.has_committed(path) and owner.may_have_users_edit(path, self._top)

    def _has_staged_work(self, name: str, index: str, files: str, kept: Sequence[str]) -> bool:
        blob, staged = self._blobs(index).get(name), self._read(name, index)
        if blob is None or staged in (self._read(name, each) for each in (files, *kept)):
            return False  # it is not only in the index
        timeline = self._owner.timeline(self._top / name) or ()
        is_recorded = any(self._owner.read(edit.new) == staged for _, edit in timeline)
        if is_recorded or self._is_new(blob):
            return self._has_users_work(name, index, kept)
        return not self._was_committed(name, staged)

    def _was_committed(self, name: str, content: bytes | None) -> bool:
        """Whether this content was committed before the run, on any branch."""
        if content is None:
            return name not in self._blobs(self._start)
        blob = self._git("hash-object", "--stdin", f"--path={self._top / name}", stdin=content)
        refs = ("--branches", "--tags", "--remotes", "--ignore-missing", "HEAD")
        search = (f"--find-object={blob}", "--format=%H", "--no-patch", "--no-show-signature")
        commits = self._git("log", *search, *refs, "--", f":(top,literal){name}").split()
        return not all(map(self._is_new, commits))

    def _is_new(self, object_id: str) -> bool:
        """Goes by its file's time, as git's dates are whole seconds. Packed objects are old."""
        return self._is_made_by_run or self._owner.is_new(
            self._objects / object_id[:2] / object_id[2:]
        )

    # Reading the repository

    @cached_property
    def _objects(self) -> Path:
        return self._git.folder / self._git("rev-parse", "--git-path", "objects")

    @cached_property
    def _is_made_by_run(self) -> bool:
        return self._owner.is_new(self._objects / "info")  # which commits leave as it is

    @cached_property
    def _start(self) -> str:
        """The latest commit that the run did not make."""
        commits = self._git.maybe("rev-list", "--first-parent", "-n1000", "HEAD", "--") or ""
        return next((commit for commit in commits.split() if not self._is_new(commit)), _NOWHERE)

    @cached_property
    def _unchanged(self) -> set[Path]:
        names = self._blobs("HEAD").keys() - self._differing("HEAD", ())
        return {self._top / name for name in names}

    def _tree(self, commit: str) -> str:
        """In a repository with no commit, HEAD gives the empty tree."""
        known = self._git.resolve(commit) if commit == "HEAD" else commit
        return known or self._git("hash-object", "-t", "tree", "--stdin")

    def _differing(self, place: str, paths: Sequence[str]) -> set[str]:
        """The files that may differ from `place`. `git diff` would rewrite the index."""
        options = ("-uno", "--no-renames", "--ignore-submodules")
        status = self._git.names("status", *options, "--", *_known(paths))
        staged = () if place == _INDEX else self._changed(["--cached", self._tree(place)], paths)
        return {*(line[3:] for line in status if line[1] != " "), *staged}

    def _changed(self, sides: Sequence[str], paths: Sequence[str]) -> list[str]:
        options = ("--name-only", "--no-renames", "--no-relative", "--ignore-submodules")
        return self._git.names("diff", *options, *sides, "--", *_known(paths))

    def _untracked(self, paths: Sequence[str]) -> list[str]:
        options = ("--others", "--exclude-standard", "--full-name")
        return self._git.names("ls-files", *options, "--", *(_known(paths) or [":/"]))

    def _list_blobs(self, place: str) -> dict[str, str]:
        if place == _NOWHERE:
            return {}
        if place == _INDEX:
            lines, field = self._git.names("ls-files", "--stage", "--full-name", ":/"), 1
        else:
            lines, field = self._git.names("ls-tree", "-r", "--full-tree", self._tree(place)), 2
        entries = (line.partition("\t") for line in lines if not line.startswith(GITLINK))
        return {name: facts.split()[field] for facts, _, name in entries}

    def _content(self, name: str, place: str) -> bytes | None:
        """The file at `place`, as a checkout would write it."""
        if place == _FILES:
            return content_of(self._top / name)
        if (blob := self._blobs(place).get(name)) is None:
            return None
        return self._git.output("-C", self._top, "cat-file", "--filters", f"--path={name}", blob)


def _known(paths: Sequence[str]) -> Sequence[str]:
    """No paths, which means all, if one has an expansion: that could name any file."""
    return () if any(re.search(r"[$`]|\{\}", path) for path in paths) else paths


def _has_edits(
    content: bytes | None, edits: Sequence[Sequence[bytes | None]], others: Sequence[bytes | None]
) -> bool:
    """Whether `content` has any part of these edits, each an old and a new, that `others` lack."""
    last = edits[-1][1]
    if content in others or content == last:
        return content not in others
    added = set().union(*(_parts(new) - _parts(old) for old, new in edits)) & _parts(last)
    removed = set().union(*(_lines(old) - _lines(new) for old, new in edits)) - _lines(last)
    return bool(
        (added & _parts(content)).difference(*map(_parts, others))
        or (removed - _lines(content)).intersection(*map(_lines, others))
    )


def _lines(content: bytes | None) -> set[bytes]:
    return set((content or b"").splitlines())


def _parts(content: bytes | None) -> set[bytes]:
    """An edit is recognised by its lines, their order, and words, which survive formatting."""
    pairs = map(b"\n".join, pairwise((content or b"").splitlines()))
    return {*_lines(content), *pairs, *re.findall(rb"\w+", content or b"")}
