"""Slurm, through sbatch, squeue and scancel. The run's folder must be on a shared disk.

The command is not in the batch script, but in a ticket in the spool, which the job takes by
renaming it. Whoever deletes the ticket first knows that the command will never run.
"""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from saage.config import SLURM_TIME, SlurmSpec
from saage.errors import StepError
from saage.shell.base import Job
from saage.shell.clusters.base import PREFIX, JobStatus, NoAnswer, QueueFull, refresh
from saage.shell.launch_state import BEGUN, NOTES, RECEIPT, SIZES, TICKET, exit_code
from saage.shell.relay import ERR, EXIT, OUT
from saage.shell.script import Command, node_shell, quoted, shell_text, without_relay
from saage.values import seconds

_PATIENCE_SECONDS = 300  # Slurm's programs give up by themselves well before this
_NO_OUTPUT = (
    "ended, but its exit code and output did not arrive. Either its shell was killed, "
    "or its node cannot write to the run's folder: SAAGE_HOME must be on a shared disk"
)
_ENDINGS = {
    "COMPLETED": JobStatus("ended", _NO_OUTPUT),
    "FAILED": JobStatus("ended", _NO_OUTPUT),
    "TIMEOUT": JobStatus("timed_out", "was ended by Slurm at its time limit; raise `time`"),
    "DEADLINE": JobStatus("timed_out", "was ended by Slurm at its deadline"),
    "OUT_OF_MEMORY": JobStatus("failed", "ran out of memory, and Slurm killed it; raise `mem`"),
    "CANCELLED": JobStatus("cancelled", "was cancelled from outside saage"),
    "PREEMPTED": JobStatus("lost", "was pre-empted"),
    "NODE_FAIL": JobStatus("lost", "lost its node"),
    "BOOT_FAIL": JobStatus("lost", "was given a node that failed to boot"),
}
# Slurm's messages in a job's own log, the only evidence left once Slurm has forgotten the job.
_LAST_WORDS = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION|DUE TO JOB REQUEUE": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "oom.kill|[Ee]xceeded job memory limit": "OUT_OF_MEMORY",
    "CANCELLED AT": "CANCELLED",
}
_STUCK = re.compile(r"held|^Partition(Time|Node|Config)|BadConstraints|NeverSatisfied", re.I)
_UNSURE = re.compile(
    r"timed out|Unable to contact|Zero Bytes|temporarily|standby mode|Communication|Connection"
    r"|Unexpected message|Transport endpoint",
    re.I,
)
# These would hide a job from squeue or scancel, or pass on the engine's own allocation.
_UNWANTED = re.compile(
    r"(SQUEUE|SCANCEL)_|SBATCH_(WAIT|ARRAY_INX|CLUSTERS)$|SLURM_(?!CONF|JWT$|CLUSTERS$)"
    r"|CUDA_VISIBLE_DEVICES$"
)


class Slurm:
    def __init__(self, spec: SlurmSpec, spool: str) -> None:
        self._spec, self._spool = spec, spool

    def submit(self, name: str, job: Job, command: Command) -> None:
        stem = self._spool + name
        Path(stem + TICKET).write_bytes(_ticket(name, command, stem))
        ticket, begun = quoted(stem + TICKET), quoted(stem + BEGUN)
        script = (
            f"#!/bin/sh\n[ -e {begun} ] || mv {ticket} {begun} || exit\n"
            f"exec {node_shell()} -c {quoted(f'. {begun}')}\n"
        )
        arguments = self._arguments(name, command)
        with open(stem + RECEIPT, "wb") as receipt:
            _try_lock(receipt)  # sbatch inherits the lock, so a resume can tell if it still runs
            done = _run(arguments, command.environment, os.fsencode(script), receipt)
        if done.returncode == 0:
            return
        said = _complaint(done)
        if "MaxSubmit" in said:
            raise QueueFull(said)
        if done.returncode < 0 or _UNSURE.search(said) or not self.withdraw(name):
            raise NoAnswer(said)
        raise StepError("job_failed", f"Slurm refused the job for {job.executor}: {said}")

    def jobs(self) -> dict[str, JobStatus]:
        # By user and not by id, since squeue fails on an id that it has forgotten.
        table = _ask("squeue", "--all", "--noheader", "--states=all", "--format=%T|%j|%r")
        rows = re.findall(rf"^(\w+)\|({PREFIX}\w+)\|(.*)", table, re.MULTILINE)
        return {name: _ENDINGS.get(state) or _active(state, why) for state, name, why in rows}

    def trace(self, name: str) -> JobStatus | None:
        stem = self._spool + name
        with suppress(FileNotFoundError), open(stem + RECEIPT, "r+b") as receipt:
            if not _try_lock(receipt):
                return JobStatus("queued")
        with suppress(FileNotFoundError):
            notes = Path(stem + NOTES).read_text(errors="replace")
            for words, state in _LAST_WORDS.items():
                if re.search(words, notes):
                    return _ENDINGS[state]
        return _ENDINGS["COMPLETED"] if self._sizes(name) else None

    def withdraw(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            os.unlink(self._spool + name + TICKET)
            return True
        return name + BEGUN not in os.listdir(self._spool)

    def cancel(self, name: str) -> None:
        # By name, since Slurm gives an id out again.
        _ask("scancel", "--quiet", f"--name={name}")

    def fetch(self, name: str) -> None:
        """The job writes to the spool itself."""

    def collect(self, name: str, job: Job) -> int | None:
        stem = self._spool + name
        if not (sizes := self._sizes(name)):
            return None
        for suffix, size in zip((OUT, ERR), sizes, strict=True):
            with open(stem + suffix, "rb") as file:  # NFS refreshes a file when it is opened
                if os.fstat(file.fileno()).st_size < size:
                    return None
        return exit_code(stem)

    def _sizes(self, name: str) -> list[int]:
        """The sizes of the job's output files, which it writes as its last act."""
        refresh(self._spool)
        with suppress(FileNotFoundError):
            line = Path(self._spool + name + SIZES).read_bytes()
            if re.fullmatch(rb"\d+ \d+\n", line):
                return [int(size) for size in line.split()]
        return []

    def _arguments(self, name: str, command: Command) -> list[str]:
        spec = self._spec
        notes = self._spool + name + NOTES
        notes = notes.replace("\\", "\\\\") if "\\" in notes else notes.replace("%", "%%")
        wanted = {
            "partition": spec.partition,
            "account": spec.account,
            "time": spec.time and _time_limit(spec.time),
            "mem": spec.mem,
            "cpus-per-task": spec.cpus > 1 and spec.cpus,
            "gres": command.gpus
            and ":".join(filter(None, ("gpu", spec.gpu_type, str(command.gpus)))),
        }
        fixed = {"job-name": name, "chdir": os.path.abspath(command.cwd), "export": "ALL"}
        fixed |= {"output": notes, "error": notes, "open-mode": "truncate"}
        return [
            "sbatch",
            *(f"--{key}={value}" for key, value in wanted.items() if value),
            *spec.options,  # the last of two options wins
            *(f"--{key}={value}" for key, value in fixed.items()),
        ]


def _ticket(name: str, command: Command, stem: str) -> bytes:
    """A job that Slurm requeues runs this again, and only that run's stdout may count."""
    out, err, code, sizes = (quoted(stem + suffix) for suffix in (OUT, ERR, EXIT, SIZES))
    exports = {k: v for k, v in command.variables.items() if k != "CUDA_VISIBLE_DEVICES"}
    before = (
        f"exec 9>/dev/null; rm -f {sizes} {code}; : >{out}\n"
        f"[ -z \"$SLURM_RESTART_COUNT\" ] || echo 'saage: Slurm has requeued this job' >>{err}\n"
    )
    after = f'echo $(wc -c <{out}) $(wc -c <{err}) >{sizes}; exit "$(cat {code})"\n'
    text = shell_text(command, {**exports, "SAAGE_JOB": name}, node_shell(), stem)
    return os.fsencode(before) + without_relay(text, stem) + os.fsencode(after)


def _time_limit(time: float | str) -> str:
    return str(time if re.fullmatch(SLURM_TIME, str(time)) else math.ceil(seconds(time) / 60))


def _active(state: str, why: str) -> JobStatus:
    """For every state not known to be final, so that saage waits through an unfamiliar one."""
    if state != "PENDING":
        return JobStatus("running")
    return JobStatus("queued", f"cannot start as things are: {why}" if _STUCK.search(why) else "")


def _ask(program: str, *arguments: str) -> str:
    if sys.platform == "win32":
        raise NoAnswer("Slurm's programs do not run on Windows")
    # Slurm's programs get no more than they need, and so no provider's key.
    needed = re.compile(r"SLURM_|MUNGE_|LD_|KRB5|(PATH|HOME|USER|LOGNAME|TZ)$")
    environment = {name: value for name, value in os.environ.items() if needed.match(name)}
    done = _run([program, f"--user={os.getuid()}", *arguments], environment)
    if done.returncode != 0:
        raise NoAnswer(_complaint(done))
    return done.stdout.decode(errors="replace")


def _run(
    arguments: list[str],
    environment: Mapping[str, str],
    stdin: bytes = b"",
    stdout: IO[bytes] | int = subprocess.PIPE,
) -> subprocess.CompletedProcess[bytes]:
    if (program := shutil.which(arguments[0])) is None:
        raise NoAnswer(f"there is no `{arguments[0]}` on PATH; run saage on a login node")
    try:
        return subprocess.run(
            [program, *arguments[1:]],
            input=stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env={name: value for name, value in environment.items() if not _UNWANTED.match(name)},
            timeout=_PATIENCE_SECONDS,
            start_new_session=True,  # out of reach of Ctrl-C
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(str(error)) from None


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    lines = done.stderr.decode(errors="replace").strip().splitlines()[-5:]
    return "; ".join(lines) or f"{done.args[0]} ended with status {done.returncode}"


def _try_lock(file: IO[bytes]) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # on a disk with no locks, only the ticket guards against two runs
            return not isinstance(error, BlockingIOError)
    return True
