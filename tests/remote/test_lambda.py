import signal

import pytest
from support.lambda_standin import NO_CAPACITY
from support.project import finish, wait_until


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
