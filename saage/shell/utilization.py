"""How busy the GPUs and processors are while a command runs."""

from __future__ import annotations

import os
import shutil
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress

INTERVAL_SECONDS = 1.0
FIRST_SAMPLE_SECONDS = 2.0
PATIENCE_SECONDS = 10.0
_QUERY = ("--query-gpu=index,uuid,utilization.gpu", "--format=csv,noheader,nounits")


class Sampler:
    """Samples in a thread of its own, so that a stuck driver holds up nothing."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._gpu: list[float] = []
        self._load: list[float] = []
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._has_sampled = threading.Event()
        self._stopped = threading.Event()
        self._query: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._thread.ident is None:
            self._sample_load()
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._query is not None:
            self._query.kill()

    def summary(self) -> dict[str, float | None]:
        """Blocks a moment if the command was quicker than the first sample."""
        if self._thread.is_alive():
            self._has_sampled.wait(FIRST_SAMPLE_SECONDS)
        return {
            "gpu_util_avg": _mean(self._gpu),
            "gpu_util_max": max(self._gpu, default=None),
            "load_avg": _mean(self._load),
        }

    def _sample(self) -> None:
        program = shutil.which("nvidia-smi", path=self._environment.get("PATH"))
        while True:
            with suppress(OSError):
                if program is not None:
                    self._sample_gpus(program)
            self._has_sampled.set()
            if self._stopped.wait(INTERVAL_SECONDS):
                return
            self._sample_load()

    def _sample_load(self) -> None:
        with suppress(OSError):
            if hasattr(os, "getloadavg"):
                self._load.append(os.getloadavg()[0])

    def _sample_gpus(self, program: str) -> None:
        with subprocess.Popen(
            [program, *_QUERY],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=self._environment,
        ) as query:
            self._query = query
            try:
                table, _ = query.communicate(
                    timeout=0 if self._stopped.is_set() else PATIENCE_SECONDS
                )
            except subprocess.TimeoutExpired:
                query.kill()
                return
        visible = self._environment.get("CUDA_VISIBLE_DEVICES")
        busy = _mean(_utilisations(table.decode(errors="replace"), visible))
        if busy is not None:
            self._gpu.append(busy)


def _utilisations(table: str, visible: str | None) -> list[float]:
    """nvidia-smi ignores CUDA_VISIBLE_DEVICES, which lists indexes or the starts of UUIDs."""
    rows = [[cell.strip() for cell in line.split(",")] for line in table.splitlines()]
    rows = [row for row in rows if len(row) == 3]
    if visible is not None:
        chosen = []
        for name in map(str.strip, visible.split(",")):
            named = [row for row in rows if name == row[0] or (name and row[1].startswith(name))]
            if len(named) != 1:
                break  # CUDA too stops at the first name that is not valid
            chosen += named
        rows = chosen
    return [float(row[2]) for row in rows if row[2].isdecimal()]  # else "[N/A]" or the like


def _mean(values: list[float]) -> float | None:
    return round(sum(values) / len(values), 2) if values else None
