"""The process that an event's run happens in.

It creates the run itself, so a server that dies cannot leave a run that is created and not started.
Any number of these may be started for one event: the engine lets in only one.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import msgspec

from saage import api
from saage.errors import UsageError
from saage.runs.folder import runs_root
from saage.server.triggers import event_store


class StartRequest(msgspec.Struct):
    run_id: str
    flow: str
    knobs: dict[str, Any]
    budget: dict[str, str]


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=StartRequest)
    try:
        if event_store.is_pending(request.run_id):
            api.run_flow(
                request.flow,
                knobs=request.knobs,
                budget=request.budget,
                run_id=request.run_id,
                on_open=lambda _: _has_opened(request.run_id),
            )
    except UsageError as error:
        sys.exit(str(error))
    except api.Interrupted as stop:
        sys.exit(128 + stop.signal_number)


def _has_opened(run_id: str) -> None:
    event_store.settle(run_id, "started")
    with (runs_root() / run_id / "engine.log").open("wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
