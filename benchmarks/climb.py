"""Measures hill_climb on the real engine: `python benchmarks/climb.py [PART]...`.

The parts are noise and throughput. Commands stand in for the proposer, so no model is needed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROUNDS = 12
# A normal draw with a standard deviation of 1, fixed by the seed, the round and the repeat.
NOISY = (
    "import random, sys; random.seed(' '.join(sys.argv)); "
    "print('score=%f' % random.gauss(float(open('level').read()), 1))"
)


@contextmanager
def workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "work")
        folder.mkdir()
        yield folder


def run(folder: Path, *steps: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """The store that the steps leave, and the seconds that the whole of `saage run` took."""
    (folder / "flow.yaml").write_text(json.dumps({"workflow": steps}))
    command = [sys.executable, "-m", "saage", "run", "flow.yaml", "--json", "-q"]
    environment = {**os.environ, "SAAGE_HOME": str(folder.parent / "home")}
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"the run failed:\n{done.stderr}")
    return json.loads(done.stdout)["shared"], time.perf_counter() - began


def climb(propose: str, evaluate: str, **keys: Any) -> dict[str, Any]:
    return {
        "id": "climb",
        "type": "hill_climb",
        "metric": "score",
        "propose": {"id": "idea", "type": "command", "run": propose},
        "evaluate": {"id": "eval", "type": "command", "run": evaluate, "set": {"score": "=(.*)"}},
        **keys,
    }


def kept_rounds(seed: int, repeats: int, planted: float) -> list[int]:
    propose = (
        f"echo {{{{ iteration }}}} >idea; [ {{{{ iteration }}}} != 7 ] || echo {planted} >level"
    )
    evaluate = f'{sys.executable} -S -c "{NOISY}" {seed} {{{{ iteration }}}} {{{{ repeat }}}}'
    with workspace() as folder:
        (folder / "level").write_text("0")
        shared, _ = run(folder, climb(propose, evaluate, max_iterations=ROUNDS, repeats=repeats))
    return [each["round"] for each in shared["results"]["climb"]["experiments"] if each["kept"]]


def noise(climbs: int) -> None:
    greedy, careful = (sum(len(kept_rounds(s, r, 0)) for s in range(climbs)) for r in (1, 3))
    print(
        f"false gains in {climbs} climbs of {ROUNDS} rounds: greedy {greedy}, repeats 3 {careful}"
    )
    found = sum(7 in kept_rounds(seed, 3, 5) for seed in range(climbs))
    print(f"a gain of 5 standard deviations, with repeats 3: found in {found} of {climbs}")


def throughput() -> None:
    rates = {}
    for candidates in (1, 4):
        evaluate = "sleep 2; echo score=$(cat level)"
        step = climb(
            "echo {{ experiment }} >level", evaluate, max_iterations=8, candidates=candidates
        )
        with workspace() as folder:
            (folder / "level").write_text("0")
            shared, seconds = run(folder, step)
        rates[candidates] = len(shared["results"]["climb"]["experiments"]) / seconds * 3600
        print(
            f"{candidates} at once: {rates[candidates]:.0f} experiments an hour ({seconds:.1f} s)"
        )
    print(f"4 against 1: {rates[4] / rates[1]:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["noise", "throughput"])
    parser.add_argument("--climbs", type=int, default=60, help="for each figure under noise")
    options = parser.parse_args()
    parts = {"noise": lambda: noise(options.climbs), "throughput": throughput}
    for part in options.parts:
        parts[part]()


if __name__ == "__main__":
    main()
