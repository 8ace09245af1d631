"""Lists the files to migrate, and picks the few that are tried first."""

import json
import os
import shlex
import subprocess
import sys


def find(pathspecs: str, matching: str) -> list[str]:
    """Text files, tracked or new, but no ignored one and no link."""
    search = ["git", "grep", "--untracked", "--no-color", "--no-full-name", "-IlzE", "-e", matching]
    try:
        ran = subprocess.run([*search, "--", *shlex.split(pathspecs)], capture_output=True)
    except ValueError as error:
        sys.exit(f"Cannot read files={pathspecs}: {error}")
    if ran.returncode > 1:
        sys.exit(f"Cannot list the files: {ran.stderr.decode(errors='replace').strip()}")
    return [name for name in os.fsdecode(ran.stdout).split("\0") if name]


def spread(names: list[str], count: int) -> list[str]:
    """From small to large, so that what these cost says what the rest will."""
    by_size, count = sorted(names, key=os.path.getsize), min(count, len(names))
    return [by_size[(2 * place + 1) * len(names) // (2 * count)] for place in range(count)]


def main(first: str, pathspecs: str, matching: str) -> None:
    if int(first) < 1:
        sys.exit("first must be 1 or more.")
    if not (names := find(pathspecs, matching)):
        sys.exit(
            f"No file matches {pathspecs}" + (f" and contains {matching}." if matching else ".")
        )
    few = spread(names, int(first))
    print(json.dumps({"first": few, "rest": sorted(set(names) - set(few))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
