"""Saves, loads and runs the checks that a person has approved."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

USUAL = "The project's own tests and linters pass."
TAIL = 3000


def load(store: str, done: str) -> None:
    """Prints the saved checks, or only `done` if they were drafted for other words."""
    try:
        saved = json.loads(Path(store).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        saved = {"done": USUAL}
    except ValueError as error:
        sys.exit(f"{store} is damaged ({error}). Delete it, and the checks are drafted again.")
    print(json.dumps(saved if done.split() in ([], saved["done"].split()) else {"done": done}))


def save(store: str, checks: str) -> None:
    draft = Path(f"{store}.{os.getpid()}")
    draft.write_text(json.dumps(json.loads(checks), indent=2) + "\n")
    draft.replace(store)


def survey(checks: str) -> None:
    results = _results(checks, ("all",))
    passing = [each["number"] for each in results if each["exit"] == 0]
    print(json.dumps({"passing": passing, "failing": [each for each in results if each["exit"]]}))


def run(checks: str, *numbers: str) -> None:
    failed = [each for each in _results(checks, numbers) if each["exit"]]
    for each in failed:
        print(f"{each['output']}\n`{each['command']}` exited with {each['exit']}.\n")
    sys.exit(bool(failed))


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Takes back what checks rewrite or leave behind, so that a worktree's changes are its agents'.

    Ignored files stay, since they are never delivered, and may be a cache.
    """
    if "SAAGE_WORKTREE" not in os.environ:
        sys.exit("This takes back every change made while it runs, so it runs only in a worktree.")
    with tempfile.TemporaryDirectory() as folder:

        def git(*arguments: str, env: dict[str, str] | None = None) -> str:
            return os.fsdecode(subprocess.check_output(["git", *arguments], env=env)).rstrip("\n")

        index = shutil.copy2(git("rev-parse", "--git-path", "index"), folder)
        own = {**os.environ, "GIT_INDEX_FILE": index}
        git("add", "--all", env=own)
        tree = git("write-tree", env=own)
        empty = git("ls-files", "-z", "--others", "--directory", "--exclude-standard", env=own)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # as when its time is up
        try:
            yield
        finally:
            git("read-tree", "--reset", "-u", tree, env=own)
            git("clean", "-ffdq", env=own)
            for name in empty.split("\0")[:-1]:
                os.makedirs(name, exist_ok=True)


@_leaving_no_trace()
def _results(checks: str, numbers: tuple[str, ...]) -> list[dict[str, object]]:
    results: list[dict[str, object]] = []
    for number, command in enumerate(json.loads(checks)["commands"], 1):
        if "all" in numbers or str(number) in numbers:
            ran = subprocess.run(
                ["sh", "-ec", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            output = ran.stdout[-TAIL:].decode(errors="replace")
            results.append(
                {"number": number, "command": command, "exit": ran.returncode, "output": output}
            )
    return results


if __name__ == "__main__":
    {"load": load, "save": save, "survey": survey, "run": run}[sys.argv[1]](*sys.argv[2:])
