"""A run's log, read on the box, which alone has the output of commands that are running."""

from __future__ import annotations

import os
import select
import sys

import msgspec

from saage.remote.host.layout import HostedRun
from saage.remote.protocol import Connection, LogItem, Unreachable, Watch
from saage.runs.narration import Line
from saage.views.log import Bookmark, RunLog


def send_log(connection: Connection, hosted: HostedRun, watch: Watch) -> None:
    os.environ.update(watch.environment)
    after = msgspec.convert(watch.after or 0, Bookmark | int)
    if isinstance(after, int):
        _send_setup_log(connection, hosted, watch, after)
    if hosted.run.ledger.exists():
        log = RunLog(hosted.run, watch.step, None if isinstance(after, int) else after)
        for batch in log.follow(_pause) if watch.follow else [log.read()]:
            for entry in batch:
                line, output = (entry, None) if isinstance(entry, Line) else (None, entry)
                connection.send(LogItem(line, output, log.bookmark()))
        log.require_step()
    connection.send(LogItem())


def _send_setup_log(connection: Connection, hosted: HostedRun, watch: Watch, shown: int) -> None:
    with hosted.setup_log.open("a+", errors="replace") as setup:
        setup.seek(0)
        setup.read(shown)
        while True:
            has_begun = hosted.set_up.exists() and hosted.state().status != "preparing"
            is_preparing = hosted.is_claimed() and not has_begun
            if (text := setup.read()) and watch.step is None:
                shown += len(text)
                connection.send(LogItem(None, ("--ws-setup", "stdout", text), shown))
            if not (watch.follow and is_preparing):
                return
            _pause()


def _pause(seconds: float = 0.1) -> None:
    if select.select([sys.stdin], [], [], seconds)[0]:  # input here means that the client left
        raise Unreachable
