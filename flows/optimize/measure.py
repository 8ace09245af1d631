"""Runs the user's commands, and finds the metric in what they print."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SHOWN, SEARCHED = 4000, 16 * 2**20  # of the end of each stream
NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
VALUE = rf"(?:(?P<minutes>\d+)m(?=[\d.]+s))?(?P<number>{NUMBER}|-?(?:nan|inf)\b)"
UNIT = r"(?: ?(?P<unit>[a-zµμ]+\b(?:/[a-z]+\b)?|%)(?![ ]?[=:]))?"
# Tools such as timeit and hyperfine change their unit as the number shrinks.
SCALES = [
    {
        **dict.fromkeys(("ns", "nsec"), 1e-9),
        **dict.fromkeys(("us", "µs", "μs", "usec"), 1e-6),
        **dict.fromkeys(("ms", "msec"), 1e-3),
        **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
        **dict.fromkeys(("min", "minutes"), 60),
    },
    {"B": 1, "bytes": 1, "kB": 1e3, "KB": 1e3, "MB": 1e6, "GB": 1e9}
    | {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30},
    {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9},
]
NOT_DATA = re.compile(r"\.git|\.?venv|__pycache__|\.\w+_cache|\.DS_Store|.*\.pyc")


class Failed(Exception):
    pass


def sample(command: str, metric: str, first: str) -> None:
    """One run of the code as the user has it. `first` lists the first sample, if there is one."""
    began = time.monotonic()
    streams = _run_as_found(command)
    seconds = time.monotonic() - began
    found = _reading(streams, metric, *json.loads(first))
    print(json.dumps({**found, "seconds": seconds}))


def check(command: str) -> None:
    _run_as_found(command)


def score(command: str, metric: str, first: str) -> None:
    streams, earlier = _run(command), json.loads(first)
    found = _reading(streams, metric, earlier)
    if earlier["count"] == 1 < found["count"]:
        raise Failed(
            f"{_end_of(streams)}\n{metric} was printed {found['count']} times, and at the start "
            "only once. Only the benchmark may print it."
        )
    print(f"{_end_of(streams)}\nscore={found['score']}")


def run(command: str) -> None:
    print(_end_of(_run(command)))


def _run(command: str) -> list[str]:
    """Its stdout and stderr. They go to files, since a server that it leaves would hold a pipe."""
    shell = ["bash", "-o", "pipefail"] if shutil.which("bash") else ["sh"]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:

        def streams() -> list[str]:
            for file in (out, err):
                file.seek(max(0, file.seek(0, os.SEEK_END) - SEARCHED))
            texts = (file.read().decode(errors="replace") for file in (out, err))
            return [re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text) for text in texts]

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(_end_of(streams())))  # its time is up
        if code := subprocess.call([*shell, "-ec", command], stdout=out, stderr=err):
            raise Failed(f"{_end_of(streams())}\n`{command}` exited with {code}.")
        return streams()


def _run_as_found(command: str) -> list[str]:
    """A failure here is most often for want of a file that git ignores."""
    try:
        return _run(command)
    except Failed as failure:
        tops = os.environ["SAAGE_WORKTREE"].split(os.pathsep)
        lacking = sorted(_lacking(Path(tops[-1], os.path.relpath(".", tops[0])), Path()))
        likely = [path for path in lacking if Path(path).name in str(failure)] or lacking[:8]
        if not likely:
            raise
        linked = [name for name in json.loads(os.environ["OPTIMIZE_LINK"]) if name not in likely]
        setting = shlex.quote(f"link={json.dumps(linked + likely)}")
        raise Failed(
            f"{failure}\nIt ran in a copy, which lacks what git ignores. Have it build what is "
            "built from your code. If it needs these as they are, "
            f"start a new run with --set {setting}"
        ) from None


def _lacking(workspace: Path, folder: Path) -> Iterator[str]:
    for entry in (workspace / folder).iterdir():
        path = folder / entry.name
        if NOT_DATA.fullmatch(entry.name) or path.is_symlink():
            continue
        if not path.exists():
            yield path.as_posix()
        elif entry.is_dir():
            yield from _lacking(workspace, path)


def _reading(
    streams: list[str], metric: str, first: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The metric's last value, in the form and the unit of the `first` reading."""
    form, matches = _matches(streams, metric, first and first["form"])
    last = matches[-1]
    value = float(last["number"].replace(",", "")) + 60 * int(last["minutes"] or 0)
    if not math.isfinite(value):
        raise Failed(f"{_end_of(streams)}\n{metric} is {value}, which is no score.")
    unit = last["unit"] or ""
    if unit != "%" and not any(unit.partition("/")[0] in scale for scale in SCALES):
        unit = ""  # just the next word
    if first and unit != first["unit"]:
        if (factor := _factor(unit, first["unit"])) is None:
            units = f"{unit or 'no unit'}, and at the start in {first['unit'] or 'no unit'}"
            raise Failed(f"{_end_of(streams)}\n{metric} is in {units}.")
        value, unit = float(f"{value * factor:.12g}"), first["unit"]
    number = int(value) if value.is_integer() and abs(value) < 2**53 else value
    return {"score": number, "unit": unit, "count": len(matches), "form": form}


def _matches(streams: list[str], metric: str, only: int | None) -> tuple[int, list[re.Match[str]]]:
    """In the first form that is found: by the way that it is written, and then by its stream."""
    name = re.escape(metric.strip())
    alone = rf"(?<![\w./-]){name}"
    patterns = (
        rf"""{alone}["']?[ \t]*(?:\([^()\n]*\)[ \t]*)?[=:][ \t]*["']?{VALUE}{UNIT}""",
        rf"{alone}[ \t|]+{VALUE}{UNIT}",
        rf"(?<![\w.,]){VALUE}{UNIT}[ \t]*{name}(?![\w/-])",
    )
    forms = [(pattern, text) for pattern in patterns for text in streams]
    for form, (pattern, text) in enumerate(forms):
        if only in (None, form) and (found := list(re.finditer(pattern, text, re.IGNORECASE))):
            return form, found
    named = re.findall(rf"""([A-Za-z][\w./-]*)["']?[ \t]*[=:][ \t]*{NUMBER}""", "\n".join(streams))
    others = f" It printed: {', '.join(list(dict.fromkeys(named))[-12:])}." if named else ""
    raise Failed(
        f"{_end_of(streams)}\nThe command printed no number named {metric!r}.{others}\n"
        f"It should print a line such as: {metric}=1.5"
    )


def _factor(unit: str, wanted: str) -> float | None:
    (unit, _, per), (wanted, _, wanted_per) = unit.partition("/"), wanted.partition("/")
    fitting = (scale for scale in SCALES if unit in scale and wanted in scale and per == wanted_per)
    return next((scale[unit] / scale[wanted] for scale in fitting), None)


def _end_of(streams: list[str]) -> str:
    return "\n".join(text[-SHOWN:].rstrip() for text in reversed(streams) if text.strip())


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")
    try:
        {"sample": sample, "check": check, "score": score, "run": run}[sys.argv[1]](*sys.argv[2:])
    except Failed as failure:
        sys.exit(str(failure).strip())
