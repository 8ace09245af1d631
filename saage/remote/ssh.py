"""A connection to saage on a box, through the system's OpenSSH, and the code that it installs."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from msgspec import Struct

from saage.errors import UsageError
from saage.remote.protocol import Connection, Say, Unreachable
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

_PACKAGE = Path(__file__).parent.parent
_PROJECT = _PACKAGE.parent / "pyproject.toml"
_EXTRAS = ("acp", "azure", "bedrock", "mcp", "remote", "vertex")
_LEFT_OUT = ("__pycache__", "builtin_flows")  # a flow travels with its run
_ENTRY = "from saage.remote.host.rpc import serve\n\nserve()\n"


class Greeting(Struct):
    wants: str | None = None
    python: str = ""
    gpus: tuple[str, ...] = ()


class _SshConnection(Connection):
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
        with suppress(OSError):  # the next write raises if the connection is lost
            self._writer.write(json.dumps(source).encode() + b"\n")
        self.send({"mark": mark, "code": code, "need_gpu": need_gpu})
        self._await_login(mark.encode())
        while (greeting := self.receive(Greeting)).wants:
            is_code = greeting.wants == "code"
            self.send_bytes(_code_archive() if is_code else _pip_wheel())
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
            advice = "If you rebuilt the machine, remove the old key:"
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
) -> Iterator[Connection]:
    """Installs this saage on the box if it is not there. With `patience`, ssh asks nothing."""
    with _opened(target, say, patience) as connection:
        connection.greet(_code_hash(), need_gpu)
        yield connection


def probe(target: Target, patience: int | None = None) -> Greeting:
    """What the box has. Nothing is installed."""
    with _opened(target, print, patience) as connection:
        return connection.greet(None, False)


@contextmanager
def _opened(target: Target, say: Say, patience: int | None) -> Iterator[_SshConnection]:
    with tempfile.TemporaryFile() as errors:  # a pipe would be held open by ControlPersist
        connection = _SshConnection(target, say, errors, patience)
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


@cache
def _sources() -> dict[str, bytes]:
    sources = {}
    for folder, folders, names in os.walk(_PACKAGE):
        folders[:] = sorted(name for name in folders if name not in _LEFT_OUT)
        inside = Path(folder).relative_to(_PACKAGE.parent).as_posix()
        for name in sorted(names):
            if not name.startswith("."):
                sources[f"{inside}/{name}"] = Path(folder, name).read_bytes()
    return sources


@cache
def _code_hash() -> str:
    """A hash of the code and of what it requires."""
    digest = hashlib.sha256(_PROJECT.read_bytes() if _is_checkout() else _requirements().encode())
    for name, data in _sources().items():
        digest.update(f"{name} {len(data)}\n".encode() + data)
    return digest.hexdigest()[:16]


def _code_archive() -> bytes:
    """The running saage, from a checkout or from an installed wheel."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in _sources().items():
            packed.writestr(name, data)
        packed.writestr("__main__.py", _ENTRY)
        packed.writestr("requirements.txt", _requirements())
    return buffer.getvalue()


def _pip_wheel() -> bytes:
    """For a box whose Python has no pip of its own."""
    import sysconfig

    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in (bundled, Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled)):
        for wheel in folder.glob("pip-*.whl"):
            return wheel.read_bytes()
    raise UsageError("the remote machine's Python has no pip; install python3-venv there")


def _is_checkout() -> bool:
    return _PROJECT.is_file() and 'name = "saage"' in _PROJECT.read_text(encoding="utf-8")


def _requirements() -> str:
    if _is_checkout():  # its installed metadata may be older than its pyproject.toml
        import tomlkit

        project = tomlkit.parse(_PROJECT.read_text(encoding="utf-8")).unwrap()["project"]
        optional = project["optional-dependencies"]
        extras = (line for extra in _EXTRAS for line in optional.get(extra, ()))
        return "\n".join(sorted([*project["dependencies"], *extras]))
    from importlib.metadata import requires

    wanted = re.compile(rf"""(;| and) extra == ['"](?:{"|".join(_EXTRAS)})['"]$""")
    lines = (wanted.sub("", line) for line in requires("saage") or ())
    return "\n".join(sorted(line for line in lines if "extra ==" not in line))
