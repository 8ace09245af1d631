"""A run's whole life on one box."""

import json
import os

import psutil
from support.marks import slow
from support.project import finish, wait_until
from support.sshd import free_port
from support.standin import Say, StandIn, call

from saage.config import saage_home
from saage.remote.remote_run import RemoteRun
from saage.workspace.snapshots import Snapshots

KEY, TOKEN, HOOK = "made-up-provider-key", "made-up-flow-token", "made-up-hook"


def holds(folder, *secrets):
    files = [p for p in folder.rglob("*") if p.is_file() and "code" not in p.parts]
    return [p for p in files if any(secret.encode() in p.read_bytes() for secret in secrets)]


def test_a_flow_needs_no_edits(laptop, home, tmp_path):
    box = laptop.box(has_saage=False)
    laptop.write(home / ".claude/skills/shelved/SKILL.md", "Answer.")
    laptop.write(home / ".claude/skills/shelved/notes.txt", "from the shelf")
    laptop.write(tmp_path / "far away/schema.json", '{"type": "object"}')
    laptop.write(
        home / ".saage/flows/named/flow.yaml",
        "workflow: [{id: s, type: command, run: 'sh {{ flow_dir }}/own.sh'}]",
    )
    laptop.write(home / ".saage/flows/named/own.sh", "echo sub > sub.txt")
    laptop.write("helper é.sh", '#!/bin/sh\nprintf %s "$1" > given.txt').chmod(0o755)
    laptop.write(tmp_path / "text", "@it's $(not) `run`\n")
    for name in (".env", ".gitignore", "big/data", "wanted/data"):
        laptop.write(name, "big\nwanted\n")
    laptop.flow(
        f"""
        workspace: work
        shared: {{text: "", data: ~/data}}
        artifacts: ["*.html"]
        workflow:
          - {{id: helper, type: command, run: '"{{{{ flow_dir }}}}/helper é.sh" {{{{ text }}}}; echo {{{{ data }}}} $EXTRA > page.html'}}
          - {{id: json, type: command, run: "echo {{}}", schema: "{tmp_path}/far away/schema.json"}}
          - {{id: sub, type: flow, flow: named}}
          - {{id: ask, type: agent, skill: shelved, prompt: Go.}}
        """,
        "replies: {ask: [{calls: [{run_command: {command: forbidden}}]}, Done.]}",
    )
    laptop.write(
        home / ".saage/config.yaml",
        "provider: {type: scripted}\ncommand_policy: {deny: [forbidden]}",
    )
    flags = ["--set", f"text=@{tmp_path}/text", "--env", "EXTRA=a 'b'", "--include", "wanted"]
    flags += ["--env", f"DB_PASS={TOKEN}"]
    sent = laptop.handoff(*flags, "--ws-setup", "echo ready $DB_PASS; touch set-up")
    assert "ready [masked:DB_PASS]" in sent.stderr
    assert sent.stdout == "r\n" and "| ready" in sent.stderr and "big" in sent.stderr
    assert "refused" in laptop.wait()
    assert box.file(home / ".claude/skills/shelved/notes.txt").exists()
    there = {path.name for path in box.file(laptop.folder).iterdir()}
    assert "wanted" in there and not there & {".env", "big"}
    assert laptop.saage("prune", "--older-than", "0").stdout == ""
    assert laptop.remote("fetch").stdout == "results/r\n"
    assert laptop.read("results/r/page.html") == f"{box.home}/data a 'b'\n"
    assert laptop.read("results/r/changed/given.txt") == "@it's $(not) `run`\n"
    assert laptop.read("results/r/changed/sub.txt") == "sub\n"
    assert json.loads(laptop.lines("results/r/ledger.jsonl")[-1])["status"] == "completed"
    assert not (laptop.folder / "work").exists()

    laptop.write("results/r/page.html", "my own edit")
    assert "page.html" in laptop.remote("fetch", "r").stderr.partition("not written")[2]
    assert laptop.read("results/r/page.html") == "my own edit"
    (old := box.root / "code/older").mkdir()
    (old / "requirements.txt").touch()
    # Cleanup spares installs while the lock is held, and other tests' boxes share this one.
    (lock := box.root / "install.lock").unlink()
    lock.touch()
    assert laptop.remote("cleanup").stdout == "removed run r on a\n"
    assert not old.exists() and not (box.root / "work/r").exists()
    assert "completed" in laptop.saage("report", "r", code=0).stdout


def exposed_by(process):
    try:
        return str((process.cmdline(), process.environ()))
    except psutil.NoSuchProcess:  # such as a `sleep` that has ended since it was listed
        return ""


def test_secrets_live_only_in_memory_and_travel_again(laptop, monkeypatch, storage):
    box = laptop.box()
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-unneeded-key")
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    laptop.write(saage_home() / "config.yaml", f"notify: json://127.0.0.1:{free_port()}/{HOOK}")
    laptop.flow("""
        secrets: [MY_TOKEN]
        workflow:
          - {id: show, type: command, run: 'env; until [ -e go ]; do sleep 0.02; done'}
          - {id: put, type: command, run: 'echo $MY_TOKEN > login; echo plain > seen'}
          - {id: drop, type: command, run: rm login}
          - {id: gate, type: gate, prompt: "Go on?"}
          - {id: ask, type: agent, prompt: "{{ results.gate.note }}"}
    """)
    with StandIn() as server:
        server.queue(call("list_files"), "Done.")
        laptop.handoff("--provider", "openrouter", "--model", "m", "--base-url", server.url())
        log = wait_until(lambda: "MY_TOKEN=" in (out := laptop.saage("logs", "r").stdout) and out)
        assert "MY_TOKEN=[masked:MY_TOKEN]" in log and "API_KEY" not in log
        assert not [p for p in box.processes() if KEY in exposed_by(p)]
        laptop.remote("fetch")  # while the token lies unmasked in the box's spool
        assert not holds(laptop.run_folder(), TOKEN)
        box.file(laptop.folder / "go").touch()
        laptop.wait("waiting")
        laptop.wait_for_engine_to_leave(box)
        [run] = laptop.saage("runs", "--json").json
        assert (run["status"], run["target"]) == ("waiting", "a")

        monkeypatch.delenv("MY_TOKEN")
        assert "needs MY_TOKEN" in laptop.saage("approve", "r", code=2).stderr
        monkeypatch.setenv("MY_TOKEN", TOKEN)
        laptop.saage("approve", "r", "--note", "it's $(fine)", code=0)
        laptop.wait()
        assert "it's $(fine)" in json.dumps(server.requests[0].body)
    laptop.wait_for_engine_to_leave(box)
    secrets = (KEY, TOKEN, HOOK, "made-up-unneeded-key", "made-up-storage-secret")
    assert not holds(box.home, *secrets) and not list(box.root.glob("work/r/config*"))
    snapshots = Snapshots(box.root / "home/runs/r/snapshots", box.file(laptop.folder))
    put = snapshots.made_by("put")[0].edits
    assert snapshots.read(put["seen"].new) == b"plain\n" and not put["login"].new.digest
    assert "login was added, but is secret" in laptop.saage("diff", "r", "put", code=0).stdout
    mirrored = b"".join(storage().values())
    assert b'"completed"' in mirrored and not any(s.encode() in mirrored for s in secrets)


def test_a_repository_travels_and_its_commits_come_back(laptop):
    box = laptop.box()
    laptop.flow("""
        workflow:
          - {id: work, type: command, run: 'cat kept new > seen; git add seen; git commit -qm "From the box"'}
    """)
    laptop.write("kept", "old\n")
    laptop.commit()
    laptop.write("kept", "edited\n")
    laptop.write("new", "new\n")
    laptop.git("add", "new")

    def checkout():
        return {p: p.read_bytes() for p in laptop.folder.rglob("*") if p.is_file()}

    before = checkout()
    assert "kept, new" in laptop.handoff(code=2).stderr
    laptop.handoff("--dirty", "commit")
    assert checkout() == before
    laptop.wait()
    assert "saage/r" in laptop.remote("fetch").stderr
    assert laptop.git("show", "saage/r:seen") == "edited\nnew"
    assert laptop.git("log", "--format=%s", "saage/r").splitlines()[::2] == [
        "From the box",
        "Start",
    ]
    assert laptop.git("status", "--porcelain", "--branch") == "## main\n M kept\nA  new"

    laptop.handoff("--dirty", "ship-head", "--run-id", "head")
    assert box.file(laptop.folder / "kept", "head").read_text() == "old\n"
    assert not box.file(laptop.folder / "new", "head").exists()


@slow
def test_cut_connections_lose_nothing(laptop):
    box = laptop.box(has_saage=False)
    laptop.flow("""
        workflow:
          - {id: talk, type: command, run: 'seq 101 103; until [ -e go ]; do sleep 0.02; done; seq 104 106'}
    """)
    (laptop.folder / "blob").write_bytes(os.urandom(4_000_000))
    for size in (100_000, 3_000_000):  # in saage's own code, then in the flow's files
        box.line.cut_after = size
        assert "no connection to a" in laptop.handoff(code=2).stderr
        assert laptop.saage("runs", "--json").json == []
    wait_until(lambda: not box.processes())
    laptop.handoff()
    assert box.file(laptop.folder / "blob").read_bytes() == (laptop.folder / "blob").read_bytes()

    watcher = laptop.spawn("remote", "logs", "r", "--live")
    first = [watcher.stdout.readline() for _ in range(7)]
    assert first[-1] == "    | 103\n"
    box.line.cut()
    assert "reconnecting" in watcher.stderr.readline()
    box.file(laptop.folder / "go").touch()
    rest = finish(watcher)
    assert rest.code == 0 and rest.stdout.startswith("    | 104\n    | 105\n    | 106\n+ talk ok")


@slow
def test_a_dead_engine_is_found_adopted_and_killed(laptop):
    box = laptop.box()
    laptop.flow("""
        workflow:
          - {id: long, type: command, run: 'echo ran >> trace; until [ -e go ]; do sleep 0.02; done'}
          - {id: endless, type: command, run: 'touch begun; sleep 600'}
        finally: [{id: tidy, type: command, run: 'echo {{ run.status }} >> trace'}]
    """)
    laptop.handoff()
    trace = box.file(laptop.folder / "trace")
    wait_until(trace.exists)
    assert "running in another process" in laptop.remote("resume", "r", code=2).stderr
    assert "remote" not in laptop.saage("resume", code=2).stderr  # never picked to run here
    psutil.Process(laptop.ledger()[1]["pid"]).kill()
    laptop.wait_for_engine_to_leave(box)
    [orphan] = laptop.remote("ps", "--json").json
    assert orphan["is_orphan"] and "long was left running" in orphan["note"]

    assert "has not ended yet" in laptop.saage("resume", "r", "--detach", code=0).stderr
    box.file(laptop.folder / "go").touch()
    wait_until(box.file(laptop.folder / "begun").exists)
    laptop.remote("fetch", "--dest", "early")
    with RemoteRun.find(
        "r"
    ).mirror() as mirror:  # so the engine is still one that takes checkpoints
        assert b'"path":"long"' in mirror.ledger(mirror.manifest().checkpoint)
    assert "is cancelled" in laptop.remote("kill", "r").stderr
    assert trace.read_text() == "ran\ncancelled\n"
    wait_until(lambda: not box.processes())
    assert laptop.remote("cleanup").stdout == ""  # its end has not been fetched


def test_approve_and_resume_end_as_the_run_does(laptop, monkeypatch):
    box = laptop.box()
    laptop.flow("""
        workflow:
          - {id: first, type: gate, prompt: "Go on?"}
          - {id: second, type: gate, prompt: "Sure?"}
          - {id: needy, type: command, run: 'sleep 0.3; test -e mended; test -n "$PASS"'}
        outputs: {answer: "6 * 7"}
    """)
    laptop.handoff("--ws-setup", "echo ready")
    laptop.wait("waiting")
    said = laptop.saage("approve", "r", code=3).stderr
    assert "Sure?" in said and "ready" not in said
    assert laptop.saage("approve", "r", "--json", code=1).error["step"] == "needy"
    assert "needs PASS" in laptop.remote("resume", "r", "--env", "PASS", code=2).stderr
    assert "exited with 4" in laptop.remote("resume", "r", "--ws-setup", "exit 4", code=2).stderr
    monkeypatch.setenv("PASS", TOKEN)
    laptop.remote("resume", "r", "--ws-setup", "touch mended", "--env", "PASS")
    laptop.wait()
    laptop.remote("fetch")
    assert json.loads(laptop.read("results/r/outputs.json")) == {"answer": 42}
    assert not holds(laptop.run_folder(), TOKEN) and not holds(box.home, TOKEN)


def test_an_installed_workflow_md_stays_in_plan_mode(laptop, home):
    box = laptop.box()
    laptop.write(home / ".saage/flows/explain/WORKFLOW.md", "Answer.")
    laptop.write("s.yaml", "replies: {agent: [calls: {write_file: {path: x, content: x}}, Fine.]}")
    laptop.handoff("How?", "--script", "s.yaml", flow="explain")
    assert "'write_file' is not allowed" in laptop.wait()
    assert not box.file(laptop.folder / "x").exists()


@slow
def test_cleanup_spares_a_large_result_until_it_is_fetched(laptop):
    laptop.box()
    laptop.write(".gitignore", "data\nout\n")
    laptop.flow("workflow: [{id: a, type: command, run: 'mkdir out; truncate -s 101M out/model'}]")
    laptop.handoff("--ws-setup", "truncate -s 101M data")
    laptop.wait()
    assert "only --all fetches: out\n" in laptop.remote("fetch").stderr
    kept = laptop.remote("cleanup")
    assert kept.stdout == "" and "only the remote machine has out;" in kept.stderr
    laptop.remote("fetch", "--all")
    assert [path.name for path in (laptop.folder / "results/r/changed").iterdir()] == ["out"]
    assert (laptop.folder / "results/r/changed/out/model").stat().st_size == 101 * 2**20
    assert laptop.remote("cleanup").stdout == "removed run r on a\n"


def test_refusals_leave_nothing_behind(laptop):
    box = laptop.box()
    laptop.flow("workflow: [{id: a, type: command, run: 'true'}]")
    assert "no GPU" in laptop.handoff("--need-gpu", code=2).stderr
    laptop.write(box.bin / "nvidia-smi", "#!/bin/sh\necho A100").chmod(0o755)
    failed = laptop.handoff("--need-gpu", "--ws-setup", "echo why >&2; exit 3", code=2).stderr
    assert "| why" in failed and "--ws-setup exited with 3" in failed
    assert not (box.root / "work/r").exists() and not laptop.run_folder().exists()

    box.power_off()
    box.start()
    assert "host key of a (a) has changed" in laptop.handoff(code=2).stderr


@slow
def test_two_first_handoffs_at_once_and_rent_in_the_budget(laptop):
    laptop.box("a", "--hourly-usd", "36000", has_saage=False)
    laptop.flow("""
        workflow:
          - {id: a, type: command, run: sleep 0.2}
          - {id: b, type: command, run: 'true'}
    """)
    command = ("remote", "handoff", "flow.yaml", "--target", "a", "--run-id")
    both = [laptop.spawn(*command, "r", "--budget", "usd=1"), laptop.spawn(*command, "other")]
    assert [finish(process).code for process in both] == [0, 0]
    laptop.wait("failed")
    error = laptop.status()["error"]
    assert error["kind"] == "budget" and "of machine rental" in error["message"]
    laptop.remote("resume", "r", "--budget", "usd=10000")
    laptop.wait()
    assert laptop.remote("status", "other", "--json").json["status"] == "completed"


@slow
def test_a_price_that_only_home_knows_travels_with_the_run(laptop, monkeypatch):
    laptop.box()
    rates = [1000, 2000, 0, 0]
    price = {"rates": rates, "long_rates": rates, "long_from": 0, "context_window": None}
    # This stands for a newer list at home; ssh does not pass it on.
    monkeypatch.setenv("SAAGE_SENT_PRICES", json.dumps({"openai brand-new": price}))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    laptop.flow("workflow: [{id: ask, type: agent, prompt: Go., tools: []}]")
    with StandIn(lambda request: Say("Done.", usage=(100, 50))) as server:
        flags = ("--provider", "openai", "--model", "brand-new", "--base-url", server.url())
        laptop.handoff(*flags, "--budget", "usd=5")
        laptop.wait()
    assert laptop.saage("runs", "--json").json[0]["cost_usd"] == 0.2
