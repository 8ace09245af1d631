"""`--ws-setup`: a command that readies the workspace, once on each box."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from saage.errors import UsageError
from saage.providers.catalog import KEY_VARIABLES
from saage.remote.host.layout import Berth
from saage.remote.host.unpack import restore_files
from saage.remote.protocol import Order
from saage.secrets.masker import WorkspaceMasker
from saage.shell.pipelines import with_pipefail
from saage.shell.shells import find_shell


def set_up(berth: Berth, order: Order) -> None:
    if order.job.setup:
        (berth.path / "setup.pid").write_text(str(os.getpid()))
        run_setup(berth, order)
        restore_files(berth)  # after a move, the checkpoint wins over whatever the command reset
    berth.set_up.touch()


def stop_setup(berth: Berth) -> None:
    if berth.is_claimed():
        with suppress(OSError, ValueError):
            os.killpg(int((berth.path / "setup.pid").read_text()), signal.SIGKILL)
            berth.note("it was killed during its --ws-setup")
    berth.claim(wait=True)
    berth.let_go()


def run_setup(berth: Berth, order: Order) -> None:
    """It ends when its shell does, even if a server that it started holds its output open."""
    secrets, script = order.secrets, order.job.setup or ""
    workspace = berth.files / order.job.workspace
    listed = {name: secrets.environment[name] for name in secrets.masked}
    masker = WorkspaceMasker(listed, os.environ, str(workspace))
    masker.watch(script, workspace)
    keys = {*KEY_VARIABLES, *secrets.key_names}
    with tempfile.TemporaryFile(dir=berth.path) as raw:  # it has no name, and dies with its users
        process = subprocess.Popen(
            [find_shell(), "-ec", with_pipefail(script, script)],
            cwd=workspace,
            env={name: value for name, value in os.environ.items() if name not in keys}
            | {"SAAGE_PYTHON": sys.executable, "SAAGE_STDERR": str(berth.setup_log)},
            stdout=raw,
            stderr=raw,
        )

        def output() -> Iterator[bytes]:
            offset = 0
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                data = os.pread(raw.fileno(), os.fstat(raw.fileno()).st_size - offset, offset)
                offset += len(data)
                masker.refresh()
                yield data

        with berth.setup_log.open("ab", buffering=0) as log:
            log.writelines(masker.chunks(output()))
    if process.returncode:
        raise UsageError(f"--ws-setup exited with {process.returncode}")
