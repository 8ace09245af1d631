"""`gpus`, on a stand-in for nvidia-smi: no test here uses a real GPU."""

import os

import pytest
from support.project import finish, wait_until

# mkdir fails if another command has the same GPU.
HOLD = (
    "d=$HOME/gpu$CUDA_VISIBLE_DEVICES; mkdir $d && echo $CUDA_VISIBLE_DEVICES && WORK && rmdir $d"
)


@pytest.fixture(autouse=True)
def two_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_each_gpu_has_one_command_at_a_time(project):
    project.flow(f"""
        workflow:
          - {{id: each, type: for_each, over: [1, 2, 3, 4, 5], max_concurrency: 5,
              body: {{id: train, type: command, gpus: 1, run: '{HOLD.replace("WORK", "sleep 0.1")}'}}}}
        """)
    results = project.run().shared["results"]["each"]
    assert {entry["result"]["stdout"] for entry in results} == {"0\n", "1\n"}


@pytest.mark.parametrize(
    ("visible", "count", "said"),
    [("3, 5", 2, "3,5\n"), ("3", 2, None), ("", 1, None), ("-1", 1, None), (None, 3, None)],
)
def test_how_many_there_are(project, monkeypatch, visible, count, said):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    project.flow(
        f"workflow: [{{id: t, type: command, gpus: {count}, run: echo $CUDA_VISIBLE_DEVICES}}]"
    )
    outcome = project.run(code=0 if said else 1)
    if said:
        assert outcome.shared["results"]["t"]["stdout"] == said
    else:
        assert f"it needs {count} GPU" in outcome.error["message"]


def test_a_command_keeps_its_gpu_without_its_engine_and_waiting_is_free(project, home, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    hold = HOLD.replace("WORK", "until [ -e $HOME/go ]; do sleep 0.01; done")
    project.flow(f"""
        shared: {{limit: 100}}
        workflow: [{{id: train, type: command, gpus: 1, timeout: '{{{{ limit }}}}', run: '{hold}'}}]
        """)
    first = project.spawn(*project.run_args())
    wait_until((home / "gpu7").exists)
    first.kill()
    finish(first)
    second = project.spawn("run", "flow.yaml", "--run-id", "other", "--set", "limit=1.5")
    ledger = project.run_folder("other") / "ledger.jsonl"
    wait_until(lambda: ledger.exists() and b"waiting for a GPU" in ledger.read_bytes())
    with pytest.raises(Exception, match="timed out"):
        second.wait(1.6)
    (home / "go").touch()
    assert finish(second).code == 0
    assert project.resume().shared["results"]["train"]["stdout"] == "7\n"
