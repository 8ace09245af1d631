"""`gpus`: gives each GPU to one command at a time, across all of this user's runs here.

An engine locks the GPUs that it uses. A command can outlive its engine and that lock, so a claim
file next to the lock names the command, and reserves the GPU for as long as it runs.
"""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import takewhile
from pathlib import Path

import filelock
import msgspec
from msgspec.structs import replace

from saage.config import saage_home
from saage.errors import StepError, UsageError, is_exhaustion
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.records import Notice
from saage.shell import commands

VARIABLE = "CUDA_VISIBLE_DEVICES"
_POLL_SECONDS = 0.1


class Claim(msgspec.Struct, frozen=True):
    run: str  # its folder
    step: str


class Slots(msgspec.Struct, frozen=True):
    devices: list[str]
    since: float  # on the run's clock


_SLOTS = Kind("gpus", Slots)


@asynccontextmanager
async def reserved(
    effects: Effects, count: int, environment: Mapping[str, str]
) -> AsyncIterator[tuple[Effects, str]]:
    """Yields the command's effects, with its timeout restarted after the wait, and the GPU ids."""
    folder, pool = effects.recorder.folder, _Pool(effects)
    launch, slots = effects.intent(commands.LAUNCH), effects.at("gpus").recorded(_SLOTS)
    steps_with_gpus(effects).add(effects.step)
    outer = replace(effects, limits=tuple(t for t in effects.limits if t.path != effects.step))
    is_over = effects.part in effects.recorder.history.steps[effects.step].effects or (
        launch is not None and commands.inspect(launch, folder).status == "finished"
    )
    try:
        if slots is None or not (launch or is_over):
            devices = await pool.take(outer, await _visible(count, environment), count)
            slots = effects.at("gpus").record(_SLOTS, Slots(devices, effects.recorder.clock()))
        elif not is_over:
            await pool.take(outer, slots.devices, len(slots.devices))
        own = (t._replace(since=slots.since) for t in effects.limits if t.path == effects.step)
        yield replace(outer, limits=(*outer.limits, *own)), ",".join(slots.devices)
    finally:
        pool.release()


def steps_with_gpus(effects: Effects) -> set[str]:
    """The paths of the commands that have reserved GPUs under this engine."""
    return effects.recorder.shared(steps_with_gpus, set)


async def _visible(count: int, environment: Mapping[str, str]) -> list[str]:
    if (listed := environment.get(VARIABLE)) is not None:
        source = f"{VARIABLE}={listed} lists"
    elif program := shutil.which("nvidia-smi", path=environment.get("PATH")):
        source, listed = (
            "nvidia-smi lists",
            await asyncio.to_thread(_query_gpus, program, environment),
        )
    else:
        raise StepError("exit", f"it needs a GPU, but there is no nvidia-smi and no {VARIABLE}")
    # CUDA stops at the first name that is not valid, such as -1.
    is_valid = re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch
    devices = list(dict.fromkeys(takewhile(is_valid, map(str.strip, listed.split(",")))))
    if len(devices) < count:
        wanted = "1 GPU" if count == 1 else f"{count} GPUs"
        raise StepError("exit", f"it needs {wanted}, but {source} {len(devices)}")
    return devices


def _query_gpus(program: str, environment: Mapping[str, str]) -> str:
    query = [program, "--query-gpu=index", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, env=environment, input=b"", capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        if is_exhaustion(error):
            raise
        raise StepError("exit", f"it needs a GPU, but nvidia-smi failed: {error}") from None
    said = (answer.stdout or answer.stderr).decode(errors="replace").strip()
    if answer.returncode:
        raise StepError("exit", f"it needs a GPU, but nvidia-smi failed: {said[:300]}")
    return ",".join(said.split())


class _Pool:
    def __init__(self, effects: Effects) -> None:
        self._recorder, self._path = effects.recorder, effects.path
        self._claim = Claim(str(effects.recorder.folder.path), effects.path)
        # A home folder may be shared between machines, and each Slurm job counts its GPUs from 0.
        machine = socket.gethostname() + os.environ.get("SLURM_JOB_ID", "")
        self._folder = saage_home() / "gpus" / machine
        self._held: dict[str, filelock.BaseFileLock] = {}
        self._orphans: dict[Claim, commands.Launch | None] = {}

    async def take(self, effects: Effects, devices: list[str], count: int) -> list[str]:
        """Takes all `count` GPUs or none, so that two commands cannot deadlock."""
        has_notified = False
        while True:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                for device in devices:
                    if self._hold(device) and len(self._held) == count:
                        return list(self._held)
            except OSError as error:
                raise self._recorder.storage_halt(error) from None
            self.release()
            if not has_notified:
                text = f"{self._path}: waiting for {'a GPU' if count == 1 else f'{count} GPUs'}"
                self._recorder.append(Notice(path=effects.step, text=text, warning=False))
                has_notified = True
            await effects.pause(_POLL_SECONDS)

    def release(self) -> None:
        for device, lock in self._held.items():
            if self._path not in self._recorder.history.intents:
                self._file(device).unlink(missing_ok=True)
            lock.release()
        self._held.clear()

    def _hold(self, device: str) -> bool:
        file = self._file(device)
        lock = filelock.FileLock(file.with_suffix(".lock"), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        with suppress(FileNotFoundError, msgspec.DecodeError):
            claim = msgspec.json.decode(file.read_bytes(), type=Claim)
            if claim != self._claim and self._is_still_running(claim):
                lock.release()
                return False
        self._held[device] = lock
        file.write_bytes(msgspec.json.encode(self._claim))
        return True

    def _is_still_running(self, claim: Claim) -> bool:
        folder = RunFolder(Path(claim.run))
        if claim not in self._orphans:
            self._orphans[claim] = None
            with suppress(UsageError):  # the run is gone, or unreadable
                history = History.read(folder)
                self._orphans[claim] = commands.launches(history, folder).get(claim.step)
        launch = self._orphans[claim]
        return launch is not None and commands.inspect(launch, folder).status == "running"

    def _file(self, device: str) -> Path:
        return self._folder / f"{device.replace('/', '-')}.json"
