"""Recorded edits as a patch, which git formats."""

from __future__ import annotations

import json
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from saage.workspace.git import LINK, Git
from saage.workspace.restore import Conflict, with_edit
from saage.workspace.scan import Entry
from saage.workspace.snapshots import Edit, Snapshots

Read = Callable[[Entry], bytes]

_MOST_NOTES = 50


def net_edits(snapshots: Snapshots, edits: Mapping[str, Sequence[Edit]]) -> list[dict[str, Edit]]:
    """The edits as layers of patches, without what others changed in between.

    There is one layer, unless those other changes conflict with the edits.
    """
    layers: list[dict[str, Edit]] = [{}]
    for path, made in edits.items():
        joined = [made[-1]]
        for old, new in reversed(made[:-1]):
            try:
                first = with_edit(snapshots, joined[0].old, Edit(new, old))
                joined[0] = Edit(first, joined[0].new)
            except Conflict:
                joined.insert(0, Edit(old, new))
        for number, edit in enumerate(joined):
            if number == len(layers):
                layers.append({})
            layers[number][path] = edit
    return layers


def patch(
    edits: Mapping[str, Edit], read_old: Read, read_new: Read, options: Sequence[str]
) -> bytes:
    """`options` go to `git diff`. Changes that a patch cannot express come first, as comments."""
    notes = list(_notes(edits))
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES:,} more like these"]
    text = "".join(f"# {note}\n" for note in notes).encode()
    shown = {path: edit for path, edit in edits.items() if not edit.left_out}
    if not any(entry and not entry.is_folder for edit in shown.values() for entry in edit):
        return text
    with tempfile.TemporaryDirectory(prefix="saage-") as folder:
        # The user's settings could change the format, or name a program to run.
        plain = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        git = Git(Path(folder), plain).on(Path(folder), Path(folder, ".git"))
        git("init", "--quiet", "--template=")
        old = _commit("old", {path: edit.old for path, edit in shown.items()}, read_old)
        new = _commit("new", {path: edit.new for path, edit in shown.items()}, read_new)
        unpacked = ("-c", "core.compression=0", "fast-import", "--depth=0")  # it is read only once
        git(*unpacked, "--quiet", stdin=b"".join((*old, *new)))
        return text + git.output("diff-tree", "-r", "--no-renames", *options, "old", "new")


def _commit(branch: str, files: Mapping[str, Entry | None], read: Read) -> Iterator[bytes]:
    """In the format of `git fast-import`."""
    yield f"commit refs/heads/{branch}\ncommitter saage <> 0 +0000\ndata 0\n".encode()
    for path, entry in files.items():
        if entry and not entry.is_folder:
            name, data = "".join(f"\\{byte:03o}" for byte in os.fsencode(path)), read(entry)
            yield f'M {git_mode(entry)} inline "{name}"\ndata {len(data)}\n'.encode() + data + b"\n"


def git_mode(entry: Entry) -> str:
    if stat.S_ISLNK(entry.mode):
        return LINK
    return "100755" if entry.mode & stat.S_IXUSR else "100644"


def _notes(edits: Mapping[str, Edit]) -> Iterator[str]:
    parents = {path.rpartition("/")[0] for path in edits}
    for path, edit in edits.items():
        old, new = edit
        is_folder = all(entry.is_folder for entry in edit if entry)
        name = f"{path}/" if is_folder else path
        name = name if name.isprintable() else json.dumps(name)
        if is_folder and path in parents and not (old and new and old.mode != new.mode):
            continue  # its files are listed instead
        if reason := edit.left_out:
            yield f"{name} was {edit.word}, but is {reason}, so it is not in this patch"
        elif old and new and stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode):
            if old.mode != new.mode and (is_folder or git_mode(old) == git_mode(new)):
                modes = f"{stat.S_IMODE(old.mode):o} to {stat.S_IMODE(new.mode):o}"
                yield f"the mode of {name} was changed from {modes}"
        elif is_folder:
            yield f"the empty folder {name} was {edit.word}"
