import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from saage.shell import capacity
from saage.shell.base import STEP_MARK
from saage.shell.capacity import Load, Meter, Room, room_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses affinity and /proc")

MARK = STEP_MARK + os.urandom(8).hex().upper()
GB = 10**9
SPIN = "while time.process_time() < 0.4: pass"
PIN = "os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})"


def python(*lines):
    return shlex.join([sys.executable, "-Sc", "\n".join(["import os, time", *lines])])


def measured(bench, script):
    with Meter(MARK, os.environ) as meter:
        assert bench.run(script, variables={MARK: "1"}).exit == 0
    return meter.load


def held_until(bench, script, condition):
    """Keeps the script's processes alive, waiting for `go`, until the meter has seen enough."""
    with Meter(MARK, os.environ) as meter, ThreadPoolExecutor() as threads:
        command = threads.submit(bench.run, script, variables={MARK: "1"})
        try:
            bench.until(lambda: condition(meter.load))
        finally:
            (bench.cwd / "go").touch()
        command.result()
    return meter.load


@pytest.fixture
def busy_core():
    with subprocess.Popen(shlex.split(python(PIN, "while True: pass"))) as other:
        yield
        other.kill()


@pytest.fixture
def two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two processors")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files of a machine's /proc and /sys."""
    monkeypatch.setattr(capacity, "ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_a_command_that_waits_sets_no_limit_whatever_runs_beside_it(bench, busy_core):
    assert room_for(measured(bench, "sleep 0.3")) == Room(None, "")


def test_a_program_that_only_starts_sets_no_limit(bench):
    assert measured(bench, python("pass")) == Load()


def test_a_bench_that_is_busy_for_a_part_of_its_time_wants_a_core(bench):
    assert measured(bench, f"sleep 0.5; {python(SPIN)}") == Load(cores=1)


def test_children_too_short_to_be_seen_twice_add_up(bench):
    child = python("while time.process_time() < 0.02: pass")
    assert measured(bench, f"for n in $(seq 25); do {child}; done").cores >= 1


def test_threads_count(bench, two_cores):
    script = python(
        "import hashlib, threading",
        "def work():",
        "    while time.thread_time() < 0.4: hashlib.pbkdf2_hmac('sha256', b'', b'', 200_000)",
        "for _ in range(2): threading.Thread(target=work).start()",
    )
    assert measured(bench, script).cores == 2


def test_a_pinned_bench_runs_alone_though_it_got_half_of_its_core(bench, two_cores, busy_core):
    load = measured(bench, python(PIN, SPIN))
    assert load == Load(cores=1, pinned=(min(os.sched_getaffinity(0)),))
    assert room_for(load) == Room(1, "keeps 1 core busy, of 1 that it is pinned to")


@pytest.mark.parametrize(
    ("stretches", "cores"),
    [
        ([(1, 1), (60, 0)], 0),  # imports a client, and waits for a model
        ([(0.2, 1), (2, 0)] * 100, 0),  # polls a cluster
        ([(600, 0), (6, 4)], 4),  # downloads, and is then timed
        ([(0.9, 1), (0.1, 2)] * 20, 1),
        ([(600, 1), (10, 8)], 8),
    ],
)
def test_the_busy_stretches_decide(stretches, cores):
    samples = [capacity._Sample(seconds, busy, ()) for seconds, busy in stretches]
    assert capacity._busy_cores(samples) == cores


@pytest.mark.parametrize(("own", "megabytes"), [("b''", 100), ("b'b' * 50_000_000", 250)])
def test_memory_that_workers_share_counts_once(bench, own, megabytes):
    script = python(
        "shared = b'a' * 100_000_000",
        "os.fork() and os.fork()",
        f"own = {own}",
        "time.sleep(0.3)",
        "while not os.path.exists('go'): time.sleep(0.02)",
    )
    load = held_until(bench, script, lambda load: load.memory > megabytes * 1e6)
    assert load.memory < (megabytes + 100) * 1e6


def test_a_gpu_is_not_shared_if_its_device_is_open(bench, monkeypatch):
    monkeypatch.setattr(capacity, "GPU_DEVICE", re.compile(".*/a-gpu"))
    load = held_until(bench, f"exec 7>a-gpu; {bench.GATED}", lambda load: load.gpu)
    assert room_for(load) == Room(1, "uses a GPU without `gpus`")


@pytest.mark.parametrize(("listed", "is_used"), [("cat pids", True), ("echo 1; exit 9", False)])
def test_nvidia_smi_is_asked_whose_the_gpu_is(bench, monkeypatch, listed, is_used):
    program = bench.cwd / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ncd {bench.cwd}; [ ! -s pids ] || touch asked\n{listed}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{bench.cwd}{os.pathsep}{os.environ['PATH']}")
    script = f"sh -c 'echo $$ >pids; {bench.GATED}'"
    asked = bench.cwd / "asked"
    load = held_until(bench, script, lambda load: load.gpu if is_used else asked.exists())
    assert load.gpu == is_used


def test_two_hardware_threads_are_one_core(machine):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    machine({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}\n" for cpu in range(8)})
    assert room_for(Load(cores=2, pinned=tuple(range(8)))).count == 2


V2 = {"proc/self/cgroup": "0::/jobs/mine\n", "sys/fs/cgroup/jobs/mine/cpu.max": "max 100000\n"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n"}
V1_CPU = {**V1, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        (V2, 8),
        ({**V2, "sys/fs/cgroup/jobs/cpu.max": "350000 100000\n"}, 3),
        ({**V2, "sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ({**V1_CPU, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 8),
        ({**V1_CPU, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
    ],
)
def test_a_quota_counts_as_fewer_cores(machine, files, count):
    machine(files)
    assert room_for(Load(cores=1, pinned=tuple(range(8)))).count == count


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "usage", "cached"),
    [
        (V2, "jobs", "max", "current", "inactive_file"),
        (V1, "memory", "limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_containers_memory_counts_but_not_its_cache(
    machine, groups, folder, limit, usage, cached
):
    files = {limit: GB, usage: GB, "stat": f"anon 5\n{cached} {GB // 2}"}
    machine(groups | {f"sys/fs/cgroup/{folder}/memory.{n}": f"{v}\n" for n, v in files.items()})
    assert room_for(Load(memory=GB // 5)) == Room(2, "takes 0.2 GB of memory, and 0.5 GB is free")


def test_one_evaluation_always_fits():
    assert room_for(Load(cores=10_000, memory=10**18)).count == 1
