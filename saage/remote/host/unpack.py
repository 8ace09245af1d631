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
    SNAPSHOT_CONTENTS,
    SNAPSHOT_LOG,
    Manifest,
    is_in_place,
    source_over,
    stays_inside,
)
from saage.remote.host.layout import HostedRun, box_root
from saage.remote.protocol import Connection, Placement, Push, Restore
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.workspace.git import UserGit
from saage.workspace.snapshots import Snapshots
from saage.workspace.tracker import snapshots_of

# The files in which git, and the run's worktrees, keep absolute paths.
_POINTERS = re.compile(
    r".*/\.git|(run/git|.*/\.git)(/.*)?/(gitdir|commondir|alternates|config(\.worktree)?|state)"
)
_RESTORED = "restored.json"


def receive_push(connection: Connection, hosted: HostedRun, push: Push) -> None:
    if hosted.run.ledger.exists():
        raise UsageError(f"the machine has a run {hosted.run.id} already; choose another --run-id")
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


def receive_checkpoint(connection: Connection, hosted: HostedRun, restore: Restore) -> None:
    os.environ.update(restore.environment)
    placement, manifest = restore.placement, connection.receive(Manifest)
    if hosted.placement() and hosted.state().is_busy:
        raise UsageError(f"run {placement.run_id} is still running on this machine")
    _make_room(hosted, placement)
    mirror = hosted.mirror()
    mirror.pull(manifest, source_over(connection))
    (hosted.path / _RESTORED).write_bytes(msgspec.json.encode(manifest))
    hosted.carried.write_text(json.dumps(list(mirror.listing(manifest.checkpoint))))
    RunFolder.create(placement.run_id)
    restore_files(hosted, with_snapshots=True)
    hosted.run.ledger.write_bytes(_relocator(manifest)(mirror.ledger(manifest.checkpoint)))
    if hosted.run.snapshots.exists():
        history = History.read(hosted.run)
        if not (snapshots := snapshots_of(hosted.run, history)).unwritten:
            _record_moved_links(snapshots, _relocator(manifest), history.lines)
            _record_last_work(snapshots, history.lines)
    mirror.publish(msgspec.structs.replace(manifest, placement_id=placement.placement_id))
    connection.send([])


def _record_moved_links(
    snapshots: Snapshots, relocate: Callable[[bytes], bytes], line: int
) -> None:
    """Record a link that was repointed for this machine as its step's change, not the user's."""
    undone = snapshots.undone()
    standing = (each for each in snapshots.made_by() if each.number not in undone)
    makers = {path: each for each in standing for path in each.edits}
    for path, maker in makers.items():
        link = snapshots.files.get(path)
        if link and stat.S_ISLNK(link.mode) and link.digest and link == maker.edits[path].new:
            moved = link._replace(digest=snapshots.store(relocate(snapshots.read(link))))
            snapshots.add("run", maker.by, line, {path: moved} if moved != link else {})


def _record_last_work(snapshots: Snapshots, line: int) -> None:
    """Record changes made after the last snapshot. File times cannot reveal them here."""
    works, scanner = dict(snapshots.at_work), snapshots.scanner
    if None in works.values() and not snapshots.too_large:
        changed = scanner.scan(limited=False)
    else:
        changed = scanner.look(path for only in works.values() for path in only or ())
    # The move leaves some ignored files behind, and gives ignored folders new times.
    moved = {
        path: new
        for path, new in changed.items()
        if (old := snapshots.files.get(path)) and old.left_out and (new is None or new.is_folder)
    }
    snapshots.add("user", (), line, moved)
    snapshots.add("run", works, line, {p: new for p, new in changed.items() if p not in moved})
    for work in works:
        snapshots.end(work)


def restore_files(hosted: HostedRun, *, with_snapshots: bool = False) -> None:
    """Make each file what it was at the checkpoint that the run came here with, if it did."""
    if not (hosted.path / _RESTORED).exists():
        return
    manifest = msgspec.json.decode((hosted.path / _RESTORED).read_bytes(), type=Manifest)
    mirror, relocate = hosted.mirror(), _relocator(manifest)
    for name, entry in sorted(mirror.listing(manifest.checkpoint).items()):
        if not stays_inside(name):
            raise UsageError(f"the mirror is damaged: it contains the path {name!r}")
        if name in (SNAPSHOT_LOG, SNAPSHOT_CONTENTS) and not with_snapshots:
            continue  # they have grown since it came
        path = hosted.path_of(name)
        if stat.S_ISDIR(entry.mode):
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(stat.S_IMODE(entry.mode) | 0o700)  # whatever this box's umask is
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
