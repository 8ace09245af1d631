"""Boxes: each a real sshd on loopback with a home of its own, behind a line that can be cut."""

import getpass
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
from support.project import wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
SSH = shutil.which("ssh")
_PIP_FILES = [Path.home() / name for name in (".config/pip/pip.conf", ".pip/pip.conf")]
# Read at import, before a test's scratch HOME hides how this machine reaches its packages.
_PIP_SETTINGS = {
    **next(({"PIP_CONFIG_FILE": str(file)} for file in _PIP_FILES if file.exists()), {}),
    **{
        name: value
        for name, value in os.environ.items()
        if re.search(r"^(PIP_|SSL_CERT_|REQUESTS_CA_)|_PROXY$", name, re.IGNORECASE)
    },
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def keygen(path):
    path.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


class Line:
    """A TCP relay."""

    def __init__(self, to_port):
        self.cut_after = None  # bytes towards the box, on one connection; acts once
        self._to_port, self._sockets = to_port, []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._sockets:
            with suppress(OSError, IndexError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._server)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while near := self._server.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self._to_port))
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_counted):
        passed = 0
        with suppress(OSError):
            while data := source.recv(65536):
                passed += len(data)
                if is_counted and self.cut_after is not None and passed > self.cut_after:
                    self.cut_after = None
                    self.cut()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class Client:
    """An `ssh` for PATH that reads only files of its own, and can reach only loopback."""

    def __init__(self, folder):
        self.bin, self.config = folder / "bin", folder / "config"
        self.bin.mkdir(parents=True)
        self.key, self._hosts = keygen(folder / "key"), ""
        self._common = (
            f'Host *\nHostName 127.0.0.1\nPort {free_port()}\nIdentityFile "{self.key}"\n'
            f'IdentityAgent none\nUserKnownHostsFile "{folder}/known_hosts"\n'
            "GlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
        )
        self.config.write_text(self._common)
        command = shlex.join([SSH, "-F", str(self.config), "-l", getpass.getuser()])
        (self.bin / "ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.bin / "ssh").chmod(0o755)

    def name(self, box):
        self._hosts += f"Host {box.name}\nPort {box.line.port}\n"
        self.config.write_text(self._hosts + self._common)


class Box:
    def __init__(self, folder, name, client, shared=()):
        """`shared` are links to put in its saage-remote folder, since installing is slow."""
        self.name, self.folder, self.home = name, folder, folder / f"home of {name}"
        self.root, self.bin = self.home / "saage-remote", folder / "bin"
        self.root.mkdir(parents=True)
        for path in shared:
            (self.root / path.name).symlink_to(path)
        self.bin.mkdir()
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        self.authorized = folder / "authorized_keys"
        self.authorized.write_text(client.key.with_suffix(".pub").read_text())
        self._port, self._sshd = free_port(), None
        self.line = Line(self._port)
        client.name(self)
        self.start()

    def start(self):
        """With a new host key."""
        variables = _PIP_SETTINGS | {
            "HOME": self.home,
            "PATH": f"{self.bin}:{Path(shutil.which('git')).parent}:/usr/bin:/bin",
            "TEST_BOX": self.folder,
            "GIT_CONFIG_NOSYSTEM": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": f"127.0.0.1,{_PIP_SETTINGS.get('no_proxy', '')}",
        }
        settings = " ".join(f'"{name}={value}"' for name, value in variables.items())
        (self.folder / "sshd_config").write_text(
            f'ListenAddress 127.0.0.1:{self._port}\nHostKey "{keygen(self.folder / "host_key")}"\n'
            f'AuthorizedKeysFile "{self.authorized}"\nSetEnv {settings}\n'
            "UsePAM no\nStrictModes no\nPidFile none\nPermitUserRC no\nPasswordAuthentication no\n"
            "ForceCommand cd; printf 'Welcome!\\nno newline'; eval \"$SSH_ORIGINAL_COMMAND\"\n"
        )
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        with (self.folder / "sshd.log").open("ab") as log:
            command = [SSHD, "-D", "-e", "-f", self.folder / "sshd_config"]
            self._sshd = subprocess.Popen(command, env={}, stderr=log)
        wait_until(lambda: is_listening(self._port))

    def processes(self):
        """Those that this box's logins started."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_BOX") == str(self.folder):
                    found.append(process)
        return found

    def power_off(self):
        self._sshd.kill()
        self._sshd.wait()
        self.line.cut()
        while processes := self.processes():
            for act in (psutil.Process.suspend, psutil.Process.kill):  # none sees another die
                for process in processes:
                    with suppress(psutil.Error):
                        act(process)

    def destroy(self):
        self.power_off()
        for link in self.root.glob("code/*/env"):  # other boxes may reach it through this home
            (direct := link.with_name(f"env-{self._port}")).symlink_to(link.resolve())
            direct.replace(link)
        shutil.rmtree(self.home, ignore_errors=True)

    def close(self):
        self.power_off()
        self.line.close()

    def file(self, path, run_id="r"):
        """Where a path of the user's machine lies here."""
        return self.root / "work" / run_id / "files" / Path(path).relative_to("/")
