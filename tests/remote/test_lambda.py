import os
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest
from support.lambda_standin import KEY, NO_CAPACITY
from support.marks import slow
from support.project import finish, wait_until
from support.sshd import Line

from saage.config import credentials_path

WAIT = "until [ -e go ]; do sleep 0.02; done"


def spawn(project, *flags, code=2):
    return project.saage("remote", "spawn", "--name", "a", "--wait", "0.5", *flags, code=code)


@pytest.fixture
def rented(laptop, cloud):
    box = laptop.box(add=False)
    box.authorized.write_text("")
    cloud.address, cloud.on_key = box.name, box.authorized.write_text
    said = spawn(laptop, "--gpu", "A100", "--wait", "60", code=0).stderr
    assert "gpu_1x_a100_sxm4" in said and "$1.29 an hour" in said
    return box


@pytest.mark.parametrize(
    ("boots_to", "faults", "why"),
    [
        ("unhealthy", [], "it is unhealthy"),
        ("booting", [], "did not boot in time"),
        ("active", [], "no connection to a"),
        ("active", ["502"], "no usable answer"),
    ],
)
def test_a_failed_boot_leaves_nothing_billing(project, client, cloud, boots_to, faults, why):
    cloud.boots_to, cloud.faults = boots_to, list(faults)
    said = spawn(project).stderr
    assert why in said and "it is terminated" in said
    assert len(cloud.launches) == 1 and cloud.instances and not cloud.billing
    assert project.saage("remote", "list", "--json").json == []


def test_a_refusal_to_terminate_is_not_the_last_word(project, client, cloud):
    cloud.boots_to, cloud.stubborn = "unhealthy", [True]
    assert "it is terminated" in spawn(project).stderr and not cloud.billing


def test_another_account_s_key_does_not_pass_for_a_terminated_machine(laptop, cloud, rented):
    cloud.instances.clear()
    assert "key of the account" in laptop.remote("terminate", "a", code=2).stderr
    assert laptop.remote("cleanup").stdout == ""
    rented.destroy()
    assert "removed target a" in laptop.remote("cleanup").stdout


def test_a_signal_during_the_boot_leaves_nothing_billing(project, client, cloud):
    cloud.boots_to = "booting"
    process = project.spawn("remote", "spawn")
    wait_until(lambda: cloud.instances)
    cloud.on_list = lambda: process.send_signal(signal.SIGHUP)  # again while it is given back
    said = finish(process)
    assert "it is terminated" in said.stderr
    assert said.code != 0 and not cloud.billing


def test_only_a_launch_that_was_refused_is_sent_again(project, client, cloud):
    cloud.faults = ["429", NO_CAPACITY, "global/quota-exceeded"]
    assert "quota-exceeded" in spawn(project).stderr
    sent = [(body["instance_type_name"], body["region_name"]) for body in cloud.launches]
    assert sent == [("gpu_1x_a10", region) for region in ("us-east-1", "us-east-1", "us-west-1")]


@pytest.mark.parametrize(
    ("gpu", "why"), [("h100", "no capacity for gpu_1x_h100_pcie"), ("b300", "no GPU type 'b300'")]
)
def test_a_dearer_machine_is_listed_and_never_taken(project, client, cloud, gpu, why):
    said = spawn(project, "--gpu", gpu).stderr
    assert why in said and "gpu_8x_h100_sxm5  $23.92 an hour" in said and not cloud.launches


def test_keys_that_are_missing_or_wrong(project, client, cloud, monkeypatch):
    monkeypatch.setenv("LAMBDA_API_KEY", "wrong")
    assert "API key was invalid" in spawn(project).stderr
    monkeypatch.delenv("LAMBDA_API_KEY")
    assert "set LAMBDA_API_KEY" in spawn(project).stderr


def test_a_stray_machine_is_found_and_ended(project, cloud):
    for id_, name in (("i0", "saage-lost"), ("i1", "someone else's")):
        cloud.instances[id_] = {"id": id_, "name": name, "status": "active"}
    [stray] = project.saage("remote", "ps", "--json").json
    assert stray["is_orphan"] and "terminate i0" in stray["note"]
    project.saage("remote", "terminate", "i0", code=0)
    assert cloud.billing == ["i1"]


def test_the_box_ends_itself_once_the_results_are_in_storage(laptop, cloud, rented, storage):
    laptop.write(".gitignore", "big\n")
    laptop.flow("""
        artifacts: [out]
        workflow:
          - {id: a, type: command, run: 'until [ -e go ]; do sleep 0.02; done; env > out'}
          - {id: b, type: command, run: truncate -s 101M big}
    """)
    cloud.on_terminate = rented.destroy
    laptop.handoff("--terminate")
    assert "still billing: run r is running" in laptop.remote("terminate", "a", code=2).stderr
    rented.file(laptop.folder / "go").touch()
    wait_until(lambda: not rented.home.exists())
    assert not cloud.billing
    assert laptop.saage("runs", "--json").json[0]["status"] == "completed"
    laptop.remote("fetch")
    assert "HOME=" in laptop.read("results/r/out") and "made-up" not in laptop.read("results/r/out")
    assert (laptop.folder / "results/r/changed/big").stat().st_size == 101 * 2**20
    assert "+ a ok" in laptop.remote("logs").stdout
    assert laptop.remote("list", "--json").json == []


@slow
def test_terminate_copies_what_is_only_on_the_box(laptop, cloud, rented):
    laptop.write(".gitignore", "big\n")
    laptop.flow("{artifacts: [out], workflow: [{id: a, type: command, run: echo 1 > out}]}")
    assert "a still bills $1.29" in laptop.handoff("--need-gpu", code=2).stderr
    assert "bills until" in laptop.handoff("--terminate").stderr
    laptop.flow("workflow: [{id: a, type: command, run: truncate -s 101M big}]")
    laptop.handoff("--run-id", "large")
    laptop.wait()
    laptop.remote("logs", "large", "--live")
    assert "a still bills $1.29" in laptop.remote("fetch", "large").stderr
    assert cloud.billing
    laptop.remote("terminate", "a")
    assert not cloud.billing
    rented.destroy()
    laptop.remote("fetch", "r")
    assert laptop.read("results/r/out") == "1\n"
    laptop.remote("fetch", "large")
    assert (laptop.folder / "results/large/changed/big").exists()


def kill_pythons(box):
    """As `pkill -9 python` would there: the engine, and the watchdog with it."""
    for process in box.processes():
        with suppress(psutil.NoSuchProcess):
            if "python" in process.name():
                process.kill()


def finish_on_another_box(laptop, status="completed"):
    laptop.box("b")
    assert "a is terminated" in laptop.remote("resume", "r", "--target", "b").stderr
    laptop.wait(status)


def test_a_killed_engine_s_command_is_awaited_and_saved(
    laptop, cloud, rented, storage, monkeypatch, tmp_path
):
    monkeypatch.setenv("TOKEN", "made-up-flow-token")
    laptop.flow(f"""
        secrets: [TOKEN]
        artifacts: [out]
        workflow:
          - id: train
            type: command
            run: echo ran >> {tmp_path}/trace; {WAIT}; echo model > out; echo $TOKEN score=7
            set: {{score: 'score=(\\d)'}}
          - {{id: report, type: command, run: 'echo {{{{ score }}}} >> out'}}
    """)
    cloud.on_terminate = rented.destroy
    assert "idle for 500 ms" in laptop.handoff("--terminate", "--idle", "0.5").stderr
    wait_until((tmp_path / "trace").exists)
    for process in rented.processes():
        with suppress(psutil.NoSuchProcess):
            assert KEY not in str((process.cmdline(), process.environ()))
    files = (path for path in rented.home.rglob("*") if path.is_file())
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    kill_pythons(rented)
    time.sleep(2)
    assert cloud.billing and laptop.status()["shutdown"]["seconds_left"] is None
    rented.file(laptop.folder / "go").touch()
    wait_until(lambda: not rented.home.exists())

    mirrored = b"".join(storage().values())
    assert b"[masked:TOKEN] score=7" in mirrored and b"made-up" not in mirrored
    assert laptop.status()["status"] == "interrupted"
    finish_on_another_box(laptop)
    laptop.remote("fetch")
    assert laptop.lines("results/r/out") == ["model", "7"]
    assert laptop.lines(tmp_path / "trace") == ["ran"]


def test_an_approval_keeps_the_box_or_is_refused_whole(laptop, cloud, rented, storage):
    laptop.write(".gitignore", "many\n")
    laptop.flow("""
        workflow:
          - {id: first, type: gate, prompt: "Go on?"}
          - {id: make, type: command, run: 'mkdir many; cd many; seq 2001 | xargs touch'}
          - {id: second, type: gate, prompt: "Sure?"}
          - {id: use, type: command, run: test -e many/2001}
    """)
    assert "idle for 30 min" in laptop.handoff("--terminate").stderr
    laptop.wait("waiting")
    wait_until(lambda: "terminates itself in 29 min" in laptop.remote("status").stdout)
    laptop.saage("approve", "r", code=3)

    is_ending, may_end = threading.Event(), threading.Event()
    cloud.on_terminate = lambda: (is_ending.set(), may_end.wait(60))
    laptop.remote("resume", "r", "--idle", "0.5")
    assert is_ending.wait(60)
    before = (rented.root / "active").stat().st_mtime_ns
    late = laptop.spawn("approve", "r")
    wait_until(lambda: (rented.root / "active").stat().st_mtime_ns > before)
    may_end.set()
    said = finish(late).stderr
    assert "has been terminated" in said and "saage remote resume r --target OTHER" in said
    rented.destroy()
    assert "is waiting at second" in laptop.remote("logs").stdout
    assert "Then answer its gate again" in laptop.saage("approve", "r", code=2).stderr

    finish_on_another_box(laptop, "waiting")
    laptop.saage("approve", "r", code=0)
    laptop.remote("fetch", "--all")
    assert (laptop.folder / "results/r/changed/many/2001").exists()


def test_a_cancelled_run_ends_the_box_after_the_last_other_run(
    laptop, cloud, rented, storage, tmp_path
):
    laptop.flow(f"""
        workflow:
          - id: both
            type: parallel
            body:
              - {{id: slow, type: command, run: 'case $HOME in *" a") sleep 600;; esac'}}
              - {{id: quick, type: command, run: 'sleep 0.1; echo quick >> {tmp_path}/trace'}}
    """)
    laptop.write(
        "other.yaml",
        f"workflow: [{{id: a, type: command, run: '{WAIT}'}}, {{id: b, type: gate, prompt: Go}}]",
    )
    cloud.on_terminate = rented.destroy
    laptop.handoff("--terminate", "--idle", "0.5")
    assert "terminates itself" in laptop.handoff("--run-id", "other", flow="other.yaml").stderr
    wait_until(lambda: "quick ok" in laptop.remote("logs", "r").stdout)
    assert "idle for 500 ms" in laptop.saage("cancel", "r", code=0).stderr
    time.sleep(1.5)
    assert cloud.billing
    rented.file(laptop.folder / "go", "other").touch()
    wait_until(lambda: not rented.home.exists())

    assert laptop.remote("status", "other", "--json").json["status"] == "waiting"
    finish_on_another_box(laptop)
    assert laptop.lines(tmp_path / "trace") == ["quick"]


@slow
@pytest.mark.parametrize("flags", [("--set", "unknown=1"), ("--ws-setup", "sleep 1; exit 3")])
def test_a_refused_handoff_ends_the_box(laptop, cloud, rented, storage, flags):
    laptop.flow("workflow: [{id: a, type: command, run: 'true'}]")
    assert "not a duration" in laptop.handoff("--terminate", "--idle", "soon", code=2).stderr
    assert "goes with --terminate" in laptop.handoff("--idle", "1", code=2).stderr
    said = laptop.handoff("--terminate", "--idle", "0.5", *flags, code=2).stderr
    assert "unknown" in said or "exited with 3" in said
    wait_until(lambda: not cloud.billing)


@slow
def test_without_storage_the_first_fetch_after_the_idle_time_ends_it(laptop, cloud, rented):
    laptop.flow("workflow: [{id: a, type: command, run: sleep 600}]")
    said = laptop.handoff("--terminate", "--idle", "1h").stderr
    assert "cannot terminate itself" in said and "first `saage remote fetch` after" in said
    laptop.remote("kill", "r")
    wait_until(lambda: not rented.processes())
    assert "`saage remote fetch r` does that in " in laptop.remote("fetch").stderr
    assert cloud.billing
    for sign_of_life in ("active", "home/runs/r/heartbeat"):
        with suppress(FileNotFoundError):
            os.utime(rented.root / sign_of_life, (0, time.time() - 3600))
    assert "no longer bills" in laptop.remote("fetch").stderr and not cloud.billing


def test_the_box_stays_while_storage_is_down(laptop, cloud, rented, storage, s3_server):
    line, file = Line(int(s3_server.url.rpartition(":")[2])), credentials_path()
    file.write_text(file.read_text().replace(s3_server.url, f"http://127.0.0.1:{line.port}"))
    laptop.flow(f"workflow: [{{id: a, type: command, run: 'touch begun; {WAIT}'}}]")
    laptop.handoff("--terminate", "--idle", "0.2")
    wait_until(rented.file(laptop.folder / "begun").exists)
    line.close()
    psutil.Process(laptop.ledger()[1]["pid"]).kill()
    rented.file(laptop.folder / "go").touch()
    wait_until((rented.root / "problem").exists)
    assert "is still billing: [storage]" in laptop.remote("status").stdout and cloud.billing
