import os

import pytest

TABLE = "0, GPU-aa11, 10\n1, GPU-bb22, 90\n2, GPU-cc33, [N/A]\n"


def with_nvidia_smi(bench, script):
    program = bench.cwd / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return {"PATH": f"{bench.cwd}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("saage.shell.utilization.FIRST_SAMPLE_SECONDS", 60)


@pytest.mark.parametrize(
    ("visible", "busy"),
    [(None, 50), ("1", 90), ("GPU-aa,2", 10), ("0,-1,1", 10), ("2", None), ("", None)],
)
def test_only_visible_gpus_count(bench, visible, busy):
    variables = with_nvidia_smi(bench, f"printf '{TABLE}'")
    if visible is not None:
        variables["CUDA_VISIBLE_DEVICES"] = visible
    hardware = bench.run("true", variables=variables, measure_hw=True).hardware
    assert hardware["gpu_util_avg"] == hardware["gpu_util_max"] == busy
    assert hardware["load_avg"] >= 0


def test_sampling_goes_on_while_the_command_does(bench, monkeypatch):
    monkeypatch.setattr("saage.shell.utilization.INTERVAL_SECONDS", 0.01)
    calls = bench.cwd / "calls"
    script = f"[ -e {calls} ] && echo '0, GPU-a, 20' || echo '0, GPU-a, 100'; echo >>{calls}"
    output = bench.run(
        "until [ $(cat calls | wc -l) -ge 3 ]; do sleep 0.02; done",
        variables=with_nvidia_smi(bench, script),
        measure_hw=True,
    )
    assert 20 < output.hardware["gpu_util_avg"] <= 60 < output.hardware["gpu_util_max"] == 100


def test_a_broken_driver_gives_no_figure(bench):
    variables = with_nvidia_smi(bench, "echo NVIDIA-SMI has failed; exit 9")
    assert bench.run("true", variables=variables, measure_hw=True).hardware["gpu_util_avg"] is None


def test_a_hung_query_holds_up_nothing_and_is_ended(bench, monkeypatch):
    monkeypatch.setattr("saage.shell.utilization.FIRST_SAMPLE_SECONDS", 0.01)
    variables = with_nvidia_smi(bench, f"echo $$ >{bench.cwd}/pids; exec sleep 300")
    script = "until [ -s pids ]; do sleep 0.02; done"
    assert bench.run(script, variables=variables, measure_hw=True).hardware["gpu_util_max"] is None
    bench.until(lambda: os.system(f"kill -0 {int(bench.read('pids'))} 2>/dev/null") != 0)
