"""The process that starts an agent program for the engine, and stops what it leaves running.

It reads its request from a file. The engine starts it by this module's name.
"""

from __future__ import annotations

import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import msgspec

from saage.harness.external.driver_protocol import EventWriter, Finished, Request, program

_GRACE_SECONDS = 5
_EXIT_SECONDS = 60
# Half of an emoji, left where a program cut a text short.
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that temporary files go
    file = Path(sys.argv[1])
    request = msgspec.json.decode(file.read_bytes(), type=Request)
    file.unlink()
    events = EventWriter(request)
    with suppress(Finished):
        try:
            program(request.program).drive(request, events)
        except (OSError, subprocess.SubprocessError) as error:
            events.end("fault", str(error))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            events.end("fault", f"saage cannot read what this version of it prints: {error!r}")
    _stop_children()


def _stop_children() -> None:
    import psutil

    children = psutil.Process().children(recursive=True)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for child in children:
            with suppress(psutil.Error):
                stop(child)
        children = psutil.wait_procs(children, _GRACE_SECONDS)[1]


class Process:
    """A program that reads its prompt, and prints a JSON event on each line."""

    def __init__(self, argv: Sequence[str], prompt: str, environment: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the driver)
        with tempfile.TemporaryFile() as stdin:
            stdin.write(prompt.encode())
            stdin.seek(0)
            self._child = subprocess.Popen(
                argv, stdin=stdin, stdout=subprocess.PIPE, stderr=self._errors, env=environment
            )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for line in cast(IO[bytes], self._child.stdout):
            if line.startswith(b"{"):
                text = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False)
                yield json.loads(_LONE_SURROGATE.sub("\ufffd", text))

    def exit_error(self) -> str:
        """Wait for it to exit, and so to save its session. Empty if its status is 0."""
        if not (code := self._child.wait(_EXIT_SECONDS)):
            return ""
        self._errors.seek(0)
        errors = self._errors.read()
        sys.stderr.buffer.write(errors)
        return f"it exited with status {code}\n{errors.decode(errors='replace')}".strip()
