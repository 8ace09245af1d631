"""Brings a run's results here: its mirror, then artifacts, changed and kept files, and commits."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.checkpoint_mirror import (
    FILES,
    FileEntry,
    Listing,
    Manifest,
    Mirror,
    files_under,
    is_in_place,
    source_over,
)
from saage.remote.climbs import experiments_of, history_at, kept_files
from saage.remote.commits import bring_commits, bring_experiments
from saage.remote.protocol import Connection, Fetch, RunState, Say, Unreachable
from saage.remote.remote_run import RemoteRun
from saage.runs.history import History
from saage.runs.result import RunResult
from saage.values import plain


@dataclass
class Fetched:
    dest: Path
    artifacts: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # of a climb's best, by their paths in `dest`
    experiments: Path | None = None  # the repository that has each one's commit
    spared: list[str] = field(default_factory=list)  # the user's own files were in the way
    refs: list[str] | None = None  # made in the user's repository; None if there are no commits
    unsaved: tuple[str, ...] = ()  # the run made them, and they were too large to come
    state: RunState | None = None  # None if the box did not answer


def pull(
    run: RemoteRun,
    connection: Connection,
    mirror: Mirror,
    *,
    whole: bool = False,
    catch_up: bool = False,
) -> Manifest:
    environment = run.handoff.needs.environment(insist=False)
    manifest = connection.ask(Fetch(run.placement, environment, whole, catch_up), Manifest)
    mirror.pull(manifest, source_over(connection))
    mirror.publish(manifest)
    connection.call([])
    mirror.prune()
    run.copy_from(mirror, manifest)
    return manifest


def fetch_results(run: RemoteRun, dest: str | None, say: Say, *, whole: bool = False) -> Fetched:
    state = None
    try:
        with run.mirror() as mirror:
            try:
                with run.connect(say) as connection:
                    manifest: Manifest | None = pull(run, connection, mirror, whole=whole)
                    state = run.sync(connection)
            except Unreachable as error:
                if (manifest := run.recover(mirror, say, only=None)) is None:
                    raise
                say(f"{error}\nreading the mirror instead")
            assert manifest is not None
            folder = Path(os.path.expanduser(dest)) if dest else Path("results", run.id)
            return replace(_unpack(run, mirror, manifest, folder, say), state=state)
    except OSError as error:
        raise UsageError(f"cannot write the results: {error}") from None


def _unpack(run: RemoteRun, mirror: Mirror, manifest: Manifest, dest: Path, say: Say) -> Fetched:
    from saage.workspace.protect import Globs

    if not dest.exists():
        dest.mkdir(parents=True)
        (dest / ".gitignore").write_text("*\n")  # results must not make the next handoff dirty
    snapshot, fetched = manifest.latest, Fetched(dest, unsaved=manifest.latest.unsaved)
    listing, globs = mirror.listing(snapshot), Globs(run.placement.artifacts)
    ledger = FileEntry(0o600, snapshot.ledger_size, int(snapshot.at) * 10**9, snapshot.ledger)
    wanted = {"ledger.jsonl": ledger}
    if outputs := _outputs(run):
        wanted["outputs.json"] = ledger._replace(size=len(outputs), chunks=[mirror.put(outputs)])
    for name, entry in sorted(files_under(listing, f"{FILES}{run.placement.workspace}/").items()):
        if _is_gits(name):
            continue
        if globs.match(name) and name not in ("ledger.jsonl", "commits.bundle"):
            fetched.artifacts.append(name)
            wanted[name] = entry
        elif entry.mtime_ns > run.handoff.arrived_ns:
            fetched.changed.append(name)
            wanted[f"changed/{name}"] = entry
    history = history_at(run.folder, snapshot)
    experiments = experiments_of(run.folder, history)
    for folder, files in kept_files(history, experiments, listing):
        kept = {f"kept/{folder}/{name}": files[name] for name in files if not _is_gits(name)}
        fetched.kept += kept
        wanted |= kept
    fetched.spared = _write(run, mirror, wanted, dest.resolve())
    fetched.refs = bring_commits(run, mirror, listing, dest.absolute() / "commits.bundle", say)
    if experiments:
        fetched.experiments = bring_experiments(run, mirror, listing)
    return fetched


def _is_gits(name: str) -> bool:
    return ".git" in name.lower().split("/")


def _outputs(run: RemoteRun) -> bytes:
    outputs = RunResult.of(History.read(run.folder)).outputs if run.folder.ledger.exists() else None
    return msgspec.json.format(msgspec.json.encode(plain(outputs))) + b"\n" if outputs else b""


def _write(run: RemoteRun, mirror: Mirror, wanted: Listing, dest: Path) -> list[str]:
    """A file is replaced only if it is just as an earlier fetch left it. Returns the others."""
    record, written, spared = run.folder.remote / "fetched.json", {}, []
    with suppress(FileNotFoundError):
        written = json.loads(record.read_bytes())
    try:
        for name, entry in wanted.items():
            path = dest / name
            if not is_in_place(entry, path):
                earlier = FileEntry(0, *written.get(str(path), (-1,)))
                if os.path.lexists(path) and not is_in_place(earlier, path):
                    spared.append(name)
                    continue
                mirror.write_file(entry, path)
            written[str(path)] = (entry.size, entry.mtime_ns)
    finally:
        write_whole(record, json.dumps(written).encode())
    return spared
