"""The first thing that runs on a box: it installs saage if need be, and then becomes it.

This file is sent as text to the box's own `python3`, which may be old and has no packages.
"""

from __future__ import annotations

import fcntl
import hashlib
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import IO, Any

ROOT = Path.home().resolve() / "saage-remote"
PYTHONS = ["python3", *(f"python3.{minor}" for minor in range(20, 9, -1))]


class Refusal(Exception):
    pass


def write(kind: bytes, payload: str) -> None:
    data = payload.encode(errors="replace")
    sys.stdout.buffer.write(struct.pack("!cI", kind, len(data)) + data)
    sys.stdout.buffer.flush()


def read() -> bytes:
    _, size = struct.unpack("!cI", sys.stdin.buffer.read(5))
    data = sys.stdin.buffer.read(size)
    if len(data) < size:
        sys.exit(1)
    return data


def ask(what: str) -> bytes:
    write(b"v", json.dumps({"wants": what}))
    return read()


def run(*command: Any, **options: Any) -> subprocess.CompletedProcess[str]:
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    return subprocess.run(command, stderr=subprocess.STDOUT, errors="replace", **pipes, **options)


def find_python() -> str:
    if sys.hexversion >= 0x030A0000:
        return sys.executable
    for python in filter(None, map(shutil.which, PYTHONS)):
        if run(python, "-c", "import sys; sys.exit(sys.version_info < (3, 10))").returncode == 0:
            return python
    raise Refusal(f"saage needs Python 3.10 or later; the remote machine has {sys.version[:6]}")


def find_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    found = run("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    return found.stdout.splitlines() if found.returncode == 0 else []


def install_packages(requirements: bytes, lock: IO[str]) -> Path:
    python = find_python()
    name = hashlib.sha256(run(python, "-VV").stdout.encode() + requirements).hexdigest()[:16]
    venv = ROOT / "envs" / name
    if (venv / "ready").exists() and (venv / "bin/python").exists():
        return venv
    write(b"s", "installing saage's dependencies on the remote machine (first time only)")
    shutil.rmtree(venv, ignore_errors=True)
    # If this process dies, what it started keeps the lock until that has ended too.
    held = {"pass_fds": [lock.fileno()]}
    pip = ["-m", "pip"]
    if run(python, "-I", "-m", "venv", venv, **held).returncode:  # Debian leaves ensurepip out
        require(run(python, "-I", "-m", "venv", "--without-pip", venv, **held))
        (venv / "pip.whl").write_bytes(ask("pip"))
        pip = [str(venv / "pip.whl/pip")]
    (venv / "requirements.txt").write_bytes(requirements)
    pip += ["install", "--no-input", "--no-compile", "--no-user", "-r", "requirements.txt"]
    require(run(venv / "bin/python", "-I", *pip, cwd=venv, **held))
    (venv / "ready").touch()
    return venv


def require(done: subprocess.CompletedProcess[str]) -> None:
    if done.returncode:
        raise Refusal("cannot install saage on the remote machine:\n" + done.stdout[-2000:].strip())


def install(code: Path, lock: IO[str]) -> None:
    archive = zipfile.ZipFile(io.BytesIO(ask("code")))
    venv = install_packages(archive.read("requirements.txt"), lock)
    draft = code.with_name("draft")
    for folder in (draft, code):
        shutil.rmtree(folder, ignore_errors=True)
    archive.extractall(draft)
    (draft / "env").symlink_to(venv)
    draft.rename(code)


def become_saage(code: Path) -> None:
    ROOT.mkdir(mode=0o700, exist_ok=True)
    python = code / "env/bin/python"
    if not python.exists():
        with (ROOT / "install.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not python.exists():
                install(code, lock)
    in_use = os.open(code / "requirements.txt", os.O_RDONLY)
    fcntl.flock(in_use, fcntl.LOCK_SH)  # keeps `cleanup` away for as long as saage runs
    os.set_inheritable(in_use, True)
    write(b"v", "{}")
    os.execv(python, [str(python), "-I", str(code)])


def main() -> None:
    hello = json.loads(read())
    sys.stdout.buffer.write(f"\n{hello['mark']}\n".encode())
    try:
        if not shutil.which("git"):
            raise Refusal("git is not on the remote machine's PATH; install it there")
        gpus = find_gpus() if hello["need_gpu"] or not hello["code"] else []
        if hello["need_gpu"] and not gpus:
            raise Refusal("--need-gpu: nvidia-smi finds no GPU on the remote machine")
        if hello["code"]:
            become_saage(ROOT / "code" / hello["code"])
        python = run(find_python(), "-V").stdout.strip()
        write(b"v", json.dumps({"python": python, "gpus": gpus}))
    except Refusal as refusal:
        write(b"e", str(refusal))
    except OSError as error:
        write(b"e", f"cannot install saage on the remote machine: {error}")


if __name__ == "__main__":
    main()
