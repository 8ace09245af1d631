"""A connection to saage on a box, through the system's OpenSSH."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from msgspec import Struct

from saage.errors import UsageError
from saage.remote import installation
from saage.remote.connection import Say, Unreachable, Wire
from saage.remote.targets import Target, remote_home

# The only text that the box's shell ever sees. All else comes over stdin.
_COMMAND = "python3 -I -c 'import json,sys;exec(json.loads(sys.stdin.buffer.readline()))'"
_OPTIONS = (
    "StrictHostKeyChecking=accept-new",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
)
_CONNECT_SECONDS = 20


class Greeting(Struct):
    wants: str | None = None
    python: str = ""
    gpus: tuple[str, ...] = ()


class _Connection(Wire):
    def __init__(self, target: Target, say: Say, errors: IO[bytes], patience: int | None) -> None:
        self._target, self._errors = target, errors
        # ssh's own limit ends at the key exchange, and a login can hang after that.
        self._login_seconds = 3 * (patience or _CONNECT_SECONDS) if _is_batch(patience) else None
        command = [program("ssh"), *_arguments(target, patience), "--", target.host, _COMMAND]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors)
        assert self._process.stdin and self._process.stdout
        super().__init__(self._process.stdout, self._process.stdin, say)

    def greet(self, code: str | None, need_gpu: bool) -> Greeting:
        source = Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8")
        mark = os.urandom(8).hex()
        with suppress(OSError):  # the next write tells
            self._writer.write(json.dumps(source).encode() + b"\n")
        self.send({"mark": mark, "code": code, "need_gpu": need_gpu})
        self._await_login(mark.encode())
        while (greeting := self.receive(Greeting)).wants:
            is_code = greeting.wants == "code"
            self.send_bytes(installation.archive() if is_code else installation.pip_wheel())
        return greeting

    def _await_login(self, mark: bytes) -> None:
        limit = threading.Timer(self._login_seconds or 0, self._give_up)
        if self._login_seconds:
            limit.start()
        try:  # a login shell may print anything first
            if not any(line.strip() == mark for line in self._reader):
                raise self.lost()
        finally:
            limit.cancel()

    def _give_up(self) -> None:
        os.write(self._errors.fileno(), f"\nthe login took over {self._login_seconds} s\n".encode())
        self._process.terminate()

    def lost(self) -> Unreachable:
        self.close(patience=2)
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace")
        lines = [line for line in said.splitlines() if line and "Permanently added" not in line]
        box = f"{self._target.name} ({self._target.address})"
        if "HOST IDENTIFICATION HAS CHANGED" in said:
            where = [line for line in lines if "Offending" in line or "ssh-keygen" in line]
            advice = "If you rebuilt the box, remove the old key:"
            return Unreachable("\n".join([f"the host key of {box} has changed. {advice}", *where]))
        if self._process.returncode == 127:
            return Unreachable(f"{box} has no python3 on its PATH; saage needs 3.10 or later")
        return Unreachable(f"no connection to {box}: " + ("\n".join(lines[-6:]) or "it was cut"))

    def close(self, patience: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.terminate()
        self._process.wait()
        super().close()


@contextmanager
def connect(
    target: Target, say: Say, *, need_gpu: bool = False, patience: int | None = None
) -> Iterator[Wire]:
    """Installs this saage on the box if it is not there. With `patience`, ssh asks nothing."""
    with _opened(target, say, patience) as connection:
        connection.greet(installation.identity(), need_gpu)
        yield connection


def probe(target: Target, patience: int | None = None) -> Greeting:
    """What the box has. Nothing is installed."""
    with _opened(target, print, patience) as connection:
        return connection.greet(None, False)


@contextmanager
def _opened(target: Target, say: Say, patience: int | None) -> Iterator[_Connection]:
    with tempfile.TemporaryFile() as errors:  # a pipe would be held open by ControlPersist
        connection = _Connection(target, say, errors, patience)
        try:
            yield connection
        finally:
            connection.close()


def own_key() -> Path:
    """The key that saage gives to machines that it spawns. Made on first use."""
    key = remote_home() / "id_ed25519"
    if not key.exists():
        command = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "saage", "-f"]
        made = subprocess.run([*command, key], capture_output=True, input="", text=True)
        if made.returncode:
            raise UsageError(f"cannot make {key}: {made.stderr.strip()}")
    return key


def program(name: str) -> str:
    if (found := shutil.which(name)) is None:
        raise UsageError(f"{name} is not on PATH; install OpenSSH's client")
    return found


def _is_batch(patience: int | None) -> bool:
    """Whether ssh must not ask for a password."""
    return bool(patience) or not (sys.stdin and sys.stdin.isatty())


def _arguments(target: Target, patience: int | None) -> Iterator[str]:
    options = [*_OPTIONS, f"ConnectTimeout={patience or _CONNECT_SECONDS}"]
    if _is_batch(patience):
        options.append("BatchMode=yes")
    if target.key:
        options.append("IdentitiesOnly=yes")
        yield from ("-i", target.key)
    if target.instance:  # a cloud gives the same address to one machine after another
        known = (remote_home() / "known_hosts").as_posix().replace("%", "%%")
        options += [f"HostKeyAlias=lambda-{target.instance}", f'UserKnownHostsFile="{known}"']
    if target.user:
        yield from ("-l", target.user)
    if target.port:
        yield from ("-p", str(target.port))
    yield "-T"
    yield from (f"-o{option}" for option in options)
