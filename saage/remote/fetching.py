"""Brings a run's results here: its mirror, then artifacts, changed files and commits."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from saage.errors import UsageError
from saage.remote.bundling import maybe, refs_of
from saage.remote.files import GitError, git, write_whole
from saage.remote.handed import HandedRun
from saage.remote.messages import Fetch
from saage.remote.mirror import (
    FILES,
    RUN,
    Entry,
    Listing,
    Manifest,
    Mirror,
    files_under,
    is_in_place,
    source_over,
)
from saage.remote.wire import Say, Unreachable, Wire

_GIT_PARTS = ("objects/", "refs/", "packed-refs", "HEAD", "shallow")


@dataclass
class Fetched:
    dest: Path
    artifacts: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)  # the user's own files were in the way
    refs: list[str] = field(default_factory=list)  # made in the user's repository
    has_bundle: bool = False
    left_out: tuple[str, ...] = ()


def pull(run: HandedRun, wire: Wire, mirror: Mirror) -> Manifest:
    wire.send(Fetch(run.job))
    manifest = wire.receive(Manifest)
    mirror.pull(manifest, source_over(wire))
    mirror.publish(manifest)
    wire.send([])
    wire.receive(object)
    mirror.prune()
    run.show(mirror, manifest)
    return manifest


def fetch(run: HandedRun, dest: str | None, say: Say) -> Fetched:
    try:
        with run.mirror() as mirror:
            try:
                with run.connect(say) as wire:
                    manifest: Manifest | None = pull(run, wire, mirror)
                    run.look(wire)
            except Unreachable as error:
                if (manifest := run.recover(mirror, say, whole=True)) is None:
                    raise
                say(f"{error}\nreading the mirror instead")
            assert manifest is not None
            folder = Path(os.path.expanduser(dest)) if dest else Path("results", run.id)
            return _unpack(run, mirror, manifest, folder, say)
    except OSError as error:
        raise UsageError(f"cannot write the results: {error}") from None


def _unpack(run: HandedRun, mirror: Mirror, manifest: Manifest, dest: Path, say: Say) -> Fetched:
    from saage.harness.protect.globs import Globs

    if not dest.exists():
        dest.mkdir(parents=True)
        (dest / ".gitignore").write_text("*\n")  # results must not make the next handoff dirty
    snapshot, fetched = manifest.latest, Fetched(dest, left_out=manifest.latest.left_out)
    listing, globs = mirror.listing(snapshot), Globs(run.job.artifacts)
    ledger = Entry(0o600, snapshot.ledger_size, int(snapshot.at) * 10**9, snapshot.ledger)
    wanted = {"ledger.jsonl": ledger}
    for name, entry in sorted(files_under(listing, f"{FILES}{run.job.workspace}/").items()):
        if ".git" in name.lower().split("/"):
            continue
        if globs.match(name) and name not in ("ledger.jsonl", "commits.bundle"):
            fetched.artifacts.append(name)
            wanted[name] = entry
        elif entry.mtime_ns > run.handoff.arrived_ns:
            fetched.changed.append(name)
            wanted[f"changed/{name}"] = entry
    fetched.spared = _write(run, mirror, wanted, dest.resolve())
    _bring_commits(run, mirror, listing, fetched, say)
    return fetched


def _write(run: HandedRun, mirror: Mirror, wanted: Listing, dest: Path) -> list[str]:
    """A file is replaced only if it is just as an earlier fetch left it. Returns the others."""
    record, written, spared = run.folder.remote / "fetched.json", {}, []
    with suppress(FileNotFoundError):
        written = json.loads(record.read_bytes())
    try:
        for name, entry in wanted.items():
            path = dest / name
            if not is_in_place(entry, path):
                earlier = Entry(0, *written.get(str(path), (-1,)))
                if os.path.lexists(path) and not is_in_place(earlier, path):
                    spared.append(name)
                    continue
                mirror.write_file(entry, path)
            written[str(path)] = (entry.size, entry.mtime_ns)
    finally:
        write_whole(record, json.dumps(written).encode())
    return spared


def _bring_commits(
    run: HandedRun, mirror: Mirror, listing: Listing, fetched: Fetched, say: Say
) -> None:
    handoff = run.handoff
    # A climb in a workspace that is no repository keeps its commits in the run's own.
    root = f"{FILES}{run.job.repository}/.git/" if run.job.repository else f"{RUN}git/"
    if not (files := files_under(listing, root)):
        return
    with tempfile.TemporaryDirectory(prefix="saage-") as folder:
        scratch = Path(folder)
        # Only objects and refs: the box's git settings and hooks must not run here.
        is_sha256 = len(handoff.sent_head or "") == 64
        git(scratch, "init", "-q", "--bare", "--template=", *["--object-format=sha256"] * is_sha256)
        for name, entry in files.items():
            if name.startswith(_GIT_PARTS) and not name.startswith("objects/info/"):
                mirror.write_file(entry, scratch / name)
        if not (results := _result_refs(run, scratch)):
            return
        for ref, commit in results.items():
            git(scratch, "update-ref", ref, commit)
        bundle = (fetched.dest / "commits.bundle").absolute()
        known = "".join(f"^{commit}\n" for commit in set(handoff.refs.values()))
        revisions = "".join(f"{ref}\n" for ref in results) + known
        git(scratch, "bundle", "create", bundle, "--ignore-missing", "--stdin", stdin=revisions)
    fetched.has_bundle = True
    if handoff.repository is not None:
        _take_in(Path(handoff.repository), bundle, results, fetched, say)


def _result_refs(run: HandedRun, scratch: Path) -> dict[str, str]:
    """What the run committed, under names that cannot disturb the user's own branches."""
    from saage.engine.worktrees.publishing import valid_ref

    own, handoff = valid_ref(f"refs/heads/saage/{run.id}"), run.handoff
    sent = {handoff.sent_head, *handoff.refs.values()}
    known = "".join(f"^{commit}\n" for commit in sent if commit)

    def is_new(commit: str) -> bool:
        query = ("rev-list", "--max-count=1", "--ignore-missing", "--stdin")
        return commit not in sent and bool(git(scratch, *query, stdin=f"{commit}\n{known}"))

    refs = refs_of(scratch, "refs/heads", "refs/saage")
    results = {ref: it for ref, it in refs.items() if is_new(it)}
    named = {r: it for r, it in results.items() if r == own or r.startswith("refs/saage/")}
    head = maybe(scratch, "rev-parse", "--verify", "--quiet", "HEAD")
    if head and head not in named.values() and is_new(head):
        named[f"{own}-head" if own in named else own] = head
    for ref, commit in results.items():
        if commit not in named.values():
            named[f"{own}-{ref.removeprefix('refs/heads/')}"] = commit
    return named


def _take_in(top: Path, bundle: Path, refs: dict[str, str], fetched: Fetched, say: Say) -> None:
    for ref in refs:
        try:  # never forced, so commits that the user has added to the branch stay
            git(
                top,
                "fetch",
                "--quiet",
                "--no-tags",
                "--no-recurse-submodules",
                bundle,
                f"{ref}:{ref}",
            )
            fetched.refs.append(ref.removeprefix("refs/heads/"))
        except GitError:
            say(f"warning: {ref} in {top} has moved or is checked out; its commits are in {bundle}")
