import io
import json
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saage.config import RaySpec
from saage.errors import StepError
from saage.shell.clusters import ray_files
from saage.shell.commands import Command, Job

SPEC = RaySpec(address="http://127.0.0.1:8265")
posix_node = pytest.mark.skipif(sys.platform == "win32", reason="the runner is for POSIX nodes")


def two_steps(project, on, executors):
    project.write("engine.yaml", f"executors: {executors}")
    return project.flow(f"""
        shared: {{where: ""}}
        workflow:
          - {{id: first, type: command, run: echo first >>count}}
          - {{id: job, type: command, runs_on: "{on}", run: echo job >>count}}
    """)


@pytest.mark.parametrize(
    ("executor", "words"),
    [
        ("gpv: {type: slurm}", "unknown executor 'gpu'; did you mean 'gpv'?"),
        ("gpu: {type: slurm, time: soon}", "'time' must be a duration"),
        ("gpu: {type: slurm, options: [--array=1-9]}", "one job a command"),
        ("gpu: {type: ray, address: 'ray://head:10001'}", "URL of Ray's dashboard"),
        ("gpu: {type: ray, address: 'http://me:made-up@head'}", "with no password"),
    ],
)
def test_a_bad_executor_is_refused_before_the_first_step(project, executor, words):
    done = two_steps(project, "gpu", f"{{{executor}}}").run("--config", "engine.yaml", code=2)
    assert words in done.stderr + done.stdout and "made-up" not in done.stderr
    assert not project.lines("count")


def test_an_empty_name_runs_here_and_loads_no_cluster_code(project):
    two_steps(project, "{{ where }}", "{}")
    check = "import saage, sys; saage.run_flow('flow.yaml'); print(*sys.modules)"
    assert "cluster" not in subprocess.check_output([sys.executable, "-c", check], text=True)
    assert project.lines("count") == ["first", "job"]


def test_an_executor_that_never_answered_fails_the_step(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        two_steps(project, "gpu", f"{{gpu: {{type: ray, address: '{address}'}}}}")
        error = project.run("--config", "engine.yaml", code=1).error
    assert error["kind"] == "job_failed" and address in error["message"]


def log_of(job, script, tmp_path_factory):
    """Run a job as a Ray node would."""
    node, runner = map(tmp_path_factory.mktemp, "ab")
    sent = ray_files.pack_workspace(job, ["data"])
    orders = ray_files.orders_package("name", job, Command(script, "", Path(job.cwd), {}), sent)
    for package, folder in ((sent.package, node), (orders, runner)):
        zipfile.ZipFile(io.BytesIO(package)).extractall(folder)
    program = [sys.executable, runner / f"{ray_files.RUNNER}.py"]
    return subprocess.run(program, cwd=node, capture_output=True, text=True).stdout


@posix_node
@pytest.mark.parametrize(
    ("keep", "files"), [((), {"data": "new\n", "model": "7\n"}), (("!*",), {"data": "old"})]
)
def test_without_keep_every_change_that_fits_comes_back(tmp_path, tmp_path_factory, keep, files):
    (tmp_path / "data").write_text("old")
    job = Job("ray", SPEC, str(tmp_path), keep)
    script = "echo new >data; echo 7 >model; dd of=download bs=1 seek=200000000 </dev/null 2>&1"
    log = log_of(job, script, tmp_path_factory)
    ray_files.write_kept(log, job)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
    assert list(ray_files.reported(log, "exit")) == [0]
    assert ("download and any larger" in "".join(ray_files.reported(log, "err"))) == (not keep)


@posix_node
@settings(max_examples=8)
@given(st.lists(st.binary() | st.sampled_from([b"\nexit| 9\n", b"\r\n", "é".encode()])))
def test_any_bytes_come_back_through_a_ray_log(tmp_path_factory, pieces):
    data, here = b"".join(pieces), tmp_path_factory.mktemp("here")
    (here / "data").write_bytes(data)
    job = Job("ray", SPEC, str(here), ("out/", "!*.tmp"))
    script = "cat data; mkdir out; tee out/copy out/x.tmp other <data >&2; exit 5"
    log = log_of(job, script, tmp_path_factory)
    for stream in ("out", "err"):
        assert "".join(ray_files.reported(log, stream)).encode(errors="surrogateescape") == data
    assert list(ray_files.reported(log, "exit")) == [5]
    ray_files.write_kept(log, job)
    assert {path.name for path in here.rglob("*")} == {"data", "out", "copy"}
    assert (here / "out/copy").read_bytes() == data


@pytest.mark.parametrize("name", ["../model.pt", ".git/model.pt", "flow.yaml"])
def test_only_kept_files_in_the_workspace_are_written(tmp_path, name):
    log = f'keep| {json.dumps({"name": name, "mode": 0o644})}\nkeep| ""\n'
    with pytest.raises(StepError, match="no place here"):
        ray_files.write_kept(log, Job("ray", SPEC, str(tmp_path / "workspace"), ("*.pt",)))
    assert not list(tmp_path.iterdir())


def test_a_workspace_past_the_limit_is_refused_by_name(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(ray_files.MOST_BYTES + 1)
    with pytest.raises(StepError, match=r"with big, .* 100 MB"):
        ray_files.pack_workspace(Job("ray", SPEC, str(tmp_path)), ["big"])
