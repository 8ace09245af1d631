"""What needs no sshd: bad input, packing, and the mirror."""

import asyncio
import io
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.trees import tree

from saage import api
from saage.config import credentials_path
from saage.engine.local_runs import run_flow
from saage.engine.options import Start
from saage.engine.run_context import Hooks
from saage.errors import UsageError
from saage.remote.checkpoint_mirror import FileEntry, Manifest, Mirror, files_under
from saage.remote.git_bundle import Repository
from saage.remote.host import checkpoints
from saage.remote.host.layout import HostedRun, box_root
from saage.remote.host.scanner import Scanner
from saage.remote.host.unpack import _check_out, receive_checkpoint
from saage.remote.protocol import Connection, Placement, Restore, Unreachable
from saage.remote.remote_run import RemoteRun
from saage.remote.ssh import probe
from saage.remote.targets import Target
from saage.runs.folder import RunFolder
from saage.runs.records import Effect, StepFinished
from saage.workspace.git import UserGit
from saage.workspace.scan import Entry
from saage.workspace.snapshots import Snapshots

PLACEMENT = Placement("r", "stint", "w", None, artifacts=("*.pt",))
FLOW = "workflow: [{id: a, type: command, run: 'true'}]"


@pytest.fixture
def hosted():
    hosted = HostedRun("r")
    (hosted.files / "w").mkdir(parents=True)
    hosted.run.path.mkdir(parents=True)
    return hosted


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["x", "--host=-oProxyCommand=x"], "not a host name"),
        (["x", "--host", "h", "--user=-x"], "not a user name"),
        (["x", "--host", "h;x"], "not a host name"),
        (["../x", "--host", "h"], "target name"),
        (["x", "--host", "h", "--key", "absent"], "there is no file"),
        (["x", "--host", "h", "--hourly-usd", "nan"], "0 or more"),
    ],
)
def test_a_bad_target_is_refused(project, client, flags, why):
    assert why in project.saage("remote", "add-target", *flags, code=2).stderr
    assert project.saage("remote", "list", "--json").json == []


@pytest.mark.parametrize(
    ("flow", "flags", "credentials", "why"),
    [
        ("workflow: [{id: a, type: comand}]", [], "", "did you mean 'command'"),
        (FLOW, ["--target", "bx"], "", "did you mean 'box'"),
        (FLOW, ["--set", "typo=1"], "", "never mentions 'typo'"),
        (FLOW, ["--env", "no value"], "", "write NAME=value"),
        (FLOW, ["--terminate"], "", "not made by `saage remote spawn`"),
        (FLOW, ["--include", "absent"], "", "there is no"),
        (FLOW, ["--workspace", "~"], "", "would send all of"),
        (FLOW, [], '[storage]\nbuckett = "b"', "did you mean 'bucket'"),
        (FLOW, [], '[storage]\nbucket = "b"', "lacks access_key, secret_key"),
        (f"secrets: [NOT_SET]\n{FLOW}", [], "", "not set: NOT_SET"),
        (f"artifacts: [../x]\n{FLOW}", [], "", "outside the workspace"),
        (f"secrets: [GIVEN]\n{FLOW}", ["--env", "GIVEN=1"], "", "no connection to box"),
    ],
)
def test_a_handoff_is_checked_before_the_box_is_asked(
    project, client, flow, flags, credentials, why
):
    added = project.saage("remote", "add-target", "box", "--host", "me@down", code=0)
    assert "cannot take a run yet" in added.stderr
    credentials_path().touch(0o600)
    credentials_path().write_text(credentials)
    command = ("remote", "handoff", "flow.yaml", "--target", "box", *flags)
    assert why in project.flow(flow).saage(*command, code=2).stderr
    assert not list(project.run_folder().parent.glob("*"))


def test_a_login_that_hangs_is_given_up(client):
    (client.bin / "ssh").write_text("#!/bin/sh\nexec sleep 600\n")
    with pytest.raises(Unreachable, match="the login took over"):
        probe(Target("a", "a"), patience=0.1)


@pytest.mark.parametrize("reply", [b"Welcome to the box", b"v\0\0\0\1{", b"v\0\0\0\2[]"])
def test_a_garbled_reply_is_named(reply):
    with pytest.raises(Unreachable, match="garbles"):
        Connection(io.BytesIO(reply), io.BytesIO()).receive(int)


def test_a_local_run_loads_nothing_remote(project):
    script = (
        "import sys\nfrom saage.cli import cli\n"
        "for line in ('run flow.yaml', 'runs', 'report', 'logs'):\n"
        "    try: cli(line.split())\n    except SystemExit as end: assert not end.code\n"
        "assert not [name for name in sys.modules if name.startswith('saage') and 'remote' in name]"
    )
    project.flow(FLOW)
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def git(folder, *args):
    return UserGit(folder)(*args)


@pytest.mark.parametrize("state", ["shallow", "detached", "unborn", "linked"])
def test_any_checkout_arrives_as_it_is(tmp_path, state):
    identity = ("-c", "user.name=T", "-c", "user.email=t@example.org")
    git(tmp_path, "init", "-q", top := tmp_path / "first")
    for number in () if state == "unborn" else "12":
        (top / "file").write_text(number)
        git(top, "add", "file")
        git(top, *identity, "commit", "-qm", number)
    if state == "shallow":
        git(tmp_path, "clone", "-q", "--depth=1", top.as_uri(), top := tmp_path / "second")
    elif state == "linked":
        git(tmp_path / "first", "worktree", "add", "-q", top := tmp_path / "second")
    elif state == "detached":
        git(top, "checkout", "-q", "--detach")
    (top / "file").write_text("edited")
    if state == "unborn":
        git(top, "add", "file")  # what is untracked travels beside the bundle
    (top / ".env").write_text("a secret")
    (sent := tmp_path / "scratch/git").mkdir(parents=True)
    repository = Repository.holding(top / "not yet made")
    assert set(repository.pack(sent, "commit")) == {".env", "file"}
    _check_out(sent, tmp_path / "box", repository.settings)
    assert (tmp_path / "box/file").read_text() == "edited"
    assert not (tmp_path / "box/.env").exists()
    assert git(tmp_path / "box", "status", "--porcelain") == ""
    assert git(tmp_path / "box", "branch", "--show-current") == git(top, "branch", "--show-current")
    git(tmp_path / "box", "fsck")


@settings(max_examples=15)
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["a", "b", "é \n", "\udcff"]), st.binary(max_size=2)),
        min_size=1,
        max_size=3,
    )
)
def test_a_copy_of_the_mirror_is_the_files_as_they_were(hosted, states):
    scanner = Scanner(hosted, PLACEMENT)
    with tempfile.TemporaryDirectory() as folder:
        here, there = Mirror(Path(folder)), hosted.mirror()
        for files in states:
            for old in (hosted.files / "w").iterdir():
                if old.name not in files:
                    old.unlink()
            for name, data in files.items():
                (hosted.files / "w" / name).write_bytes(data)
            with hosted.run.ledger.open("ab") as ledger:
                ledger.write(b"whole" * 9000 + b"\ntorn")
            manifest = Manifest("s", "", "", scanner.snapshot())
            here.pull(manifest, lambda digests: map(there.get, digests))
            here.publish(manifest)
            here.prune()
            listed = files_under(here.listing(manifest.latest), "files/w/")
            assert {n: b"".join(map(here.get, e.chunks)) for n, e in listed.items()} == files
            assert here.ledger(manifest.latest) + b"torn" == hosted.run.ledger.read_bytes()
    scanner.close()


def test_only_changed_parts_are_copied(hosted, tmp_path):
    (hosted.files / "w/.gitignore").write_text("out/\n")
    (hosted.files / "w/out").mkdir()
    with (hosted.files / "w/out/data").open("wb") as sparse:
        sparse.truncate(200_000_000)
    (hosted.files / "w/out/model.pt").write_bytes(os.urandom(9_000_000))
    hosted.run.ledger.write_bytes(os.urandom(1_000_000) + b"\n")
    scanner, here, there = Scanner(hosted, PLACEMENT), Mirror(tmp_path), hosted.mirror()

    def copied():
        manifest = Manifest("s", "", "", scanner.snapshot())
        assert manifest.latest.left_out == ("out",)
        return here.pull(manifest, lambda digests: map(there.get, digests))

    assert 10_000_000 < copied() < 10_100_000
    for path in (hosted.files / "w/out/model.pt", hosted.run.ledger):
        with path.open("ab") as file:
            file.write(b"more\n")
    assert copied() < 1_000_000
    scanner.close()


def test_snapshots_are_copied_as_they_grow_and_without_what_a_crash_tore(hosted, tmp_path):
    hosted.run.ledger.touch()
    scanner, here, there = Scanner(hosted, PLACEMENT), Mirror(tmp_path), hosted.mirror()
    chance = random.Random(0)
    for size in (5_000_000, 0, 1_200_000, 10):
        snapshots = Snapshots(hosted.run.snapshots, tmp_path)
        entry = Entry(0o100644, snapshots.store(chance.randbytes(size)))
        snapshots.add("run", ["a"], 0, {"file": entry})
        whole = {file.name: file.read_bytes() for file in hosted.run.snapshots.iterdir()}
        for name, torn in (("contents", b"x" * 2_000_000), ("log.jsonl", b'{"begun\0\0\n{"')):
            (hosted.run.snapshots / name).write_bytes(whole[name] + torn)
        manifest = Manifest("s", "", "", scanner.snapshot())
        assert here.pull(manifest, lambda digests: map(there.get, digests)) < size + 1_100_000
        listed = files_under(here.listing(manifest.latest), "run/snapshots/")
        assert {n: b"".join(map(here.get, e.chunks)) for n, e in listed.items()} == whole
    scanner.close()


def test_a_run_can_be_undone_whichever_checkpoint_it_moved_with(hosted, tmp_path, monkeypatch):
    workspace, source = hosted.files / "w", hosted.mirror()
    (workspace / "kept").write_text("mine\n")
    (workspace / "doomed").touch()
    runs = ["echo 1 >> kept; rm doomed", 'mkdir -m 777 new; ln -s "$PWD/kept" new/link']
    steps = [{"id": f"s{n}", "type": "command", "run": run} for n, run in enumerate(runs)]
    before, scanner, manifests = tree(workspace), Scanner(hosted, PLACEMENT), []

    def take(record):  # also between a command's result and its snapshot
        if isinstance(record, (Effect, StepFinished)) and record.path:
            manifests.append(Manifest("s", str(box_root()), "/", scanner.snapshot()))

    start = Start({"snapshots": True, "workflow": steps}, workspace=workspace, run_id="r")
    asyncio.run(run_flow(start, Hooks(on_event=take)))
    scanner.close()
    assert len(manifests) == 4
    for number, manifest in enumerate(manifests):
        monkeypatch.setenv("SAAGE_HOME", str(tmp_path / f"box{number}/home"))
        sender = Connection(None, sent := io.BytesIO())  # in the order that the box will ask
        sender.send(manifest)
        shards = set(manifest.checkpoint.shards)
        for digest in (*sorted(shards), *sorted(source.needed(manifest) - shards)):
            sender.send_bytes(source.get(digest))
        connection = Connection(io.BytesIO(sent.getvalue()), io.BytesIO())
        receive_checkpoint(connection, moved := HostedRun("r"), Restore(PLACEMENT, {}))
        moved.release()
        assert api.diff_run("r", "s0").files == {"doomed": "deleted", "kept": "changed"}
        api.undo_run("r")
        assert tree(moved.files / "w") == before


def test_a_damaged_mirror_is_refused(tmp_path):
    there = Mirror(tmp_path / "there")
    listing = {
        f"files/{name}": FileEntry(0o100644) for name in ("../up", "/root", "a/../../up", "fine")
    }
    assert list(files_under(listing, "files/")) == ["fine"]
    manifest = Manifest("s", "", "", checkpoints.Snapshot(0, (), 0, there.put_listing(listing)))
    with pytest.raises(UsageError, match="damaged"):
        Mirror(tmp_path / "here").pull(manifest, lambda digests: [b"other"])


def test_stored_files_keep_their_keys(tmp_path):
    (folder := RunFolder.create("r")).remote.mkdir()
    stored = {"run_id": "r", "stint": "ab", "workspace": "w", "repository": None}
    handoff = {"job": stored, "target": "a", "needs": {}, "at": 1.0}
    (folder.remote / "handoff.json").write_text(json.dumps(handoff))
    assert RemoteRun(folder).placement.placement_id == "ab"
    checkpoint = {"at": 1.0, "ledger": [], "ledger_size": 0, "shards": []}
    manifest = {"stint": "ab", "root": "/r", "home": "/h", "checkpoint": checkpoint}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert Mirror(tmp_path).manifest().placement_id == "ab"


def test_branches_that_always_overlap_still_get_consistent_checkpoints(hosted, monkeypatch):
    monkeypatch.setattr(checkpoints, "_OVERDUE_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_HOLD_SHARE", 1000)
    run = "echo > {{ item }}.begun; sleep 0.0{{ item }}; echo > {{ item }}.done"
    body = {"id": "item", "type": "command", "run": run}
    each = {"id": "each", "type": "for_each", "over": "range(1, 9) | list", "max_concurrency": 3}
    taker, counts = [], set()

    def check():
        mirror = hosted.mirror()
        snapshot = mirror.manifest().checkpoint
        records = map(json.loads, mirror.ledger(snapshot).splitlines())
        done = sum(record["t"] == "effect" and record["kind"] == "command" for record in records)
        counts.add((done, len(files_under(mirror.listing(snapshot), "files/w/")) / 2))

    flow = {"workflow": [each | {"body": body}]}
    hooks = Hooks(
        on_open=lambda history: taker.append(
            checkpoints.Checkpoints(hosted, PLACEMENT, history, check)
        ),
        on_event=lambda record: taker[0].after(record),
        hold=lambda: taker[0].hold(),
    )
    work = run_flow(Start(flow, workspace=hosted.files / "w", run_id="r"), hooks)
    assert asyncio.run(work).status == "completed"
    taker[0].close()
    assert all(done == files for done, files in counts)
    assert counts > {(0, 0), (8, 8)}
