"""The same work through the saage CLI, bare Python and peers: whole processes, in turn.

python benchmarks/compare.py [--repeats 5] [--no-peers]

The peers are installed from PyPI into benchmarks/.peers on first use.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import bench

PEERS = bench.HERE / ".peers"
PROGRAMS = {
    "floor": "floor.py",
    "LangGraph": "with_langgraph.py",
    "DBOS": "with_dbos.py",
    "Pydantic AI": "with_pydantic_ai.py",
}
WORK = [
    ("one command", bench.commands, 1, "DBOS"),
    ("2,000 commands in a loop", bench.commands, 2000, "DBOS"),
    ("5,000 commands in a loop", bench.commands, 5000, "DBOS"),
    ("one agent, 200 turns of a 2 KB read", bench.turns, 200, "Pydantic AI"),
    ("1,000 one-turn agents, 100 at once, 200 ms a reply", bench.fan_out, 1000, "Pydantic AI"),
]
# What shows in saage's progress once for each unit of work.
UNITS = {bench.commands: "/echo ok", bench.turns: "read_file(", bench.fan_out: "/agent ok"}


def install_peers(venv=PEERS, requirements="requirements.txt"):
    wanted, installed = bench.HERE / "contenders" / requirements, venv / requirements
    if not installed.exists() or installed.read_text() != wanted.read_text():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())


def once(contender, work, count, address):
    """Seconds taken and bytes stored, having checked that all the work was done."""
    with tempfile.TemporaryDirectory() as name:
        bench.prepare(folder := Path(name), work(count))
        if contender == "saage":
            command = [bench.SAAGE, "run", ".", *bench.provider_flags("local", address)]
            seconds, _ = bench.timed(command, folder)
            done = (folder / "stderr").read_text().count(UNITS[work])
        else:
            python = sys.executable if contender == "floor" else PEERS / "bin/python"
            program = bench.HERE / "contenders" / PROGRAMS[contender]
            command = [python, program, work.__name__, str(count), f"{address}/v1"]
            seconds, stdout = bench.timed(command, folder)
            done = int(stdout.split()[-1])
        assert done == count, f"{contender} did {done} of {count}"
        return seconds, sum(f.stat().st_size for f in (folder / "state").rglob("*") if f.is_file())


def compare(repeats, no_peers):
    if not no_peers:
        install_peers()
    peers = () if no_peers else ("LangGraph", "other peer", "stored: saage, LangGraph")
    bench.print_heading("work", "floor", "saage", *peers)
    with bench.model_server() as address:
        for title, work, count, other in WORK:
            contenders = ["floor", "saage", *(() if no_peers else ("LangGraph", other))]
            for contender in contenders:  # warms the disk cache and the bytecode
                once(contender, work, 1, address)
            rounds = [[once(c, work, count, address) for c in contenders] for _ in range(repeats)]
            floor, ours, *theirs = (
                median(s for s, _ in runs) for runs in zip(*rounds, strict=True)
            )
            cells = [f"{floor:.2f} s", f"**{ours:.2f} s**"]
            if theirs:
                langgraph, peer = (f"{seconds:.2f} s ({seconds / ours:.1f}x)" for seconds in theirs)
                stored = ", ".join(f"{size / 1e6:.2f} MB" for _, size in rounds[0][1:3])
                cells += [langgraph, f"{other} {peer}", stored]
            bench.print_row(title, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="only saage and the floor")
    compare(**vars(parser.parse_args()))
