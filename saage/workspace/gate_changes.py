"""The changes that a gate in a worktree shows. Snapshots have them only after the merge."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from saage.runs.effect_kinds import Kind
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.workspace.git import Git, TreeEntry
from saage.workspace.patch import Read
from saage.workspace.scan import Entry
from saage.workspace.snapshots import Edit

PART = "changes"


class Commits(Struct, frozen=True):
    """In the run's own repository."""

    old: str
    new: str  # the worktree as it was when the gate asked


COMMITS = Kind("commits", Commits)


def commits_at(history: History, step: str) -> Commits | None:
    """None unless the step is a gate in a worktree."""
    found = history.steps[step].effects.get(PART) if step in history.steps else None
    return COMMITS.read(found[1]) if found and found[1].kind == COMMITS else None


def between(
    folder: RunFolder, commits: Commits, options: Sequence[str]
) -> tuple[bytes, dict[str, Edit], Read]:
    """The patch, its edits, and how to read their files."""
    own = folder.path / "git"
    git = Git(own).on(own, own)

    def entry(found: TreeEntry | None) -> Entry | None:
        return found and Entry(int(found.mode, 8), found.blob)

    changes = git.changes(commits.old, commits.new)
    edits = {path: Edit(entry(old), entry(new)) for path, (old, new) in changes.items()}
    text = git.output("diff-tree", "-r", "--no-renames", *options, commits.old, commits.new)
    return text, edits, lambda entry: git.output("cat-file", "blob", entry.digest)
