"""A three-way merge that touches no folder, and needs no recent git."""

from __future__ import annotations

from pathlib import Path

from saage.workspace.git import LINK, Git, TreeEntry
from saage.workspace.snapshots import Repository
from saage.workspace.walk import folders_above


def merge(repository: Repository, base: str, ours: str, theirs: str) -> tuple[str, list[str]]:
    """A commit on `ours` with what `theirs` changed since `base`, or else the paths in conflict."""
    with repository.git.scratch(repository.folder) as (git, scratch):
        here, there = git.changes(base, ours), git.changes(base, theirs)
        if not here:
            return theirs, []
        files = {path for path, change in here.items() if change.new}
        folders = {folder for path in files for folder in folders_above(path)}
        lines, conflicts = [], []
        for path, (old, new) in there.items():
            if path in here:
                if (own := here[path].new) == new:
                    continue
                if not (new := old and own and new and _merge_file(git, scratch, own, old, new)):
                    conflicts.append(path)
            elif new and (path in folders or not files.isdisjoint(folders_above(path))):
                conflicts.append(path)  # a file on one side, and a folder on the other
            lines.append(
                f"{new.mode} {new.blob}\t{path}" if new else f"0 {'0' * len(base)}\t{path}"
            )
        if conflicts:
            return "", conflicts
        git("read-tree", ours)
        git.feed("update-index", names=lines, by="--index-info")
        return git.commit(git("write-tree"), ours, "The step's changes, merged"), []


def _merge_file(
    git: Git, scratch: Path, ours: TreeEntry, base: TreeEntry, theirs: TreeEntry
) -> TreeEntry | None:
    if LINK in (ours.mode, base.mode, theirs.mode):
        return None
    mode = theirs.mode if ours.mode == base.mode else ours.mode
    if base.blob in (ours.blob, theirs.blob) or ours.blob == theirs.blob:
        return TreeEntry(mode, theirs.blob if ours.blob == base.blob else ours.blob)
    sides = [scratch / entry.blob for entry in (ours, base, theirs)]
    for side in sides:
        side.write_bytes(git.output("cat-file", "blob", side.name))
    code, text, _ = git.attempt("merge-file", "--stdout", *map(str, sides))
    return None if code else TreeEntry(mode, git("hash-object", "-w", "--stdin", stdin=text))
