"""Saves, loads and runs the checks that a person has approved, and clears up after them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

USUAL = "The project's own tests and linters pass."
TAIL = 3000
SHOWN = 60_000
MOST_LEFT = 500  # they must fit on a command line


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
    with _leaving_no_trace() as index:
        results, left = _results(checks, ("all",)), _untracked(index, "--exclude-standard")
    passing = [each["number"] for each in results if each["exit"] == 0]
    failing = [each for each in results if each["exit"]]
    globs = ["/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", name) for name in left[:MOST_LEFT]]
    found = {"passing": passing, "failing": failing, "by_products": globs}
    print(json.dumps({**found, "start": os.environ["SAAGE_WORKTREE_START"][:12]}))


def run(checks: str, *numbers: str) -> None:
    with _leaving_no_trace():
        failed = [each for each in _results(checks, numbers) if each["exit"]]
    for each in failed:
        print(f"{each['output']}\n`{each['command']}` exited with {each['exit']}.\n")
    sys.exit(bool(failed))


def change(*by_products: str) -> None:
    """Deletes the new files that match these globs, and prints the worktree's diff."""
    start = os.environ["SAAGE_WORKTREE_START"]  # an agent may have moved HEAD
    with tempfile.TemporaryDirectory() as folder:  # so that an agent's `git diff` stays as it is
        _git("read-tree", start, index=(index := os.path.join(folder, "index")))
        # The first pattern stands in for an empty list, which git refuses.
        globs = (f"--exclude={glob}" for glob in ("/.git", *by_products))
        matching = set(_untracked(index, "--ignored", *globs))
        new = _untracked(index, "--exclude-standard")
        for name in (dropped := [n for n in new if n in matching and not n.endswith("/")]):
            os.unlink(name)
            with suppress(OSError):
                os.removedirs(os.path.dirname(name))
        _git("add", "--all", index=index)
        options = ("--cached", "--stat", "--patch", "--no-color", "--no-ext-diff")
        diff = _git("diff", *options, start, index=index)
    print(os.fsencode(diff[:SHOWN]).decode(errors="replace"))
    if len(diff) > SHOWN:
        print(f"[Cut here. For the rest, run: git diff {start} -- PATH]")
    if dropped:
        print(f"[Deleted as by-products of test runs: {dropped[:20]!a}]")
    print("ACTION: pass")  # the last verdict counts, and the diff may hold others


def _git(*arguments: str, index: str | None = None) -> str:
    env = {**os.environ, "GIT_INDEX_FILE": index} if index else None
    return os.fsdecode(subprocess.check_output(["git", *arguments], env=env)).rstrip("\n")


def _untracked(index: str, *options: str) -> list[str]:
    return _git("ls-files", "-z", "--others", *options, index=index).split("\0")[:-1]


@contextmanager
def _leaving_no_trace() -> Iterator[str]:
    """Takes back what checks rewrite or leave behind, so that a worktree's changes are its agents'.

    Ignored files stay, since they are never delivered, and may be a cache. Gives an index of the
    files as they were.
    """
    if "SAAGE_WORKTREE" not in os.environ:
        sys.exit("This undoes every change made while it runs, so it runs only in a worktree.")
    with tempfile.TemporaryDirectory() as folder:
        index = shutil.copy2(_git("rev-parse", "--git-path", "index"), folder)
        _git("add", "--all", index=index)
        tree = _git("write-tree", index=index)
        empty = _untracked(index, "--directory", "--exclude-standard")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # as when its time is up
        try:
            yield index
        finally:
            _git("read-tree", "--reset", "-u", tree, index=index)
            _git("clean", "-ffdq", index=index)
            for name in empty:
                os.makedirs(name, exist_ok=True)


def _results(checks: str, numbers: tuple[str, ...]) -> list[dict[str, object]]:
    commands = enumerate(json.loads(checks)["commands"], 1)
    return [_result(n, command) for n, command in commands if "all" in numbers or str(n) in numbers]


def _result(number: int, command: str) -> dict[str, object]:
    with tempfile.TemporaryFile() as log:

        def tail() -> str:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL))
            cut = "[Only the end is shown. Run the command to see it all.]\n" if start else ""
            return cut + log.read().decode(errors="replace")

        try:
            code = subprocess.call(["sh", "-ec", command], stdout=log, stderr=log)
        except SystemExit:
            print(f"{tail()}\n`{command}` was still running.", file=sys.stderr)
            raise
        return {"number": number, "command": command, "exit": code, "output": tail()}


if __name__ == "__main__":
    actions = {"load": load, "save": save, "survey": survey, "run": run, "change": change}
    actions[sys.argv[1]](*sys.argv[2:])
