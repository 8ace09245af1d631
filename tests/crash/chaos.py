"""Kills real `saage` processes at random instants, and counts what was repeated or left behind.

python tests/crash/chaos.py --kills 1000
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.project import SAAGE, is_alive
from support.standin import Say, StandIn

ROUNDS, ITEMS = 6, 4
FLOW = r"""
shared: {total: 0}
workflow:
  - id: rounds
    type: counting_loop
    max_iterations: "{{ rounds }}"
    body:
      - {id: name, type: assign, values: {round: iteration}}
      - id: each
        type: for_each
        over: range(items) | list
        max_concurrency: 3
        body:
          id: item
          type: command
          run: |
            echo begin {{ round }} {{ item }} >> marks
            sleep 0.01
            echo end {{ round }} {{ item }} >> marks
      - id: fix
        type: retry_loop
        action: {id: work, type: agent, prompt: "{{ round }} {{ iteration }}"}
        check:
          id: test
          type: command
          run: |
            echo check {{ round }} {{ iteration }} >> marks
            echo total=$(({{ total }} + 1))
            test {{ iteration }} = 2
          set: {total: 'total=(\d+)'}
finally:
  - {id: tidy, type: command, run: "echo {{ run.status }} >> marks"}
""".replace("total: 0", f"total: 0, rounds: {ROUNDS}, items: {ITEMS}")
MARKS = Counter(
    [
        f"{edge} {r + 1} {i}"
        for edge in ("begin", "end")
        for r in range(ROUNDS)
        for i in range(ITEMS)
    ]
    + [
        f"{who} {r + 1} {i}"
        for who in ("check", "tool", "file")
        for r in range(ROUNDS)
        for i in (1, 2)
    ]
    + ["completed"]
)
MODEL_CALLS = ROUNDS * 2 * 2


def answer(request):
    if request.messages[-1]["role"] == "tool":
        assert not any(result.startswith("ERROR") for result in request.tool_results)
        return Say("Done.", delay=0.005)
    task = request.last.splitlines()[0]
    calls = [
        ("append_file", {"path": "notes", "content": f"file {task}\n"}),
        ("run_command", {"command": f"echo tool {task} >> marks; sleep 0.01"}),
    ]
    return Say(calls=calls, delay=0.005)


def size(path):
    return path.stat().st_size if path.exists() else 0


def one_run(folder, rng, totals, kills):
    """Drive one run to its end, killing its engine again and again on the way."""
    (folder / "flow.yaml").write_text(FLOW)
    ledger = folder / "home/runs/r/ledger.jsonl"
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HOME": str(folder),
        "SAAGE_HOME": str(folder / "home"),
    }
    with StandIn(answer) as server:
        provider = ["--provider", "local", "--model", "m", "--base-url", server.url("local")]
        while True:
            has_begun = size(ledger) and ledger.read_bytes().count(b"\n") >= 2
            verb = ["resume", "r"] if has_begun else ["run", ".", "--run-id", "r", *provider]
            asked, before = len(server.requests), size(ledger)
            engine = subprocess.Popen(
                [*SAAGE, *verb, "-q", "--json"], cwd=folder, env=environment, stdout=subprocess.PIPE
            )
            if totals["kills"] < kills:
                if rng.random() < 0.25:  # during start-up or replay
                    time.sleep(rng.uniform(0, 0.4))
                else:
                    goal = before + rng.randrange(1, 6000)
                    while size(ledger) < goal and engine.poll() is None:
                        time.sleep(0.0005)
                    time.sleep(rng.uniform(0, 0.003))
                engine.kill()
            stdout, _ = engine.communicate(timeout=120)
            seen = {json.dumps(request.body) for request in server.requests[:asked]}
            again = sum(json.dumps(request.body) in seen for request in server.requests[asked:])
            totals["most model calls repeated after one kill"] = max(
                again, totals["most model calls repeated after one kill"]
            )
            if engine.returncode != -9:
                break
            totals["kills"] += 1
        totals["model calls repeated"] += len(server.requests) - MODEL_CALLS
    result = json.loads(stdout)
    marks = Counter(
        line for name in ("marks", "notes") for line in (folder / name).read_text().splitlines()
    )
    totals["runs"] += 1
    totals["wrong results"] += (result["status"], result["shared"]["total"]) != (
        "completed",
        ROUNDS * 2,
    )
    totals["commands or tool calls repeated"] += (marks - MARKS).total()
    totals["commands or tool calls lost"] += (MARKS - marks).total()
    totals["orphans"] += len(orphans(environment["SAAGE_HOME"]))


def orphans(home):
    """An idle shell ends by itself after its engine, which on a busy machine takes a moment."""
    processes = psutil.process_iter(["environ"])
    ours = [p for p in processes if (p.info["environ"] or {}).get("SAAGE_HOME") == home]
    give_up = time.monotonic() + 2
    while (ours := list(filter(is_alive, ours))) and time.monotonic() < give_up:
        time.sleep(0.01)
    for process in ours:
        print("left behind:", process, file=sys.stderr)
    return ours


def campaign(kills, seed=0):
    rng, totals = random.Random(seed), Counter()
    while totals["kills"] < kills:
        with tempfile.TemporaryDirectory() as folder:
            one_run(Path(folder), rng, totals, kills)
    return totals


def is_clean(totals):
    faults = (
        "wrong results",
        "commands or tool calls repeated",
        "commands or tool calls lost",
        "orphans",
    )
    return (
        not any(map(totals.get, faults)) and totals["most model calls repeated after one kill"] <= 1
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    totals = campaign(**vars(parser.parse_args()))
    print(json.dumps(totals, indent=2))
    sys.exit(not is_clean(totals))
