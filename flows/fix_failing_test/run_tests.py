"""Runs pytest under a time limit: `before` to learn what must pass, `after` to judge a fix."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import protected
import psutil

OPTIONS = ["-q", "--tb=short", "--continue-on-collection-errors"]
UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
RUNNER_FRAME = re.compile(r"[/\\](_pytest|pluggy)[/\\]|watch_pytest\.py|<frozen ")

Events = dict[str, list[Any]]


def seconds(duration: str) -> float:
    if not (found := re.fullmatch(r"(\d+\.?\d*) *(ms|[smhd]?)", duration)):
        sys.exit(f"test_timeout must be a duration such as 90s or 15m, not {duration}.")
    return float(found[1]) * UNITS[found[2]]


def stop(process: psutil.Popen) -> None:
    """The first signal has pytest write down where it is."""
    family = [process, *process.children(recursive=True)]
    if hasattr(signal, "SIGUSR2"):
        process.send_signal(signal.SIGUSR2)
        psutil.wait_procs([process], timeout=0.3)
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


def run(python: str, limit: str, arguments: list[str]) -> tuple[int | None, Events]:
    """pytest's exit code, which is None if it hung, and what it did. Its output goes to stderr."""
    timeout, watcher = seconds(limit), Path(__file__).with_name("watch_pytest.py")
    with tempfile.TemporaryDirectory() as folder:
        log, stacks = Path(folder, "events"), Path(folder, "stacks")
        log.touch()
        stacks.touch()
        options = [*OPTIONS, "-o", f"cache_dir={folder}/cache"]
        process = psutil.Popen([python, watcher, folder, *options, *arguments], stdout=sys.stderr)
        try:
            code = process.wait(timeout)
        except psutil.TimeoutExpired:
            code = None
            stop(process)
        events: Events = defaultdict(list)
        for event, value in map(json.loads, log.read_text().split("\n")[:-1]):
            events[event].append(value)
        if code is None:
            report_hang(limit, events, stacks.read_text(errors="replace"))
    return code, events


def report_hang(limit: str, events: Events, stacks: str) -> None:
    frames = [line for line in stacks.splitlines() if not RUNNER_FRAME.search(line)]
    running = sorted(set(events["started"]) - set(events["finished"]))
    place = f"in {', '.join(running)}" if running else "outside any test"
    said = f"The tests were stopped after {limit} (test_timeout), {place}."
    print("", *frames[-60:], said, sep="\n", file=sys.stderr)


def by_file(tests: set[str]) -> Counter[str]:
    return Counter(test.partition("::")[0] for test in tests)


def is_complete(events: Events) -> bool:
    """Exit code 0 is not enough: the code under test can end the process, or the session."""
    collected = events["collected"]
    return bool(events["passed"] and collected) and len(events["finished"]) >= collected[-1]


def before(python: str, limit: str, arguments: list[str]) -> None:
    python, files = os.path.abspath(shutil.which(python) or python), protected.list_files()
    code, events = run(python, limit, arguments)
    if code in (3, 4, 5) and not events["broken"]:
        sys.exit(f"pytest exited with {code}: it was misused or found no tests. See `tests`.")
    ran = set(events["started"]) - set(events["skipped"])
    if code == 0 and not ran and events["collected"]:
        sys.exit("No test ran, so there is nothing to tell a fix by.")
    found = {
        "python": python,
        "passed": code == 0 and is_complete(events),
        "command": shlex.join([python, "-m", "pytest", *OPTIONS, *arguments]),
        "protect": protected.globs(files, events),
        # A file that cannot be imported is taken to hold one test.
        "baseline": {"tools": events["tools"], "ran": by_file(ran | set(events["broken"]))},
    }
    print(json.dumps(found))


def after(python: str, limit: str, arguments: list[str]) -> None:
    baseline = json.load(sys.stdin)
    remove_stale_bytecode()
    code, events = run(python, limit, arguments)
    if code != 0:
        sys.exit(1)
    if baseline["tools"] and events["tools"] != baseline["tools"]:
        sys.exit(f"pytest or its plugins changed, from {baseline['tools']} to {events['tools']}.")
    passed = by_file(set(events["passed"]))
    for place, count in baseline["ran"].items():
        now = passed[place] or sum(n for f, n in passed.items() if Path(f).is_relative_to(place))
        if now < count:
            sys.exit(f"Fewer tests ran than before: {now} of {count} in {place or 'all'}.")
    if not is_complete(events):
        sys.exit("pytest ended before it had run every test.")


def remove_stale_bytecode() -> None:
    """Python trusts a .pyc if the source's size and second match, so it can miss a quick edit."""
    for name, changed in protected.list_files().items():
        if (source := Path(name)).suffix == ".py":
            for compiled in source.parent.glob(f"__pycache__/{source.stem}.*.pyc"):
                if compiled.stat().st_mtime_ns <= changed:
                    compiled.unlink()


if __name__ == "__main__":
    {"before": before, "after": after}[sys.argv[1]](sys.argv[2], sys.argv[3], sys.argv[4:])
