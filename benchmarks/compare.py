"""The same work through the saage CLI, bare Python and peers: whole processes, in turn.

python benchmarks/compare.py [--repeats 5] [--only saage --only langgraph] [ROW...]

The peers are installed from PyPI into benchmarks/.peers on first use.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import bench

PEERS = bench.HERE / ".peers"
# Each contender's heading and program.
CONTENDERS = {
    "floor": ("floor", "floor.py"),
    "saage": ("saage", None),
    "langgraph": ("LangGraph", "with_langgraph.py"),
    "dbos": ("DBOS", "with_dbos.py"),
    "pydantic-ai": ("Pydantic AI", "with_pydantic_ai.py"),
}
# Each row's title, work and size, and the peer that is not made for such work.
ROWS = {
    "command": ("One command", bench.commands, 1, "pydantic-ai"),
    "commands": ("{:,} commands in a loop", bench.commands, 2000, "pydantic-ai"),
    "turns": ("One agent, {:,} turns of a 2 KB read", bench.turns, 200, "dbos"),
    "agents": ("{:,} one-turn agents, 500 at once, 200 ms a reply", bench.fan_out, 10_000, "dbos"),
}
# What shows in saage's progress once for each unit of work.
UNITS = {bench.commands: "/echo ok", bench.turns: "read_file(", bench.fan_out: "/agent ok"}


def install_peers(venv=PEERS, requirements="requirements.txt"):
    wanted, installed = bench.HERE / "contenders" / requirements, venv / requirements
    if not installed.exists() or installed.read_text() != wanted.read_text():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())


def once(contender, work, count, address):
    """Wall seconds, CPU seconds and bytes stored, having checked that all the work was done."""
    with tempfile.TemporaryDirectory() as name:
        bench.prepare(folder := Path(name), work(count) | {"snapshots": True})
        cpu_before = _cpu_of_children()
        if contender == "saage":
            command = [bench.SAAGE, "run", ".", *bench.provider_flags("local", address)]
            seconds, _ = bench.timed(command, folder)
            done = (folder / "stderr").read_text().count(UNITS[work])
        else:
            python = sys.executable if contender == "floor" else PEERS / "bin/python"
            program = bench.HERE / "contenders" / CONTENDERS[contender][1]
            command = [python, program, work.__name__, str(count), f"{address}/v1"]
            seconds, stdout = bench.timed(command, folder)
            done = int(stdout.split()[-1])
        assert done == count, f"{contender} did {done} of {count}"
        stored = sum(f.stat().st_size for f in (folder / "state").rglob("*") if f.is_file())
        return seconds, _cpu_of_children() - cpu_before, stored


def _cpu_of_children():
    times = os.times()
    return times.children_user + times.children_system


def measure(contenders, work, count, address, repeats):
    """For each contender, the medians of what `once` gives."""
    for contender in contenders:  # warms the disk cache and the bytecode
        once(contender, work, 1, address)
    rounds = [{c: once(c, work, count, address) for c in contenders} for _ in range(repeats)]
    return {c: [median(each[c][i] for each in rounds) for i in range(3)] for c in contenders}


def cell(contender, seconds):
    if contender not in seconds:
        return ""
    text = f"{seconds[contender]:.2f} s"
    if contender == "saage":
        return f"**{text}**"
    if contender == "floor" or "saage" not in seconds:
        return text
    return f"{text} ({seconds[contender] / seconds['saage']:.1f}x)"


def compare(rows, only, repeats, shrink, cpu):
    chosen = [name for name in CONTENDERS if not only or name in only]
    if set(chosen) - {"floor", "saage"}:
        install_peers()
    storing = [name for name in chosen if name in ("saage", "langgraph")]
    headings = [CONTENDERS[name][0] for name in chosen]
    bench.print_heading("Work", *headings, *(f"{CONTENDERS[name][0]} stores" for name in storing))
    with bench.model_server() as address:
        for title, work, count, left_out in map(ROWS.get, rows or ROWS):
            count, contenders = max(count // shrink, 1), [c for c in chosen if c != left_out]
            found = measure(contenders, work, count, address, repeats)
            seconds = {name: used if cpu else wall for name, (wall, used, _) in found.items()}
            stored = (f"{found[name][2] / 1e6:.2f} MB" for name in storing)
            bench.print_row(title.format(count), *(cell(c, seconds) for c in chosen), *stored)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--only", action="append", choices=CONTENDERS, help="may be repeated")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    parser.add_argument("--cpu", action="store_true", help="show CPU time instead of wall time")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()!r}; choose from {', '.join(ROWS)}")
    compare(**vars(arguments))
