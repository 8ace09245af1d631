"""Puts a run's files in place: from a handoff's tar, or from another box's checkpoint."""

from __future__ import annotations

import json
import os
import re
import stat
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from saage.errors import UsageError
from saage.files import remove
from saage.remote.checkpoint_mirror import (
    FILES,
    RUN,
    Manifest,
    is_in_place,
    source_over,
    stays_inside,
)
from saage.remote.host.layout import HostedRun, box_root
from saage.remote.protocol import Connection, Placement, Push
from saage.runs.folder import RunFolder
from saage.workspace.git import UserGit

# The files in which git, and the run's worktrees, keep absolute paths.
_POINTERS = re.compile(
    r".*/\.git|(run/git|.*/\.git)(/.*)?/(gitdir|commondir|alternates|config(\.worktree)?|state)"
)
_RESTORED = "restored.json"


def receive_push(connection: Connection, hosted: HostedRun, push: Push) -> None:
    if hosted.run.ledger.exists():
        raise UsageError(f"the box has a run {hosted.run.id} already; choose another --run-id")
    _make_room(hosted, push.placement)
    connection.send(None)
    with tempfile.TemporaryFile(dir=hosted.path) as pack:
        pack.writelines(connection.receive_stream())
        pack.seek(0)
        with tarfile.open(fileobj=pack) as archive:
            # It comes from the user who owns this account, and links must stay as they are.
            archive.extraction_filter = lambda member, path: member
            members = archive.getmembers()
            archive.extractall(hosted.path, [m for m in members if not m.name.startswith(FILES)])
            if push.placement.repository is not None:
                _check_out(hosted.path / "git", hosted.files / push.placement.repository, push.git)
            now = time.time()
            for member in members:
                if member.name.startswith(FILES):
                    member.mtime = min(member.mtime, now - 1)  # the two clocks may differ
                    if not member.isdir():
                        remove(hosted.path / member.name, must=True)
                    archive.extract(member, hosted.path)
    (hosted.files / push.placement.workspace).mkdir(parents=True, exist_ok=True)
    hosted.save(push.placement)
    connection.send((hosted.path / "job.json").stat().st_mtime_ns)


def _make_room(hosted: HostedRun, placement: Placement) -> None:
    hosted.claim(wait=False)
    hosted.clear()
    hosted.save(placement)


def _check_out(sent: Path, repository: Path, settings: dict[str, str]) -> None:
    repository.mkdir(parents=True)
    git = UserGit(repository, {"GIT_LFS_SKIP_SMUDGE": "1"})
    git("init", "--quiet", *(sent / "format").read_text().split())
    for key, value in settings.items():
        git("config", "--", key, value)
    if (sent / "shallow").exists():
        (sent / "shallow").rename(repository / ".git/shallow")
    if (sent / "bundle").exists():
        heads = git("bundle", "unbundle", sent / "bundle").splitlines()
        refs = (line.split(" ", 1) for line in heads)
        updates = "".join(f"update {ref} {id_}\n" for id_, ref in refs if ref != "HEAD")
        git("update-ref", "--stdin", stdin=updates)
    (sent / "HEAD").replace(repository / ".git/HEAD")
    if (sent / "bundle").exists():
        git("read-tree", "--reset", "-u", "HEAD")
    remove(sent, must=True)


def receive_checkpoint(connection: Connection, hosted: HostedRun, placement: Placement) -> None:
    manifest = connection.receive(Manifest)
    if hosted.placement() and hosted.state().is_busy:
        raise UsageError(f"run {placement.run_id} is still at work on this box")
    _make_room(hosted, placement)
    mirror = hosted.mirror()
    mirror.pull(manifest, source_over(connection))
    (hosted.path / _RESTORED).write_bytes(msgspec.json.encode(manifest))
    hosted.carried.write_text(json.dumps(list(mirror.listing(manifest.checkpoint))))
    RunFolder.create(placement.run_id)
    restore_files(hosted)
    hosted.run.ledger.write_bytes(_relocator(manifest)(mirror.ledger(manifest.checkpoint)))
    mirror.publish(msgspec.structs.replace(manifest, placement_id=placement.placement_id))
    connection.send([])


def restore_files(hosted: HostedRun) -> None:
    """Make each file what it was at the checkpoint that the run came here with, if it did."""
    if not (hosted.path / _RESTORED).exists():
        return
    manifest = msgspec.json.decode((hosted.path / _RESTORED).read_bytes(), type=Manifest)
    mirror, relocate = hosted.mirror(), _relocator(manifest)
    for name, entry in sorted(mirror.listing(manifest.checkpoint).items()):
        if not stays_inside(name):
            raise UsageError(f"the mirror is damaged: it holds the path {name!r}")
        path = hosted.run.path / name[len(RUN) :] if name.startswith(RUN) else hosted.path / name
        if stat.S_ISDIR(entry.mode):
            path.mkdir(entry.mode & 0o777 | 0o700, parents=True, exist_ok=True)
        elif stat.S_ISLNK(entry.mode):
            remove(path, must=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(os.fsdecode(relocate(os.fsencode(entry.link))))
        elif not is_in_place(entry, path):
            remove(path, must=True)
            mirror.write_file(entry, path)
            if _POINTERS.fullmatch(name):
                path.write_bytes(relocate(path.read_bytes()))


def _relocator(manifest: Manifest) -> Callable[[bytes], bytes]:
    """Paths of the old box become this one's: saage's folder anywhere, the home in a value."""
    homes = (manifest.home, os.path.expanduser("~"))
    old, new = (json.dumps(f"{home.rstrip('/')}/", ensure_ascii=False)[:-1] for home in homes)
    moves = {
        f'"{manifest.root}'.encode(): f'"{box_root()}'.encode(),
        manifest.root.encode(): str(box_root()).encode(),
        **({old.encode(): new.encode()} if old != '"/' else {}),
    }
    pattern = re.compile(b"|".join(map(re.escape, moves)))
    return lambda data: pattern.sub(lambda found: moves[found[0]], data)
