"""How `saage serve` answers with 10,000 runs, a live run of 100,000 events and 50 open streams.

    python benchmarks/server.py

It starts its own server on a free loopback port, with a scratch HOME.
"""

import asyncio
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RUNS, ITEMS, STREAMS, ROUNDS = 10_000, 25_000, 50, 20  # an item is four events
TOKEN = "benchmark"
SAAGE = [sys.executable, "-m", "saage"]

SHIPPED_FLOWS = Path(__file__).resolve().parents[1] / "flows"

SMALL = "workflow: [{id: greet, type: command, run: echo hello}]"
LARGE = f"""
workflow:
  - id: fan
    type: for_each
    over: range({ITEMS}) | list
    body: [{{id: note, type: assign, values: {{n: item}}}}]
  - id: clock
    type: counting_loop
    max_iterations: 100000
    body: [{{id: tick, type: command, run: 'sleep 0.1; date +printed=%s.%N; sleep 0.3'}}]
"""
PAGES = {
    "home": "/",
    "history": "/history",
    "history, filtered, page 100": "/history?status=completed&q=small&page=100",
    "GET /api/jobs": "/api/jobs",
    "a small run": "/jobs/small",
    "the large run": "/jobs/large",
    "the large run, one item": "/jobs/large?step=fan[12345]/note",
    "GET /api/jobs/large": "/api/jobs/large",
}


def prepare(folder, env):
    """One real run, copied, and the large one, which stays live."""
    for name, text in (("small", SMALL), ("large", LARGE)):
        (folder / "flows").mkdir(exist_ok=True)
        (folder / "flows" / f"{name}.yaml").write_text(text)
        start = [*SAAGE, "run", f"flows/{name}.yaml", "--run-id", name]
        detach = ["--detach"] * (name == "large")
        subprocess.run([*start, *detach], cwd=folder, env=env, check=True, capture_output=True)
    runs = folder / ".saage" / "runs"
    for number in range(RUNS - 2):
        (runs / f"copy-{number}").mkdir()
        shutil.copy(runs / "small" / "ledger.jsonl", runs / f"copy-{number}")
    ledger = runs / "large" / "ledger.jsonl"
    while b"clock[1]" not in ledger.read_bytes():
        time.sleep(0.5)
    return ledger


async def request(port, address):
    """HTTP/1.0 by hand: it has no chunks, and takes little of the processor from the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
    head = f"GET {address} HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
    writer.write(head.encode())
    status = await reader.readline()
    assert b" 200 " in status, (address, status)
    return reader, writer


async def timed(port, address):
    began = time.perf_counter()
    reader, writer = await request(port, address)
    await reader.read()
    writer.close()
    return time.perf_counter() - began


async def follow(port, address, delays, pattern):
    """Notes when each event was written, and how much later it came."""
    reader, writer = await request(port, address)
    try:
        while line := await reader.readline():
            delays += [(float(at), time.time() - float(at)) for at in re.findall(pattern, line)]
    finally:
        writer.close()


def show(name, seconds):
    ordered = sorted(seconds)
    figures = statistics.median(ordered), ordered[int(len(ordered) * 0.95)], ordered[-1]
    print(f"{name:<44}" + "".join(f"{1000 * figure:>9.0f}" for figure in figures))


async def measure(port, ledger):
    print(f"{'milliseconds':<44}{'median':>9}{'95th':>9}{'slowest':>9}")
    show("home, the moment the server is up", [await timed(port, "/")])
    offset = ledger.read_bytes().rfind(b"\n") + 1
    kinds = {
        "a ledger event": (f"/api/jobs/large/ledger?after={offset}", [], rb'"at":([\d.]+)'),
        "a line that a command printed": (
            "/api/jobs/large/logs?tail=true",
            [],
            rb"printed=([\d.]+)",
        ),
    }
    streams = [
        asyncio.create_task(follow(port, *kind))
        for kind in kinds.values()
        for _ in range(STREAMS // len(kinds))
    ]
    await asyncio.sleep(3)
    began, times = time.time(), {name: [] for name in PAGES}
    for _ in range(ROUNDS):
        for name, address in PAGES.items():
            times[name].append(await timed(port, address))
            await asyncio.sleep(0.05)
    assert not any(stream.done() for stream in streams)
    for name, seconds in times.items():
        show(name, seconds)
    for name, (_, delays, _) in kinds.items():
        show(f"{name} arrives", [delay for at, delay in delays if at > began])
    (copy := ledger.parents[1] / "recent").mkdir()
    shutil.copy(ledger, copy)
    await asyncio.sleep(10)
    show("a recent large run, first look: its steps", [await timed(port, "/api/jobs/recent/graph")])
    (copy := ledger.parents[1] / "unread").mkdir()
    shutil.copy(ledger, copy)
    show("a large run not read ahead: its page", [await timed(port, "/jobs/unread")])
    show("a large run not read ahead: its steps", [await timed(port, "/api/jobs/unread/graph")])


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        env = {"PATH": os.environ["PATH"], "HOME": scratch}
        try:
            ledger = prepare(folder, env)
            began = time.perf_counter()
            with subprocess.Popen(
                [*SAAGE, "serve", "--port", "0", "--flow-path", SHIPPED_FLOWS],
                cwd=folder,
                env=env | {"SAAGE_SERVER_TOKEN": TOKEN},
                stdout=subprocess.PIPE,
            ) as server:
                try:
                    port = int(re.search(rb":(\d+)/", server.stdout.readline())[1])
                    print(f"its link came after {time.perf_counter() - began:.1f} s")
                    asyncio.run(measure(port, ledger))
                    memory = psutil.Process(server.pid).memory_info().rss / 1e6
                finally:
                    server.terminate()
            events = ledger.read_bytes().count(b"\n")
            facts = {"runs": RUNS, "events": events, "streams": STREAMS, "server_mb": round(memory)}
            print(json.dumps(facts | {"load": round(psutil.getloadavg()[0], 1)}))
        finally:
            subprocess.run([*SAAGE, "cancel", "large"], env=env, capture_output=True)


if __name__ == "__main__":
    main()
