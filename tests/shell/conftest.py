import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support.project import is_alive, wait_until
from support.recording import open_step

from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.shell.commands import Command, launches, run_command
from saage.shell.launch_state import end

HERE = Path(__file__).parent


class Bench:
    """A workspace and one run, with ways to start commands in this process or in another."""

    GATED = (
        "echo ran >>count; echo before; until [ -e go ]; do sleep 0.02; done; echo after; exit 7"
    )

    def __init__(self, cwd):
        self.cwd = cwd
        self.folder = RunFolder.create("test")
        self.engines = []
        self.watched = []

    def command(self, script, **options):
        options = {"cwd": self.cwd, "environment": os.environ} | options
        return Command(script, script, **options)

    @contextmanager
    def step(self, secrets=None):
        with open_step(secrets=secrets) as effects, effects.recorder.closing:
            yield effects
            effects.recorder.sync_now()

    def run(self, script, secrets=None, **options):
        with self.step(secrets) as effects:
            return asyncio.run(run_command(effects, self.command(script, **options)))

    def engine(self, *scripts, prefix=(), popen=None, **options):
        arguments = json.dumps({"scripts": scripts, **options})
        engine = subprocess.Popen(
            [*prefix, sys.executable, HERE / "driver.py", arguments],
            cwd=self.cwd,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2]))},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **(popen or {}),
        )
        self.engines.append(engine)
        return engine

    def results(self, engine):
        output, errors = engine.communicate(timeout=120)
        assert engine.returncode == 0, errors
        return [json.loads(line) for line in output.splitlines()]

    def orphan(self, script=GATED, sign="count"):
        """Kill an engine in mid-command; the launch that it leaves."""
        engine = self.engine(script)
        self.until(lambda: self.read(sign))
        engine.kill()
        engine.wait()
        return self.launch()

    def launch(self):
        return self.launches()["step"]

    def launches(self):
        return launches(History.read(self.folder), self.folder)

    def read(self, name):
        path = self.cwd / name
        return path.read_text() if path.exists() else ""

    def processes(self, name="pids"):
        """Those whose pids a command wrote down. Any that a test leaves is killed after it."""
        found = [psutil.Process(int(pid)) for pid in self.read(name).split()]
        self.watched += found
        return found

    is_alive = staticmethod(is_alive)
    until = staticmethod(wait_until)

    async def reached(self, condition):
        await asyncio.to_thread(self.until, condition)

    def close(self):
        for engine in self.engines:
            with engine:
                engine.kill()
        for process in self.watched:
            with suppress(psutil.Error):
                process.kill()
        if self.folder.ledger.exists():
            for launch in self.launches().values():
                asyncio.run(end(launch, self.folder))


@pytest.fixture
def bench(tmp_path, home, request):
    if os.name != "posix" and request.path.parent == HERE:
        pytest.skip("uses POSIX signals and programs")
    bench = Bench(tmp_path)
    yield bench
    bench.close()
