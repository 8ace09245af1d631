"""A run's log, read on the box, which alone has the output of commands that are running."""

from __future__ import annotations

import os
import select
import sys

import msgspec

from saage.remote.connection import Unreachable, Wire
from saage.remote.host.layout import Berth
from saage.remote.protocol import Told, Watch
from saage.runs.narration import Line
from saage.views.log import Bookmark, RunLog


def tell_log(wire: Wire, berth: Berth, watch: Watch) -> None:
    os.environ.update(watch.environment)
    after = msgspec.convert(watch.after or 0, Bookmark | int)
    if isinstance(after, int):
        _send_setup_log(wire, berth, watch, after)
    if berth.run.ledger.exists():
        log = RunLog(berth.run, watch.step, None if isinstance(after, int) else after)
        for batch in log.follow(_pause) if watch.follow else [log.read()]:
            for entry in batch:
                line, output = (entry, None) if isinstance(entry, Line) else (None, entry)
                wire.send(Told(line, output, log.bookmark()))
        log.require_step()
    wire.send(Told())


def _send_setup_log(wire: Wire, berth: Berth, watch: Watch, shown: int) -> None:
    with berth.setup_log.open("a+", errors="replace") as setup:
        setup.seek(0)
        setup.read(shown)
        while True:
            has_begun = berth.set_up.exists() and berth.standing().status != "preparing"
            is_preparing = berth.is_claimed() and not has_begun
            if (text := setup.read()) and watch.step is None:
                shown += len(text)
                wire.send(Told(None, ("--ws-setup", "stdout", text), shown))
            if not (watch.follow and is_preparing):
                return
            _pause()


def _pause(seconds: float = 0.1) -> None:
    if select.select([sys.stdin], [], [], seconds)[0]:  # input here means that the client left
        raise Unreachable
