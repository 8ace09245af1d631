"""Runs one command on a Ray node. It is sent there, and so uses only the standard library.

A job has one log, and nothing else comes back from it. So stdout, stderr, the kept files and
the exit code all go there, as lines of `kind| JSON`.
"""

from __future__ import annotations

import base64
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

ORDERS = "saage-orders.json"
MOST_BYTES = 100_000_000  # each way; Ray's dashboard takes no more than 100 MiB
_NEVER_KEPT = (".git", "__pycache__", "node_modules")
_PIPE_BYTES = 1024 * 1024  # no pipe holds more

Rules = list[tuple[str, bool]]


def is_kept(name: str, rules: Rules) -> bool:
    return next((wanted for regex, wanted in reversed(rules) if re.search(regex, name)), False)


def kept_files(root: str, rules: Rules) -> Iterator[str]:
    for folder, folders, files in os.walk(root) if rules else ():
        if "pyvenv.cfg" in files and folder != root:
            folders[:] = files[:] = []
        folders[:] = [name for name in folders if name not in _NEVER_KEPT]
        for path in (os.path.join(folder, name) for name in files):
            name = os.path.relpath(path, root).replace(os.sep, "/")
            if is_kept(name, rules) and os.path.isfile(path) and not os.path.islink(path):
                yield name


def _report(kind: str, value: object) -> None:
    print(f"{kind}| {json.dumps(value)}", flush=True)


def _run(program: str, script: str, cwd: str, variables: dict[str, str]) -> int:
    """It ends when its shell does, even if a background child holds its output open."""
    # Ray has put its copy of the workspace on the path, and this program.
    own = {os.getcwd(): cwd, os.path.dirname(os.path.realpath(__file__)): ""}
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(":"))
    path = ":".join(filter(None, (own.get(os.path.realpath(entry), entry) for entry in entries)))
    stderr = script + ".err"  # a pipeline reads it, to learn why one of its commands ended
    shell = subprocess.Popen(
        ["/bin/sh", "-c", f'exec {program} "$0"', script],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, "SAAGE_STDERR": stderr, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    assert shell.stdout and shell.stderr
    pipes = {shell.stdout.fileno(): "out", shell.stderr.fileno(): "err"}
    code = None
    while pipes and code is None:
        code = shell.poll()
        for pipe in select.select(list(pipes), [], [], 0.1 if code is None else 0)[0]:
            if data := os.read(pipe, _PIPE_BYTES):
                _report(pipes[pipe], data.decode(errors="surrogateescape"))
                if pipes[pipe] == "err":
                    with open(stderr, "ab") as file:
                        file.write(data)
            else:
                del pipes[pipe]
    code = shell.wait()
    return code if code >= 0 else 128 - code


def _versions(root: str, rules: Rules) -> dict[str, tuple[int, int]]:
    found = {name: os.stat(os.path.join(root, name)) for name in kept_files(root, rules)}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}


def _that_fit(sizes: dict[str, int]) -> dict[str, int]:
    """The smallest files first. One that nobody asked for, such as a download, fails no job."""
    fitting, room = {}, MOST_BYTES
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room < 0:
            limit = f"only {MOST_BYTES // 10**6} MB of files can come back from Ray"
            _report("err", f"saage: {limit}, so {name} and any larger ones were not saved\n")
            break
        fitting[name] = sizes[name]
    return fitting


def _send_back(root: str, sizes: dict[str, int]) -> None:
    if sum(sizes.values()) > MOST_BYTES:
        limit = f"the {MOST_BYTES // 10**6} MB that can come back without a shared disk"
        raise OSError(f"its `keep` files are over {limit}")
    for name in sizes:
        with open(os.path.join(root, name), "rb") as file:
            _report("keep", {"name": name, "mode": os.fstat(file.fileno()).st_mode})
            while chunk := file.read(_PIPE_BYTES):
                _report("keep", base64.b64encode(chunk).decode())
        _report("keep", "")


def _carry_out(orders: dict[str, Any], scratch: str) -> int:
    cwd, rules = orders["cwd"] or os.path.join(scratch, "workspace"), orders["keep"]
    if orders["cwd"] is None:
        if orders["has_files"]:  # Ray shares its copy between jobs
            shutil.copytree(".", cwd)
        for name, target in orders["links"].items():
            os.makedirs(os.path.dirname(os.path.join(cwd, name)), exist_ok=True)
            os.symlink(target, os.path.join(cwd, name))
        os.makedirs(cwd, exist_ok=True)
    with open(script := os.path.join(scratch, "command.sh"), "wb") as file:
        file.write(orders["script"].encode(errors="surrogateescape"))
    before = _versions(cwd, rules)
    code = _run(orders["shell"], script, cwd, orders["variables"])
    after = _versions(cwd, rules)
    changed = {name: now[0] for name, now in after.items() if now != before.get(name)}
    _send_back(cwd, _that_fit(changed) if orders["may_skip"] else changed)
    return code


def main() -> int:
    with open(path := os.path.join(os.path.dirname(__file__), ORDERS), "rb") as file:
        orders = json.load(file)
    os.unlink(path)  # it holds secrets
    scratch, code = tempfile.mkdtemp(prefix="saage-"), 1
    try:
        code = _carry_out(orders, scratch)
        _report("exit", code)
    except OSError as error:
        _report("problem", f"failed on its node: {error}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    print(".\n" * 10)  # Ray puts the last ten lines of a failed job in its listing
    return code


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that its folder is removed
    sys.exit(main())
