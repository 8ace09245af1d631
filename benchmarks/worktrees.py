"""Measures worktrees on the real engine: `python benchmarks/worktrees.py [PART]...`.

The parts are size and cost.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

FEW, MANY = 5, 55  # rounds


def git(folder: Path, words: str) -> None:
    settings = ["-c", "user.name=b", "-c", "user.email=b@example.com", "-c", "gc.auto=0"]
    subprocess.run(["git", *settings, *words.split()], cwd=folder, check=True, capture_output=True)


@contextmanager
def repository(files: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "work")
        for number in range(files):
            file = folder / str(number // 100) / f"{number}.txt"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{number}\n" * 20)
        time.sleep(1)  # else git reads again each file that is as new as its index
        for words in ("init -q", "-c core.bigFileThreshold=1 add -A", "commit -qm all"):
            git(folder, words)
        yield folder


def run(folder: Path, *steps: dict[str, Any]) -> dict[str, Any]:
    """The store that the steps leave."""
    (folder / "flow.yaml").write_text(json.dumps({"workflow": steps}))
    command = [sys.executable, "-m", "saage", "run", "flow.yaml", "--json", "-q"]
    environment = {**os.environ, "SAAGE_HOME": str(folder.parent / "home")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"the run failed:\n{done.stderr}")
    shared: dict[str, Any] = json.loads(done.stdout)["shared"]
    return shared


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds on the clock, and the CPU seconds of the processes that it started."""

    def now() -> tuple[float, float]:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), used.ru_utime + used.ru_stime

    before = now()
    work()
    after = now()
    return after[0] - before[0], after[1] - before[1]


def size() -> None:
    edits = [
        {"id": name, "type": "command", "worktree": True, "run": "echo more >> 0/0.txt"}
        for name in ("first", "second")
    ]
    for files in (100, 10_000, 100_000):
        with repository(files) as folder:
            plain = ("worktree add -q --detach ../plain", "worktree remove ../plain")
            floor = sum(timed(partial(git, folder, words))[0] for words in plain)
            metrics = run(folder, *edits)["step_metrics"]
        first, second = (metrics[edit["id"]]["wall_seconds"] for edit in edits)
        print(
            f"{files:,} files: first step {first:.2f} s, second {second:.2f} s; "
            f"`git worktree add` and `remove` alone {floor:.2f} s"
        )


def climb(folder: Path, goal: str, rounds: int) -> None:
    """Each round scores higher, so `max` keeps every experiment and `min` drops it."""
    (folder / "0/0.txt").write_text("0")
    step = {
        "id": "climb",
        "type": "hill_climb",
        "metric": "score",
        "goal": goal,
        "max_iterations": rounds,
        "propose": {"id": "idea", "type": "command", "run": "echo {{ iteration }} >0/0.txt"},
        "evaluate": {
            "id": "eval",
            "type": "command",
            "run": "cat 0/0.txt",
            "set": {"score": "(.+)"},
        },
    }
    run(folder, step)


def cost() -> None:
    """What one more experiment costs in 10,000 files. The medians of five tries."""
    with repository(10_000) as folder:
        for name, goal in (("dropped", "min"), ("kept", "max")):
            status, each = [], []
            for _ in range(5):
                status += [timed(partial(git, folder, "status")) for _ in range(10)]
                few, many = (timed(partial(climb, folder, goal, n)) for n in (FEW, MANY))
                each.append([(b - a) / (MANY - FEW) for a, b in zip(few, many, strict=True)])
            for column, clock in enumerate(("on the clock", "of CPU")):
                one, floor = (median(row[column] for row in rows) for rows in (each, status))
                print(
                    f"a {name} experiment: {one * 1000:.0f} ms {clock}, "
                    f"{one / floor:.1f} times `git status` ({floor * 1000:.0f} ms)"
                )


def main() -> None:
    parts = {"size": size, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
