import asyncio
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
from msgspec.structs import replace
from support.marks import slow

from saage.runs.history import History
from saage.runs.output import CommandOutput, Stream
from saage.shell import posix
from saage.shell.commands import OutcomeUnknown, inspect, raw_files, run_command, sweep
from saage.shell.launch_state import end
from saage.shell.script import without_relay

FINISHED = CommandOutput(7, Stream("before\nafter\n"))


def wait_for_status(bench, launch, status):
    bench.until(lambda: inspect(launch, bench.folder).status == status)


@pytest.mark.parametrize("script", ["{}", ": /dev/stderr; {}", ": $$; {}"])
def test_a_live_command_is_adopted(bench, script):
    launch = bench.orphan(script.format(bench.GATED))
    assert inspect(launch, bench.folder).status == "running"
    bench.until(lambda: raw_files(launch, bench.folder)[0].read_text() == "before\n")

    async def main():
        asyncio.get_running_loop().call_later(0.05, (bench.cwd / "go").touch)
        return await run_command(effects, bench.command(bench.GATED))

    with bench.step() as effects:
        assert asyncio.run(main()) == FINISHED
    assert bench.read("count") == "ran\n"


def test_a_command_that_finished_with_no_engine_is_adopted(bench):
    launch = bench.orphan()
    (bench.cwd / "go").touch()
    wait_for_status(bench, launch, "finished")
    assert inspect(launch, bench.folder).last_alive >= (bench.cwd / "go").stat().st_mtime
    assert bench.run(bench.GATED) == FINISHED
    assert bench.read("count") == "ran\n"


def test_a_command_survives_a_hang_up(bench):
    engine = bench.engine(bench.GATED, popen={"start_new_session": True})
    bench.until(lambda: bench.read("count"))
    os.killpg(engine.pid, signal.SIGHUP)
    engine.communicate()  # returns only if the command holds none of the engine's pipes
    (bench.cwd / "go").touch()
    assert bench.run(bench.GATED) == FINISHED
    assert bench.read("count") == "ran\n"


def test_a_command_that_was_never_sent_is_started(bench):
    assert bench.engine("echo ran >>count", die_at_intent=True).wait() == -signal.SIGKILL
    wait_for_status(bench, bench.launch(), "unstarted")
    assert bench.run("echo ran >>count", rerun_if_lost=False).exit == 0
    assert bench.read("count") == "ran\n"


def test_a_part_of_the_instructions_runs_nothing(bench):

    text = without_relay("echo ran >>count", str(bench.cwd / "x")).rstrip()
    for cut in [*range(0, len(text), 7), *range(len(text) - 25, len(text))]:
        subprocess.run(["sh"], input=text[:cut], capture_output=True, cwd=bench.cwd)
    assert not list(bench.cwd.iterdir())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_command_that_died_too_runs_again(bench, number):
    launch = bench.orphan()
    os.killpg(launch.pid, number)
    wait_for_status(bench, launch, "lost")
    (bench.cwd / "go").touch()
    assert bench.run(bench.GATED) == FINISHED
    assert bench.read("count") == "ran\nran\n"


def test_an_agents_lost_command_is_unknown_and_its_remains_are_ended(bench):
    launch = bench.orphan("env -i sleep 300 & echo $! >pids; wait", sign="pids")
    (child,) = bench.processes()
    os.kill(launch.pid, signal.SIGKILL)
    for _ in range(2):  # also after another crash
        with pytest.raises(OutcomeUnknown):
            bench.run("echo ran >count", rerun_if_lost=False)
    assert not bench.is_alive(child)
    assert not bench.launches()
    assert not bench.read("count")


def test_a_stop_is_never_taken_for_the_commands_own_exit(bench):
    launch = bench.orphan("trap 'exit 0' TERM; " + bench.GATED)
    asyncio.run(end(launch, bench.folder))
    assert inspect(launch, bench.folder).status == "lost"


def test_a_recycled_pid_is_left_alone(bench):
    launch = bench.orphan()
    asyncio.run(end(launch, bench.folder))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        recycled = replace(launch, pid=stranger.pid)
        assert inspect(recycled, bench.folder).status == "lost"
        asyncio.run(end(recycled, bench.folder))
    assert stranger.returncode == 0


def test_another_host_or_boot_proves_nothing(bench):
    launch = bench.orphan()
    assert inspect(replace(launch, host="renamed"), bench.folder).status == "running"
    gone = replace(launch, started="long ago", token="other-1")
    assert inspect(gone, bench.folder).status == "unstarted"
    assert inspect(replace(gone, boot="earlier"), bench.folder).status == "lost"
    assert inspect(replace(gone, host="far away"), bench.folder).status == "elsewhere"


def test_sweeping_keeps_only_what_an_open_intent_needs(bench):
    launch = bench.orphan()
    (bench.folder.spool / "stale-1.out").write_text("raw")
    sweep(History.read(bench.folder), bench.folder)
    assert set(bench.folder.spool.iterdir()) == {raw_files(launch, bench.folder)[0]}


@slow
def test_kills_at_random_instants_repeat_nothing(bench):
    scripts = [f"echo {n} >>count; echo {n}" for n in range(600)]
    chance = random.Random(1)
    for _ in range(10):
        done = bench.read("count")
        engine = bench.engine(*scripts)
        bench.until(lambda: bench.read("count") != done or engine.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, 0.01))
        engine.kill()
        engine.wait()
    results = bench.results(bench.engine(*scripts))
    expected = [f"{n}\n" for n in range(600)]
    assert [result["stdout"]["text"] for result in results] == expected
    assert bench.read("count") == "".join(expected)


def test_setting_the_clock_does_not_lose_a_command_where_there_is_no_proc(bench, monkeypatch):
    monkeypatch.setattr(posix, "LINUX", False)
    system, booted = posix.Posix(), psutil.boot_time()
    before = system.started(os.getpid()), system.boot()
    for module in (psutil, psutil._psplatform):
        monkeypatch.setattr(module, "boot_time", lambda: booted + 3600)
    assert all(before) and (system.started(os.getpid()), system.boot()) == before
