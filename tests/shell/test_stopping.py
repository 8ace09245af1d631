import asyncio
import os
import shlex
import signal
import sys
import time

import pytest

from saage.runs.effects import TimeLimit, TimeUp
from saage.runs.output import CommandOutput, Stream
from saage.shell.commands import inspect, raw_files, run_command
from saage.shell.launch_state import end

PYTHON = shlex.quote(sys.executable)
LEAVE = "import os; os.setsid(); os.execvp('sleep', ['sleep', '300'])"
DAEMON = "import os; os.setsid(); os.fork() and os._exit(0); os.execvp('sleep', ['sleep', '300'])"
NOTE = "print(os.getpid(), file=open('pids', 'a'), flush=True); os.execvp"
TREE = f"""
echo partial
(env -i sleep 300 & echo $! >>pids)
env -i {PYTHON} -S -c "{LEAVE.replace("os.execvp", NOTE)}" &
{PYTHON} -S -c "{DAEMON.replace("os.execvp", NOTE)}"
sleep 300 & echo $! >>pids
wait
echo went on >count
"""
STUBBORN = "trap 'echo asked >asked' TERM; echo $$ >pids; while :; do sleep 0.02 || :; done"


async def started(bench, effects, script, pids):
    task = asyncio.ensure_future(run_command(effects, bench.command(script)))
    await bench.reached(lambda: len(bench.read("pids").split()) == pids)
    return task, bench.processes()


def with_limit(effects, path):
    """A limit that runs out soon after the returned function is called, and never before."""
    now = [0.0]
    effects.recorder.clock = lambda: now[0]
    return effects.limited(TimeLimit(path, 0.02, 0.0)), lambda: now.insert(0, 1.0)


def test_its_own_timeout_ends_the_tree_and_is_a_result(bench):
    async def main():
        limited, expire = with_limit(effects, "step")
        task, processes = await started(bench, limited, TREE, 4)
        expire()
        return await task, processes

    with bench.step() as effects:
        output, processes = asyncio.run(main())
    assert output == CommandOutput(124, Stream("partial\n"), timed_out=True) == bench.run("true")
    assert not any(map(bench.is_alive, processes))
    assert not bench.read("count")


@pytest.mark.parametrize("reason", [TimeUp, asyncio.CancelledError])
@pytest.mark.parametrize("start", ["", ": /dev/stderr"])
def test_an_interrupted_command_has_no_result_and_runs_again(bench, reason, start):
    async def main():
        limited, expire = with_limit(effects, "")
        task, processes = await started(bench, limited, start + TREE, 4)
        raw = raw_files(bench.launch(), bench.folder)[0]
        expire() if reason is TimeUp else task.cancel()
        with pytest.raises(reason):
            await task
        assert not any(map(bench.is_alive, processes))
        return bench.folder.logs / raw.name

    with bench.step(secrets={"WORD": "partial\n"}) as effects:
        assert asyncio.run(main()).read_text() == "[masked:WORD]"
    assert not list(bench.folder.spool.iterdir())
    assert bench.run("echo again").stdout.text == "again\n"


@pytest.mark.parametrize("is_hurried", [False, True])
def test_a_command_that_ignores_the_request_is_killed(bench, monkeypatch, is_hurried):
    monkeypatch.setattr("saage.shell.processes.GRACE_SECONDS", 600 if is_hurried else 0.1)

    async def main():
        task, (process,) = await started(bench, effects, STUBBORN, 1)
        task.cancel()
        if is_hurried:
            await bench.reached(lambda: bench.read("asked"))
            task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not bench.is_alive(process)

    with bench.step() as effects:
        asyncio.run(main())
    assert not bench.launches()


@pytest.mark.parametrize("size", [1, 3_000_000])
def test_a_command_that_had_finished_keeps_its_result(bench, size):
    script = f"echo $$ >pids; until [ -e go ]; do sleep 0.02; done; head -c {size} /dev/zero"

    async def main():
        task, _ = await started(bench, effects, script, 1)
        (bench.cwd / "go").touch()
        bench.until(lambda: inspect(bench.launch(), bench.folder).status == "finished")
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()

    with bench.step() as effects:
        asyncio.run(main())
    assert bench.run("exit 9").exit == 0


def test_stopping_needs_no_engine(bench):
    launch = bench.orphan(TREE, sign="pids")
    bench.until(lambda: len(bench.read("pids").split()) == 4)
    processes = bench.processes()
    asyncio.run(end(launch, bench.folder))
    assert not any(map(bench.is_alive, processes))


def test_a_job_that_an_earlier_command_submitted_is_left_alone(bench):
    submits = ["nohup env -i sleep 300 & echo $! >>jobs", f'{PYTHON} -S -c "{DAEMON}"']
    submits[1] = submits[1].replace("os.execvp", NOTE.replace("pids", "jobs"))

    async def main():
        for number, script in enumerate(submits):
            await run_command(effects.at(str(number)), bench.command(script))
        task, _ = await started(bench, effects, "sleep 300 & echo $! >pids; wait", 1)
        await bench.reached(lambda: len(bench.read("jobs").split()) == 2)
        jobs = bench.processes("jobs")
        task.cancel()
        await asyncio.wait([task])
        assert all(map(bench.is_alive, jobs))

    with bench.step() as effects:
        asyncio.run(main())


def test_killing_the_outer_shell_fails_the_command_and_ends_the_rest(bench):
    async def main():
        task, (process,) = await started(bench, effects, "sleep 300 & echo $! >pids; wait", 1)
        os.kill(bench.launch().pid, signal.SIGKILL)
        assert (await task).exit == 137
        assert not bench.is_alive(process)

    with bench.step() as effects:
        asyncio.run(main())


def test_time_that_is_up_before_the_start_runs_nothing(bench):
    with bench.step() as effects:
        limited = effects.limited(TimeLimit("step", 1, -time.time()))
        output = asyncio.run(run_command(limited, bench.command("echo ran >count")))
    assert output == CommandOutput(124, timed_out=True)
    assert not bench.read("count")


def test_without_proc_the_same_holds_through_psutil(bench, monkeypatch):
    """The way of macOS and the BSDs."""
    for module in ("posix", "processes"):
        monkeypatch.setattr(f"saage.shell.{module}.LINUX", False)

    async def main():
        task, processes = await started(bench, effects, TREE, 4)
        assert inspect(bench.launch(), bench.folder).status == "running"
        task.cancel()
        await asyncio.wait([task])
        assert not any(map(bench.is_alive, processes))

    with bench.step() as effects:
        asyncio.run(main())


def test_a_command_may_clean_up_when_it_is_stopped(bench):
    script = "trap 'sleep 0.1 && echo saved >count; exit' TERM; sleep 300 & echo $! >pids; wait"
    asyncio.run(end(bench.orphan(script, sign="pids"), bench.folder))
    assert bench.read("count") == "saved\n"
