"""What the benchmarks share: the work as flows, a clean environment, and a stopwatch."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent.resolve()
SAAGE = str(Path(sys.executable).with_name("saage"))
PAGE = "START-OF-PAGE\n" + "A line of the page that the agent reads again and again.\n" * 36


def commands(count):
    echo = {"id": "echo", "type": "command", "run": "echo {{ iteration }}"}
    loop = {"id": "loop", "type": "counting_loop", "max_iterations": count, "body": echo}
    return {"workflow": [loop]}


def turns(count):
    prompt = f"turns={count} delay=0"
    agent = {"id": "agent", "type": "agent", "prompt": prompt, "max_steps": count + 1}
    return {"workflow": [agent]}


def fan_out(count):
    agent = {"id": "agent", "type": "agent", "prompt": "turns=0 delay=0.2", "tools": []}
    each = {"id": "each", "type": "for_each", "over": f"range({count})", "max_concurrency": 500}
    return {"workflow": [each | {"body": agent}]}


def prepare(folder, flow):
    """Lay out a folder to work in. Everything that a contender stores goes under `state`."""
    (folder / "state").mkdir(exist_ok=True)
    (folder / "page.txt").write_text(PAGE)
    (folder / "flow.yaml").write_text(json.dumps(flow))


def environment(folder):
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "SAAGE_HOME": str(folder / "state"),
        "OPENAI_API_KEY": "made-up",
        "ANTHROPIC_API_KEY": "made-up",
    }


def timed(command, folder):
    """Wall seconds for the whole process, and what it printed."""
    env = environment(folder)
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=env, stdout=stdout, stderr=stderr)
        seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{command} failed:\n{(folder / 'stderr').read_text()[-2000:]}")
    return seconds, (folder / "stdout").read_text()


@contextmanager
def model_server():
    """Yields the stand-in's address, without `/v1`."""
    command = [sys.executable, HERE / "model_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def provider_flags(provider, address, model="m"):
    url = address if provider == "anthropic" else f"{address}/v1"
    return ["--provider", provider, "--model", model, "--base-url", url]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells):
    print_row(*cells)
    print("|" + "---|" * len(cells))
