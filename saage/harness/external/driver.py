"""The process between the engine and a program. It reads its request from a file."""

from __future__ import annotations

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from saage.harness.external.protocol import EventWriter, Finished, Request, program

_GRACE_SECONDS = 5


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
    children = psutil.Process().children(recursive=True)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for child in children:
            with suppress(psutil.Error):
                stop(child)
        children = psutil.wait_procs(children, _GRACE_SECONDS)[1]
