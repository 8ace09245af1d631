"""How much of the optimum a climb finds, beside greed and OpenEvolve, with one blind proposer.

python benchmarks/search.py [--seeds 5] [--no-peers] [LANDSCAPE]...

Each contender has four workers and 96 evaluations, which sleep for uneven times. The baseline,
repeats and merges all count. OpenEvolve is installed from PyPI into benchmarks/.peers on first use.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import bench
from compare import PEERS, install_peers
from landscapes import LANDSCAPES

WORKERS, EVALUATIONS = 4, 96
PROPOSALS = 2 * EVALUATIONS  # saage evaluates no program twice, so greed could propose for ever
CLIENT = bench.HERE / "contenders/ask_referee.py"
VENV = PEERS / "openevolve"
GIT = ["git", "-c", "user.name=b", "-c", "user.email=b@example.com"]


class Evaluation(NamedTuple):
    began: float
    ended: float
    program: str
    score: float


class Referee:
    """Proposes and evaluates for one contender. The n-th of each draws the same for all of them."""

    def __init__(self, name, seed, mean_seconds):
        self.landscape, self.seed = LANDSCAPES[name](random.Random(seed)), seed
        self.evaluations = []  # in the order that they ended
        self.proposals = 0
        self.all_wait = threading.Event()
        self._mean_seconds, self._begun, self._waiting = mean_seconds, 0, 0
        self._lock, self._closed = threading.Lock(), threading.Event()

    def propose(self, program):
        """Past the budget, a worker is kept waiting. Once all are, all that counts is judged."""
        with self._lock:
            if self._begun < EVALUATIONS and self.proposals < PROPOSALS:
                self.proposals += 1
                chance = random.Random(f"edit {self.seed} {self.proposals}")
                return self.landscape.edit(program, chance)
            self._waiting += 1
            if self._waiting == WORKERS:
                self.all_wait.set()
        self._closed.wait()
        return program, ""

    def evaluate(self, program, repeat):
        with self._lock:
            number = self._begun = self._begun + 1
        if number > EVALUATIONS:
            return ""
        began = time.monotonic()
        time.sleep(random.Random(f"time {self.seed} {number}").expovariate(1) * self._mean_seconds)
        score = self.landscape.score(program) + self.landscape.noise(self.seed, repeat, number)
        self.evaluations.append(Evaluation(began, time.monotonic(), program, score))
        return repr(score)

    def answer(self, path, body):
        if path.startswith("/evaluate/"):
            return self.evaluate(body, int(path.rpartition("/")[2]))
        if path == "/propose":
            return body.replace(*self.propose(body))
        prompt = json.loads(body)["messages"][-1]["content"]
        old, new = self.propose(prompt.rpartition("# Current Program\n")[2])
        message = {"role": "assistant", "content": f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n"}
        message["content"] += ">>>>>>> REPLACE"
        return json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    @contextmanager
    def serving(self):
        referee = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"])).decode()
                reply = referee.answer(self.path, body).encode()
                self.wfile.write(
                    b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n" + reply
                )

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever).start()
            try:
                yield server.server_port
            finally:
                self._closed.set()
                server.shutdown()

    def busy_share(self):
        """From the start of the first evaluation after the baseline's to the start of the last."""
        starts = [e.began for e in self.evaluations if e.program != self.landscape.program()]
        first, last = min(starts), max(starts)
        busy = sum(max(min(e.ended, last) - max(e.began, first), 0) for e in self.evaluations)
        return busy / (last - first) / WORKERS


def start(command, folder, port):
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": str(folder.parent), "REFEREE_PORT": str(port)}
    with (folder.parent / "output").open("w") as output:
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)


def with_saage(referee, folder, port, **keys):
    """Each program that was the best, in order."""

    def git(*words):
        return subprocess.check_output([*GIT, *words], cwd=folder, text=True)

    ask = f"{sys.executable} -IS {CLIENT}"
    propose = f"{ask} propose genes.py >next; mv next genes.py"
    evaluate = {"run": f"{ask} evaluate/{{{{ repeat }}}} genes.py", "set": {"score": ".+"}}
    climb = {
        "id": "climb",
        "type": "hill_climb",
        "propose": {"id": "edit", "type": "command", "run": propose},
        "evaluate": {"id": "score", "type": "command", **evaluate},
        "metric": "score",
        "candidates": WORKERS,
        "max_iterations": PROPOSALS,
        "repeats": 3 if referee.landscape.is_noisy else 1,
    }
    (folder / "flow.yaml").write_text(json.dumps({"workflow": [climb | keys]}))
    for words in ("init -q", "add -A", "commit -qm start"):
        git(*words.split())
    with start([bench.SAAGE, "run", "flow.yaml", "--run-id", "r"], folder, port) as engine:
        while not referee.all_wait.wait(0.2):
            if engine.poll() is not None:
                sys.exit(f"saage ended early:\n{(folder.parent / 'output').read_text()[-2000:]}")
        commits = git("rev-list", "--reverse", "--branches").split()
        engine.terminate()
    return [git("show", f"{commit}:genes.py") for commit in commits]


def with_openevolve(referee, folder, port):
    model = {"api_base": f"http://127.0.0.1:{port}/v1", "api_key": "made-up"}
    config = {
        "max_iterations": EVALUATIONS - 1,
        "random_seed": referee.seed,
        "llm": {**model, "models": [{"name": "blind"}]},
        "evaluator": {"parallel_evaluations": WORKERS},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [VENV / "bin/openevolve-run", "genes.py", CLIENT, "-c", "config.yaml", "-o", "out"]
    if start(command, folder, port).wait() or len(referee.evaluations) != EVALUATIONS:
        sys.exit(f"OpenEvolve failed:\n{(folder.parent / 'output').read_text()[-2000:]}")
    bests = referee.evaluations[:1]
    for evaluation in referee.evaluations:
        if evaluation.score > bests[-1].score:
            bests.append(evaluation)
    winner = (folder / "out/best/best_program.py").read_text()
    assert referee.landscape.score(winner) == referee.landscape.score(bests[-1].program)
    return [best.program for best in bests]


CONTENDERS = {
    "saage": with_saage,
    "greed": lambda *given: with_saage(*given, explore=0),
    "OpenEvolve": with_openevolve,
}


class Result(NamedTuple):
    share: float | None
    false_gains: int
    evaluations: int
    proposals: int
    busy: float


def play(name, contender, seed, mean_seconds):
    referee = Referee(name, seed, mean_seconds)
    landscape = referee.landscape
    with tempfile.TemporaryDirectory() as scratch, referee.serving() as port:
        (folder := Path(scratch, "work")).mkdir()
        (folder / "genes.py").write_text(landscape.program())
        scores = list(map(landscape.score, CONTENDERS[contender](referee, folder, port)))
    return Result(
        share=scores[-1] / landscape.optimum() if landscape.optimum() else None,
        false_gains=sum(new <= old for old, new in pairwise(scores)),
        evaluations=len(referee.evaluations),
        proposals=referee.proposals,
        busy=referee.busy_share(),
    )


def print_row(name, contender, results):
    shares, false_gains, evaluations, proposals, busy = zip(*results, strict=True)
    share = ""
    if None not in shares:
        share = f"{fmean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
    used = f"{fmean(evaluations):.0f}, {fmean(proposals):.0f}"
    bench.print_row(name, contender, share, f"{fmean(busy):.0%}", f"{fmean(false_gains):.1f}", used)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("landscapes", nargs="*", help=", ".join(LANDSCAPES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="an evaluation's mean")
    parser.add_argument("--at-once", type=int, default=12, help="searches; more are less busy")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.landscapes) - LANDSCAPES.keys():
        parser.error(f"no landscape is called {min(unknown)}; there are {', '.join(LANDSCAPES)}")
    contenders = [name for name in CONTENDERS if name != "OpenEvolve" or not options.no_peers]
    if not options.no_peers:
        install_peers(VENV, "openevolve.txt")
    rows = list(product(options.landscapes or LANDSCAPES, contenders))
    columns = ("share of the optimum", "workers busy", "false gains", "evaluations, proposals")
    bench.print_heading("landscape", "contender", *columns)
    with ThreadPoolExecutor(options.at_once) as pool:
        seeds = range(options.seeds)
        games = [[pool.submit(play, *row, seed, options.seconds) for seed in seeds] for row in rows]
        try:
            for row, each in zip(rows, games, strict=True):
                print_row(*row, [game.result() for game in each])
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
