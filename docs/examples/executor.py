"""An executor plug-in that runs each job as a background process, with its state in a folder.

A real executor should also report a job whose process or machine has died as `lost`.
"""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from saage.shell.clusters import Command, Job, JobStatus, PluginSpec
from saage.shell.clusters.base import Phase

# Whoever makes the job's folder first, this script or `withdraw`, decides whether it runs.
SCRIPT = """mkdir "$1" || exit; echo $$ >"$1/pid"
bash -c "$3" >>"$2.out" 2>>"$2.err"; echo $? >"$1/new"; mv "$1/new" "$1/exit"
"""


class Background:
    def __init__(self, spec: PluginSpec, spool: str) -> None:
        self.folder, self.spool = Path(spec.settings["folder"]).expanduser(), spool

    def submit(self, name: str, job: Job, command: Command) -> None:
        arguments = [self.folder / name, self.spool + name, command.script]
        subprocess.run(
            ["setsid", "--fork", "sh", "-c", SCRIPT, "sh", *arguments],
            cwd=command.cwd,
            env={**command.environment, **command.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )

    def jobs(self) -> dict[str, JobStatus]:
        self.folder.mkdir(parents=True, exist_ok=True)
        return {job.name: JobStatus(self.phase(job)) for job in self.folder.iterdir()}

    def phase(self, job: Path) -> Phase:
        files = os.listdir(job)
        if "exit" in files:
            return "ended"
        return "cancelled" if "cancelled" in files else "running"

    def trace(self, name: str) -> JobStatus | None:
        return None

    def withdraw(self, name: str) -> bool:
        try:
            (self.folder / name).mkdir()
        except FileExistsError:
            return False
        (self.folder / name / "cancelled").touch()
        return True

    def cancel(self, name: str) -> None:
        job = self.folder / name
        with suppress(FileNotFoundError, ProcessLookupError, ValueError):
            if self.phase(job) == "running":
                os.killpg(int((job / "pid").read_text()), signal.SIGKILL)
                (job / "cancelled").touch()

    def fetch(self, name: str) -> None:
        """The job writes to the spool itself."""

    def collect(self, name: str, job: Job) -> int | None:
        return int((self.folder / name / "exit").read_text())
