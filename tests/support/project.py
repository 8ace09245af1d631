"""A folder with a flow in it, driven through the command line as a user would."""

import json
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from click.testing import CliRunner

from saage.cli import cli
from saage.config import saage_home

SAAGE = [sys.executable, "-m", "saage"]


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def shared(self):
        return self.json["shared"]

    @property
    def error(self):
        return self.json["error"]


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._processes = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def lines(self, name):
        """A file's lines; none if it does not exist."""
        return self.read(name).splitlines() if (self.folder / name).exists() else []

    def flow(self, text, script=None):
        self.write("flow.yaml", text)
        if script is not None:
            self.write("script.yaml", script)
        return self

    def saage(self, *args, code=None):
        """The CLI in this process, which is quick. Use `spawn` where a real process matters."""
        result = CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False)
        outcome = Outcome(result.exit_code, result.stdout, result.stderr)
        assert code in (None, outcome.code), outcome.stderr
        return outcome

    def run(self, *args, code=0):
        """`saage run` of flow.yaml as the run `r`, scripted if there is a script.yaml."""
        return self.saage(*self.run_args(*args), code=code)

    def resume(self, *args, code=0):
        return self.saage("resume", "r", "--json", *args, code=code)

    def run_args(self, *args):
        scripted = ("--provider", "scripted") if (self.folder / "script.yaml").exists() else ()
        return ("run", "flow.yaml", "--run-id", "r", "--json", *scripted, *args)

    def spawn(self, *args, **popen):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*SAAGE, *map(str, args)]
        process = subprocess.Popen(command, cwd=self.folder, text=True, **pipes | popen)
        self._processes.append(process)
        return process

    def run_folder(self, run_id="r"):
        return saage_home() / "runs" / run_id

    def ledger(self, run_id="r"):
        lines = (self.run_folder(run_id) / "ledger.jsonl").read_bytes().split(b"\n")[:-1]
        return [json.loads(line) for line in lines]

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                process.terminate()
                process.wait(30)
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()


def finish(process, timeout=90):
    stdout, stderr = process.communicate(timeout=timeout)
    return Outcome(process.returncode, stdout, stderr)


def wait_until(condition, timeout=60):
    """Asks less often as time passes, so as to leave the cores to what it waits for."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "the condition never held"
        time.sleep(min(0.01 + waited / 8, 0.1))
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(process):
    process.kill()
    process.wait()
