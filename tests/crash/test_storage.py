"""Torn and damaged ledgers, a full disk, and output too large to hold."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.marks import slow
from support.project import SAAGE, finish
from support.steps import save, sh

LOOP = """
workflow:
  - id: loop
    type: counting_loop
    max_iterations: {count}
    body: {{id: mark, type: command, run: "echo {{{{ iteration }}}} >> marks"}}
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def ledger(project):
    project.flow(LOOP.format(count=2)).run()
    return project.run_folder() / "ledger.jsonl"


@pytest.mark.parametrize("tail", [b'{"t":"ended","sta', b"\0" * 40 + b'"}\n'])
def test_a_torn_last_line_is_dropped(project, ledger, tail):
    ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[:-2]) + tail)
    assert project.saage("runs", "--json").json[0]["status"] == "interrupted"
    assert project.resume().json["status"] == "completed"
    assert project.ledger()[-1]["t"] == "ended"
    assert project.lines("marks") == ["1", "2"]


def test_damage_elsewhere_is_reported_and_left_alone(project, ledger):
    lines = ledger.read_bytes().splitlines(keepends=True)[:-1]
    lines[4] = b"not json\n"
    ledger.write_bytes(b"".join(lines))
    assert "ledger.jsonl:5: the ledger is damaged" in project.resume(code=2).stderr
    assert ledger.read_bytes() == b"".join(lines)


def test_a_newer_format_is_refused(project, ledger):
    ledger.write_bytes(ledger.read_bytes().replace(b'"format":1', b'"format":99'))
    assert "Upgrade saage" in project.resume(code=2).stderr


def test_no_damage_gives_a_traceback(project, ledger):
    whole = ledger.read_bytes().splitlines(keepends=True)[:-1]
    place = st.integers(0, len(whole) - 1)

    @settings(max_examples=60)
    @given(place, place, st.integers(0, 200), st.sampled_from([b"", b"9", b'"', b"\xff", b"x"]))
    def check(dropped, changed, offset, byte):
        lines = list(whole)
        offset %= len(lines[changed])
        lines[changed] = lines[changed][:offset] + byte + lines[changed][offset + 1 :]
        del lines[dropped]
        ledger.write_bytes(b"".join(lines))
        assert project.saage("runs").code == 0
        assert project.saage("report", "r").code in (0, 2)
        assert project.saage("resume", "r").code in (0, 1, 2)

    check()


def test_a_run_that_never_began_can_be_started_again(project, ledger):
    ledger.write_bytes(ledger.read_bytes()[:50])
    assert "never started" in project.resume(code=2).stderr
    assert project.run().json["status"] == "completed"


def halt_and_resume(tmp_path, room):
    """Run on a disk with `room` kB free, make more room, and resume. Gives the last result."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, for a small disk of its own")
    script = f"""
        mount -t tmpfs -o size={room}k none "$SAAGE_HOME"
        "$@" run . --run-id r --json -q; echo $?
        mount -o remount,size=400m "$SAAGE_HOME"
        "$@" resume r --json -q; echo $?
    """
    (disk := tmp_path / "disk").mkdir()
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *SAAGE],
        env=os.environ | {"SAAGE_HOME": str(disk)},
        capture_output=True,
        text=True,
    )
    halted, first_code, resumed, second_code = map(json.loads, done.stdout.splitlines())
    assert (halted["error"]["kind"], first_code) == ("storage", 1)
    assert (resumed["status"], second_code) == ("completed", 0)
    assert "Traceback" not in done.stderr
    return resumed


@linux
@pytest.mark.parametrize("room", [400, 420, 500])
def test_a_full_disk_halts_the_run_and_loses_nothing(project, tmp_path, room):
    project.flow(LOOP.format(count=400))
    halt_and_resume(tmp_path, room)
    assert project.lines("marks") == [str(number) for number in range(1, 401)]


@linux
@pytest.mark.parametrize("size", [3_000_000, 80_000_000])
def test_output_that_finds_no_room_waits_and_its_command_runs_once(project, tmp_path, size):
    script = f"echo began >> marks; yes | head -c {size} | cat; echo last=1; echo ended >> marks"
    save(project, sh("c", script, set={"last": r"last=(\d)"}))
    shared = halt_and_resume(tmp_path, 1000)["shared"]
    assert (shared["last"], project.lines("marks")) == (1, ["began", "ended"])
    stdout = shared["results"]["c"]["stdout"]
    assert len(stdout) == size + 7 or f"{size + 7:,} bytes in all" in stdout


def peak_megabytes(project, *args):
    """Of the engine alone."""
    measure = (
        "import atexit, re, sys, saage.cli\n"
        "peak = lambda: re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1]\n"
        "atexit.register(lambda: open('peak', 'w').write(peak()))\n"
        "saage.cli.main()"
    )
    command = [sys.executable, "-c", measure, *args]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return int(project.read("peak")) / 1024


@slow
@linux
def test_huge_output_costs_neither_memory_nor_ledger(project, monkeypatch):
    monkeypatch.setenv("DATA_TOKEN", "made-up-secret-value")
    project.flow(r"""
        secrets: [DATA_TOKEN]
        workflow:
          - id: loud
            type: command
            run: |
              echo early=1
              yes "$(printf '\377 50%%|#####     | 5/10\r')" | tr -d '\n' | head -c 500000000
              echo; echo late=2 $DATA_TOKEN
            set: {early: 'early=(\d)', late: 'late=(\d)'}
    """)
    assert peak_megabytes(project, *project.run_args("-q")) < 150
    assert (project.run_folder() / "ledger.jsonl").stat().st_size < 10_000
    shared = project.resume().shared
    assert (shared["early"], shared["late"]) == (1, 2)
    assert shared["results"]["loud"]["stdout"].endswith("late=2 [masked:DATA_TOKEN]\n")
    shutil.rmtree(project.run_folder())


@slow
@linux
def test_a_wide_fan_out_killed_half_way_repeats_nothing_and_holds_no_output(project):
    project.flow("""
        workflow:
          - id: each
            type: for_each
            over: range(2000) | list
            max_concurrency: 8
            body:
              id: work
              type: command
              run: |
                echo {{ item }} >> marks
                printf '%100000s'
                if [ {{ item }} = 1000 ]; then kill -9 $(cat engine); fi
    """)
    engine = project.spawn(*project.run_args("-q"))
    project.write("engine", str(engine.pid))
    assert finish(engine, timeout=170).code == -9
    assert 800 < len(project.lines("marks")) < 1200
    assert peak_megabytes(project, "resume", "r", "--json", "-q") < 150  # of 200 MB printed
    assert sorted(map(int, project.lines("marks"))) == list(range(2000))
    shutil.rmtree(project.run_folder())
