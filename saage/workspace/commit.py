"""Commits a run's own edits to the user's repository, and leaves the user's work as it was.

It never commits the files as they are on disk. The run's edits are taken from its snapshots and
merged, three-way, into HEAD's and the index's version of each file. They are merged as blobs, after
the user's line-ending rules and filters, because only then are the three sides comparable.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from saage.errors import StepError
from saage.masking import MASK, Masker
from saage.values import listed
from saage.workspace.git import GITLINK, UserGit
from saage.workspace.restore import Conflict
from saage.workspace.scan import IGNORED, Entries, Entry
from saage.workspace.snapshots import Edit, Snapshots, edits_in, overall
from saage.workspace.user_repository import Blob, UserRepository
from saage.workspace.walk import folders_above

HOOKS = "git:hooks"  # the last part of the path of a hook run; step ids have no colon

Choose = Callable[[Collection[str]], Iterable[str]]  # among paths from the workspace
_Author = Literal["run", "hook", "user"]  # an undo or a rewind is the run's


class Plan(Struct, frozen=True):
    """A commit that is still to be made, and the user's index before and after it, as trees."""

    branch: str
    parent: str
    tree: str  # empty if there is nothing to commit
    old_index: str
    new_index: str
    count: int  # of the snapshots that it covers
    stash: str  # the latest stash, to detect one that a hook left
    nested: list[str]  # repositories inside this one, whose changed files it leaves out


class _Change(NamedTuple):
    number: int  # of its snapshot
    by: _Author
    old: Entry | None
    new: Entry | None


def note_start(snapshots: Snapshots) -> None:
    """Record HEAD, to tell later which files somebody else has committed during the run."""
    snapshots.note_commit(UserGit(snapshots.top).resolve("HEAD") or "", 0, ())


class Planner:
    def __init__(self, repository: UserRepository, choose: Choose, masker: Masker) -> None:
        self._repository, self._snapshots, self._masker = repository, repository.snapshots, masker
        self._branch, self._parent = repository.head()
        self._head = repository.git.files(self._parent)
        found = _changes(self._snapshots)
        self._changes = {repository.prefix + name: found[name] for name in choose(found)}

    def plan(self) -> Plan:
        repository, head = self._repository, self._head
        nested = self._leave_out()
        count, stash = len(self._snapshots.all), repository.git.resolve("refs/stash") or ""
        plan = Plan(self._branch, self._parent, "", "", "", count, stash, nested)
        if not (starts := self._starts()):
            return plan
        repository.check_not_merging()
        pending = {p: made for p in starts if (made := _since(self._changes[p], starts[p][0]))}
        conflicts = self._copies(pending)
        wanted = {p: m for p, m in pending.items() if p in head or not (m[0].old or p in conflicts)}
        repository.read({path: made[0].old for path, made in wanted.items()})
        repository.read({path: made[-1].new for path, made in wanted.items()})
        staged = repository.git.files(index := repository.index())
        committed, restaged = {}, {}
        for path in pending.keys() - conflicts:
            try:
                made, blob = self._onto_head(path, starts[path])
                if blob != head.get(path):
                    committed[path] = restaged[path] = blob
                    if (own := staged.get(path)) != head.get(path):
                        # If one of the run's versions is staged, only later edits are missing.
                        later = _since(made, self._after_match(path, own, made))
                        restaged[path] = self._applied(path, own, later)
            except Conflict:
                conflicts.add(path)
        tree, new_index = (
            repository.git.tree_with(self._parent, committed),
            repository.git.tree_with(index, restaged),
        )
        # A file in the place of a folder, or the reverse, pushes out whatever was there.
        for old, new in ((self._parent, tree), (index, new_index)):
            conflicts |= repository.git.changes(old, new).keys() - committed.keys()
        if conflicts:
            raise StepError(
                "conflict",
                "the run's changes cannot be separated from your uncommitted work in "
                f"{self._listed(conflicts)}, so nothing was committed. Commit those files yourself "
                "(or have git ignore them, if they are untracked) and resume. Or leave them out "
                "with `paths` and resume with --force.",
            )
        if exposed := [path for path, blob in committed.items() if self._adds_secret(path, blob)]:
            raise StepError(
                "conflict",
                f"the run wrote one of your secrets into {self._listed(exposed)}, so nothing was "
                "committed. If the file is new, delete it or have git ignore it. Otherwise remove "
                "the secret and commit the file yourself. Then resume.",
            )
        return replace(plan, tree=tree, old_index=index, new_index=new_index) if committed else plan

    def _listed(self, paths: Iterable[str]) -> str:
        return listed(sorted(map(self._repository.name, paths)))

    def _adds_secret(self, path: str, blob: Blob) -> bool:
        """Checks the snapshots first, since reading a blob starts a process."""

        def secrets(data: bytes) -> set[str]:
            text = MASK.sub("", os.fsdecode(data))
            return {found[0] for found in MASK.finditer(self._masker.text(text))}

        versions = {c.new for c in self._changes[path] if self._masker and c.new and c.new.digest}
        if not any(secrets(self._snapshots.read(entry)) for entry in versions):
            return False
        git = self._repository.git
        return bool(secrets(git.read(blob)) - secrets(git.read(self._head.get(path))))

    def _leave_out(self) -> list[str]:
        """Drop the files that are ignored or in nested repositories, and return the latter."""
        repository, workspace = self._repository, self._repository.prefix.rstrip("/")

        @cache
        def is_repository(path: str) -> bool:
            is_submodule = path in self._head and self._head[path].mode == GITLINK
            return is_submodule or os.path.lexists(repository.top / path / ".git")

        nested = {p: f for p in self._changes for f in (p, *folders_above(p)) if is_repository(f)}
        ignored = repository.ignored([*filter(None, [workspace]), *self._changes.keys() - nested])
        if workspace in ignored:
            message = f"the repository in {repository.top} ignores the workspace"
            raise StepError("exit", f"{message}. Run `git init` in the workspace, and resume.")
        for path in (*nested, *ignored):
            del self._changes[path]
        return sorted(set(nested.values()))

    def _starts(self) -> dict[str, list[int]]:
        """For each file with new edits, the snapshots at which those edits may begin, best first.

        They begin after the last commit of the file, by the run or by anyone else. If HEAD no
        longer has one of the run's commits, it was reset or amended. After an amend, only the later
        edits may merge.
        """
        git, parent = self._repository.git, self._parent
        first, *own = self._snapshots.commits
        given = "".join(f"{name}\n" for name in [*own, *([f"^{parent}"] if parent else [])])
        lost = set(git("rev-list", "--ignore-missing", "--stdin", stdin=given).split())
        starts, last = {path: [0] for path in self._changes}, dict.fromkeys(self._changes, first)
        for commit in own:
            count, covered = self._snapshots.commits[commit]
            for path in starts.keys() & covered:
                if commit in lost:
                    starts[path].append(count)
                else:
                    starts[path], last[path] = [count], commit
        committed_since = cache(lambda commit: git.changes(git.resolve(commit), parent))
        for path, start in list(starts.items()):
            made = _since(self._changes[path], start[0])
            if not any(change.by == "run" for change in made):
                del starts[path]
            elif parent and path in committed_since(last[path]):
                after = self._after_match(path, self._head.get(path), made)
                starts[path] = [after] if after else start
        return starts

    def _copies(self, pending: dict[str, list[_Change]]) -> set[str]:
        """The run's new files that are copies of the user's untracked files."""
        repository, untracked = self._repository, defaultdict(set)
        at_start = repository.git.resolve(next(iter(self._snapshots.commits)))
        tracked = self._head.keys() | repository.git.files(at_start or "")
        for snapshot in self._snapshots.all:
            for name, (_, new) in snapshot.edits.items() if snapshot.cause == "user" else ():
                if new and new.digest and (path := repository.prefix + name) not in tracked:
                    untracked[new.digest].add(path)
        added = {p: made[0].new for p, made in pending.items() if made[-1].new and not made[0].old}
        return {
            path
            for path, new in added.items()
            if new and untracked[new.digest] - {path} and not self._is_blank(new)
        }

    def _is_blank(self, entry: Entry) -> bool:
        return not entry.left_out and not self._snapshots.read(entry).strip()

    def _onto_head(self, path: str, starts: list[int]) -> tuple[list[_Change], Blob]:
        """The changes that HEAD lacks, and HEAD's version with the run's changes applied."""
        blob, changes = self._head.get(path), self._changes[path]
        for start in starts:
            made = _since(changes, start)
            # A user who has put HEAD's version back does not want the run's earlier edits.
            users = [change for change in _without_round_trips(made) if change.by == "user"]
            made = _since(made, self._after_match(path, blob, users))
            with suppress(Conflict):
                return made, self._applied(path, blob, made)
        # A file too large for snapshots cannot be merged, and need not be if it is all the run's.
        first, last = changes[0], changes[-1]
        is_large_and_gone = first.old and first.old.left_out and not last.new
        if all(change.by != "user" for change in changes) and (is_large_and_gone or not first.old):
            return changes, self._repository.blob(path, last.new)
        raise Conflict(())

    def _after_match(self, path: str, blob: Blob, changes: list[_Change]) -> int:
        """The snapshot after the latest change that left the file as `blob` has it, or 0."""
        same = (c for c in reversed(changes) if self._repository.is_same(path, c.new, blob))
        return next((change.number + 1 for change in same), 0)

    def _applied(self, path: str, blob: Blob, changes: list[_Change]) -> Blob:
        for change in _joined(_without_round_trips(changes)):
            try:
                blob = blob if change.by == "user" else self._with_change(path, blob, change)
            except Conflict:
                if change.by == "run":  # a hook may have reformatted the user's lines
                    raise
        return blob

    def _with_change(self, path: str, blob: Blob, change: _Change) -> Blob:
        repository, (_, _, old, new) = self._repository, change
        if blob or not old:
            return repository.merged(blob, repository.blob(path, old), repository.blob(path, new))
        if new and not self._is_blank(old):  # untracked: its content must never reach git
            raise Conflict(())
        return repository.blob(path, new)


def move_branch(repository: UserRepository, plan: Plan, commit: str) -> bool:
    """Update the index, and then move the branch. False if either has changed since the plan.

    In that order, a kill in between leaves the run's edits staged, and not their reverse. A second
    call completes it.
    """
    git, snapshots = repository.git, repository.snapshots
    if git.maybe("merge-base", "--is-ancestor", commit, plan.branch or "HEAD") is None:
        repository.check_not_merging()
        changes = git.changes(plan.old_index, plan.new_index)
        staged = repository.git.files(repository.index())
        is_as_planned = all(staged.get(path) in change for path, change in changes.items())
        if not is_as_planned or repository.head() != (plan.branch, plan.parent):
            return False
        git.stage({path: change.new for path, change in changes.items()})
        subject = git("log", "-1", "--no-show-signature", "--format=%s", commit)
        git("update-ref", "-m", f"commit: {subject}", "HEAD", commit, plan.parent)
    git.attempt("update-index", "-q", "--refresh")
    snapshots.note_commit(commit, plan.count, git.changes(plan.parent, plan.tree))
    return True


# Hooks run in the workspace, as they do for `git commit`, so they can reach the user's work.


def hook_damage(repository: UserRepository, plan: Plan, work: str) -> tuple[Entries, list[str]]:
    """What hooks did to the user's uncommitted work. Paths are relative to the workspace.

    Returns the files that they reset, as a stash does, with their earlier versions; and the files
    with uncommitted work that they rewrote.
    """
    edits, now = _edits_by(repository, plan, work), repository.snapshots.files
    planned, head = (
        repository.git.files(tree) if edits else {} for tree in (plan.tree, plan.parent)
    )
    has_stashed = (repository.git.resolve("refs/stash") or "") != plan.stash
    taken, rewritten = {}, []
    for path, (old, new) in edits.items():
        name, blob = repository.name(path), planned.get(path)
        is_users = not repository.is_same(path, old, blob)
        is_reset = any(repository.is_same(path, new, to) for to in (blob, head.get(path)))
        can_put_back = new == _file(now.get(name)) and not (old and old.left_out)
        if is_reset and can_put_back and (is_users or has_stashed):
            taken[name] = old
        elif is_users and old:
            rewritten.append(name)
    return taken, rewritten


def with_staged(repository: UserRepository, plan: Plan, tree: str, work: str) -> Plan:
    """The plan with what hooks changed and staged in `tree`, without any of the user's work."""
    edits, now = _edits_by(repository, plan, work), repository.snapshots.files
    own, staged = (
        repository.git.changes(plan.parent, plan.tree),
        repository.git.files(plan.new_index),
    )
    committed, restaged = {}, {}
    for path, (planned, new) in repository.git.changes(plan.tree, tree).items():
        before = edits[path].old if path in edits else _file(now.get(repository.name(path)))
        if path in own:
            is_wanted = path in edits or new != own[path].old  # a stash may have unstaged it
        else:
            is_wanted = path in edits and repository.is_same(path, before, planned)
        if is_wanted:
            with suppress(Conflict):
                merged = repository.merged(planned, repository.blob(path, before), new)
                restaged[path] = repository.merged(staged.get(path), planned, merged)
                committed[path] = merged
    tree, index = (
        repository.git.tree_with(plan.tree, committed),
        repository.git.tree_with(plan.new_index, restaged),
    )
    is_empty = not repository.git.changes(plan.parent, tree)
    return replace(plan, tree="" if is_empty else tree, new_index=index)


def _edits_by(repository: UserRepository, plan: Plan, work: str) -> dict[str, Edit]:
    later = repository.snapshots.all[plan.count :]
    made = overall(edits_in(each for each in later if each.cause == "run" and work in each.by))
    files = {repository.prefix + name: Edit(*map(_file, edit)) for name, edit in made.items()}
    edits = {path: edit for path, edit in files.items() if edit.old != edit.new}
    tracked = edits.keys() & repository.git.files(plan.tree if edits else "")
    repository.read({path: edits[path].old for path in tracked})
    repository.read({path: edits[path].new for path in tracked})
    return edits


def _changes(snapshots: Snapshots) -> dict[str, list[_Change]]:
    """All that has happened to each file since the run first changed it."""
    found: dict[str, list[_Change]] = {}
    for snapshot in snapshots.all:
        by: _Author = "user" if snapshot.cause == "user" else "run"
        if snapshot.cause == "run" and all(work.endswith(HOOKS) for work in snapshot.by):
            by = "hook"
        for path, edit in snapshot.edits.items():
            if by == "run" or path in found:
                old, new = map(_file, edit)
                if old != new:
                    found.setdefault(path, []).append(_Change(snapshot.number, by, old, new))
    return found


def _file(entry: Entry | None) -> Entry | None:
    """None for a folder or an ignored file, which are never committed."""
    return entry if entry and not entry.is_folder and entry.left_out != IGNORED else None


def _since(changes: list[_Change], start: int) -> list[_Change]:
    return [change for change in changes if change.number >= start]


def _without_round_trips(changes: list[_Change]) -> list[_Change]:
    """Drop any series of edits that returns a file to an earlier state, whoever made them."""
    kept: list[_Change] = []
    for change in changes:
        kept.append(change)
        kept = kept[: next((n for n, each in enumerate(kept) if each.old == change.new), None)]
    return kept


def _joined(changes: list[_Change]) -> list[_Change]:
    joined: list[_Change] = []
    for change in changes:
        is_more = joined and joined[-1].by == change.by
        joined.append(change._replace(old=joined.pop().old) if is_more else change)
    return joined
