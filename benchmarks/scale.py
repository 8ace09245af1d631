"""Each interface at a large size and at ten times that, to show how its cost grows.

python benchmarks/scale.py [--shrink 10] [NAME...]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import bench

RUN = [bench.SAAGE, "run", ".", "--run-id", "r"]


def saage(folder, *args):
    return bench.timed([bench.SAAGE, *args], folder)[0]


@contextmanager
def web_ui(folder):
    """Yields a function that times a request for a page of a new `saage serve`."""
    command = [bench.SAAGE, "serve", "--port", "0"]
    env = bench.environment(folder) | {"SAAGE_SERVER_TOKEN": "benchmark"}
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE) as server:

        def page(path):
            start, connection = time.perf_counter(), HTTPConnection("127.0.0.1", port)
            connection.request("GET", path, headers={"Authorization": "Bearer benchmark"})
            response = connection.getresponse()
            assert response.read() and response.status == 200, (path, response.status)
            return time.perf_counter() - start

        try:
            port = int(re.search(rb":(\d+)/", server.stdout.readline())[1])
            page("/")
            yield page
        finally:
            server.terminate()


def long_run(folder, count, address):
    """A run of `count` steps in a loop, of which only the last is left to do."""
    step = {"id": "add", "type": "assign", "values": {"n": "n + 1"}}
    loop = {"id": "loop", "type": "counting_loop", "max_iterations": count, "body": step}
    bench.prepare(folder, {"shared": {"n": 0}, "workflow": [loop]})
    yield "run {:,} `assign` steps", bench.timed(RUN, folder)[0]
    yield "resume, replaying {:,} steps", saage(folder, "resume", "r", "--from", "add")
    yield "`logs`, {:,} steps", saage(folder, "logs", "r")
    for format_ in ("text", "json", "html"):
        yield (
            f"`report` as {format_}, {{:,}} steps",
            saage(folder, "report", "r", "--format", format_),
        )


def live_run(folder, count, address):
    """A run that has done `count` steps, and is still going."""
    step = {"id": "add", "type": "assign", "values": {"n": "iteration"}}
    loop = {"id": "loop", "type": "counting_loop", "max_iterations": count, "body": step}
    wait = {"id": "wait", "type": "command", "run": "touch ready; sleep 3600"}
    agent = {"id": "agent", "type": "agent", "prompt": "turns=0 delay=0", "tools": []}
    bench.prepare(folder, {"workflow": [loop, wait, agent]})
    bench.timed([*RUN, "--detach", *bench.provider_flags("local", address)], folder)
    try:
        while not (folder / "ready").exists():
            time.sleep(0.1)
        yield "`say`, after {:,} steps", saage(folder, "say", "r", "Keep it short")
    finally:
        saage(folder, "cancel", "r")


def long_chat(folder, count, address):
    agent = {"id": "agent", "type": "agent", "prompt": "Be brief.", "tools": []}
    bench.prepare(folder, {"workflow": [{"id": "chat", "type": "chat", "agent": agent}]})
    person = f"""
import saage

class Person:
    messages = iter(range({count}))

    async def ask(self, prompt):
        return None if next(self.messages, None) is None else "turns=0 delay=0"

saage.run_flow(
    ".", run_id="r", provider="local", model="m", base_url="{address}/v1", person=Person()
)
"""
    bench.timed([sys.executable, "-c", person], folder)
    say = "import saage; saage.say('r', 'And then?')"  # the CLI exits with 3 when a chat pauses
    yield "`say`, in a chat of {:,} messages", bench.timed([sys.executable, "-c", say], folder)[0]
    with web_ui(folder) as page:
        yield "the chat page, {:,} messages", page("/chat/r")


def growing_value(folder, count, address):
    step = {"id": "add", "type": "assign", "values": {"notes": "notes + ['x' * 1000]"}}
    loop = {"id": "loop", "type": "counting_loop", "max_iterations": count, "body": step}
    bench.prepare(folder, {"shared": {"notes": []}, "workflow": [loop]})
    yield "add 1 KB to a list {:,} times", bench.timed(RUN, folder)[0]
    yield "resume, replaying {:,} additions", saage(folder, "resume", "r", "--from", "add")
    yield "`report`, {:,} additions", saage(folder, "report", "r")


def many_runs(folder, count, address):
    bench.prepare(folder, bench.commands(3))
    bench.timed(RUN, folder)
    ledger = (folder / "state/runs/r/ledger.jsonl").read_bytes()
    for number in range(count - 1):
        (copy := folder / f"state/runs/r{number}").mkdir()
        (copy / "ledger.jsonl").write_bytes(ledger)
    yield "`runs`, {:,} runs", saage(folder, "runs")


def long_flow(folder, count, address):
    steps = [
        {
            "id": f"s{n}",
            "type": "command",
            "run": f"echo {{{{ v{n} }}}}",
            "set": {f"v{n + 1}": ".+"},
        }
        for n in range(count)
    ]
    bench.prepare(folder, {"shared": {"v0": 1}, "workflow": steps})
    yield "`validate`, {:,} steps", saage(folder, "validate", ".")


def large_store(folder, count, address):
    flow = bench.commands(1000)
    flow["shared"] = {f"name{number}": f"value {number}" for number in range(count)}
    bench.prepare(folder, flow)
    yield "1,000 commands over a store of {:,} names", bench.timed(RUN, folder)[0]


def make_repository(folder, count):
    for number in range(count):
        os.makedirs(place := f"{folder}/repo/d{number // 10000}/e{number // 100}", exist_ok=True)
        Path(f"{place}/f{number}.py").write_text(f"value = {number}\n")
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    for args in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "start"]):
        subprocess.run(["git", *args], cwd=folder / "repo", check=True)


def large_repository(folder, count, address):
    make_repository(folder, count)
    (folder / "script.yaml").write_text(
        "replies: {s: [{calls: [{search_files: {pattern: 'value = 77$'}}]}, done]}"
    )
    steps = {
        "one command and the summary": {"type": "command", "run": "touch new"},
        "`search_files`": {"type": "agent", "prompt": "search"},
        "one step in a worktree": {"type": "command", "run": "touch newer", "worktree": True},
    }
    for title, step in steps.items():
        bench.prepare(folder, {"workspace": "repo", "workflow": [{"id": "s", **step}]})
        yield f"{title}, {{:,}} files", saage(folder, "run", ".", "--provider", "scripted")


def snapshots(folder, count, address):
    make_repository(folder, count)

    def run(passes, *flags):
        step = {"id": "s", "type": "command", "run": "echo {{ iteration }} >> d0/e0/f0.py"}
        loop = {"id": "loop", "type": "counting_loop", "max_iterations": passes, "body": step}
        bench.prepare(folder, {"workspace": "repo", "snapshots": True, "workflow": [loop]})
        return saage(folder, "run", ".", *flags)

    status = ["git", "-C", "repo", "status", "--short"]
    time.sleep(1)  # git reads again the files that are as new as its index
    yield "`git status`, {:,} files", min(bench.timed(status, folder)[0] for _ in range(5))
    yield "a run's first snapshot and step, {:,} files", (first := run(1))
    yield "each further step, {:,} files", (run(51, "--run-id", "r") - first) / 50
    yield "`diff`, {:,} files", saage(folder, "diff", "r")
    yield "`undo`, {:,} files", saage(folder, "undo", "r")
    yield "`fork`, {:,} files", saage(folder, "fork", "r", "loop[51]")
    yield "`run --worktree`, {:,} files", run(1, "--worktree", "--run-id", "w")
    yield "`apply`, {:,} files", saage(folder, "apply", "w")


def many_changes(folder, count, address):
    make_repository(folder, count)
    step = {
        "id": "s",
        "type": "command",
        "run": "find d* -type f | xargs sed -i 's/=/= {{ n }} +/'",
    }
    flow = {"workspace": "repo", "snapshots": True, "shared": {"n": 1}, "workflow": [step]}
    bench.prepare(folder, flow)
    bench.timed(RUN, folder)
    yield "`diff`, {:,} changed files", saage(folder, "diff", "r")
    fork = ["fork", "r", "s", "--set", "n=2", "--run-id", "f"]
    yield "`fork`, {:,} changed files", saage(folder, *fork)
    with web_ui(folder) as page:
        yield "the changes page, {:,} changed files", page("/jobs/r/changes")
        yield "the compare page, {:,} changed files", page("/compare?a=r&b=f")
    yield "`undo`, {:,} changed files", saage(folder, "undo", "r")


def wire(provider, model, folder, count, address):
    bench.prepare(folder, bench.turns(count))
    flags = bench.provider_flags(provider, address, model)
    (folder / "state/config.yaml").write_text(
        f"provider: {{type: {provider}, model: {model}, context_window: 100000000}}"
    )
    yield f"{{:,}} turns on `{provider}`", saage(folder, "run", ".", *flags)


def python_api(folder, count, address):
    bench.prepare(folder, bench.commands(1))
    program = (
        f"import saage\nfor _ in range({count}): assert saage.run_flow('.').status == 'completed'"
    )
    yield (
        "{:,} one-command runs through `run_flow`",
        bench.timed([sys.executable, "-c", program], folder)[0],
    )


CASES = {
    "long_run": (long_run, 100_000),
    "live_run": (live_run, 10_000),
    "long_chat": (long_chat, 100),
    "growing_value": (growing_value, 500),
    "many_runs": (many_runs, 10_000),
    "long_flow": (long_flow, 2_000),
    "large_store": (large_store, 10_000),
    "large_repository": (large_repository, 10_000),
    "snapshots": (snapshots, 10_000),
    "many_changes": (many_changes, 1_000),
    "local": (partial(wire, "local", "m"), 200),
    "openai": (partial(wire, "openai", "gpt-5"), 200),
    "anthropic": (partial(wire, "anthropic", "claude-opus-4-8"), 200),
    "python_api": (python_api, 100),
}


def measure(case, count, address):
    with tempfile.TemporaryDirectory() as folder:
        return dict(case(Path(folder), count, address))


def main(names, shrink):
    bench.print_heading("Work", "Time", "At ten times the size", "Ratio")
    with bench.model_server() as address:
        for name in names or CASES:
            case, count = CASES[name][0], CASES[name][1] // shrink
            small, large = measure(case, count, address), measure(case, count * 10, address)
            for title, seconds in small.items():
                times = f"{seconds:.3g} s", f"{large[title]:.3g} s"
                bench.print_row(title.format(count), *times, f"{large[title] / seconds:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    main(**vars(parser.parse_args()))
