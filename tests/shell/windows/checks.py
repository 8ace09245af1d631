"""Run by test_windows.py in a Windows Python."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from saage.errors import UsageError
from saage.runs.effects import TimeLimit
from saage.runs.folder import RunIsLive
from saage.runs.output import CommandOutput, Stream
from saage.shell.commands import OutcomeUnknown, find_shell, inspect, run_command
from saage.shell.launch_state import end

GATED = (
    "import os, time; open('count', 'a').write('ran'); "
    "[time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)]; "
    "os.write(1, b'after'); exit(7)"
)


def orphaning(environment):
    """A script whose child starts a sleeper and exits, so that no parent leads to the sleeper."""
    middle = (
        "import os, subprocess, sys; "
        "sleep = [sys.executable, '-c', 'import time; time.sleep(300)']; "
        f"p = subprocess.Popen(sleep, env={environment}); "
        "open('pids', 'w').write(str(p.pid))"
    )
    return f"import subprocess, sys; subprocess.call([sys.executable, '-c', {middle!r}]); {GATED}"


UNMARKED = orphaning("{'SYSTEMROOT': os.environ['SYSTEMROOT']}")


@pytest.fixture(autouse=True)
def standin(tmp_path, monkeypatch):
    launcher = tmp_path / "shell.cmd"
    launcher.write_text(f'@"{sys.executable}" "{Path(__file__).with_name("standin_shell.py")}"\n')
    monkeypatch.setenv("SAAGE_SHELL", str(launcher))


def test_a_result_is_recorded(bench):
    script = (
        "import os; os.write(1, os.environ['WORD'].encode()); os.write(2, b'x' * 5000); exit(3)"
    )
    output = bench.run(script, variables={"WORD": "café"})
    assert (output.exit, output.stdout.text, output.stderr.size) == (3, "café", 5000)
    assert bench.run("exit(9)") == output


def test_large_output_is_kept(bench):
    output = bench.run("import sys; sys.stdout.buffer.write(b'\\n' * 3000000)")
    assert (bench.folder.logs / output.stdout.log).read_bytes() == b"\n" * 3_000_000


def test_a_command_outlives_its_engine_and_is_adopted(bench):
    launch = bench.orphan(GATED)
    assert inspect(launch, bench.folder).status == "running"
    (bench.cwd / "go").touch()
    assert bench.run(GATED) == CommandOutput(7, Stream("after"))
    assert bench.read("count") == "ran"


def test_the_job_is_reopened_and_ended_with_no_engine(bench):
    launch = bench.orphan(UNMARKED)
    (sleeper,) = bench.processes()
    asyncio.run(end(launch, bench.folder))
    bench.until(lambda: not bench.is_alive(sleeper))
    assert inspect(launch, bench.folder).status == "lost"


def test_what_outlived_its_shell_is_ended(bench):
    launch = bench.orphan(orphaning("None"))
    (sleeper,) = bench.processes()
    shell = psutil.Process(launch.pid)
    for process in (*shell.children(), shell):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    bench.until(lambda: inspect(launch, bench.folder).status == "lost")
    with pytest.raises(OutcomeUnknown):
        bench.run(GATED, rerun_if_lost=False)
    bench.until(lambda: not bench.is_alive(sleeper))


def test_a_timeout_ends_the_tree(bench):
    async def main():
        effects.recorder.clock = lambda: 0.0
        limited = effects.limited(TimeLimit("step", 0.05, 0.0))
        task = asyncio.ensure_future(run_command(limited, bench.command(UNMARKED)))
        await bench.reached(lambda: bench.read("count"))
        (sleeper,) = bench.processes()
        effects.recorder.clock = lambda: 1.0
        assert (await task).timed_out
        return sleeper

    with bench.step() as effects:
        sleeper = asyncio.run(main())
    bench.until(lambda: not bench.is_alive(sleeper))


def test_without_git_there_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.delenv("SAAGE_SHELL")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="Git for Windows"):
        find_shell()


def test_the_lock_has_one_owner_and_is_freed_by_death(bench):
    holding = (
        "from saage.runs.folder import RunFolder\n"
        "with RunFolder.find('test').owned(): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holding], **pipes) as owner:
        owner.stdout.readline()
        with pytest.raises(RunIsLive), bench.folder.owned():
            pass
        owner.kill()
    bench.until(lambda: not bench.folder.is_live())


def test_a_torn_ledger_line_is_dropped(bench):
    with bench.step():
        whole = bench.folder.ledger.read_bytes()
    bench.folder.ledger.write_bytes(whole + b'{"t":"inte')
    assert bench.run("exit(4)").exit == 4
    assert bench.run("exit(5)").exit == 4
    assert b"\r" not in bench.folder.ledger.read_bytes()
