"""A remote run's log: from its box, or from its mirror once the box is gone."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, cast

import msgspec

from saage.remote.control import RECONNECT_PAUSES
from saage.remote.protocol import Gone, LogItem, Say, Unreachable, Watch
from saage.remote.remote_run import RemoteRun
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.narration import Line, Tone
from saage.views.log import Bookmark, Output, RunLog


def log_entries(
    run: RemoteRun, step: str | None, live: bool, say: Say, bookmark: Any = None
) -> Iterator[Line | Output]:
    """With `live`, a connection that is cut is made again, and no entry is given twice."""
    pauses: list[float] = []  # a box that has never answered is not waited for
    while True:
        is_connected = False
        try:
            with run.connect(say) as connection:
                is_connected, pauses = True, list(RECONNECT_PAUSES if live else ())
                to_mask = run.handoff.needs.environment(insist=False)
                connection.send(Watch(run.placement, step, live, to_mask, bookmark))
                while (told := connection.receive(LogItem)) != LogItem():
                    bookmark = told.bookmark
                    if told.line:
                        yield Line(cast(Tone, told.line[0]), *told.line[1:])
                    elif told.output:
                        yield Output(*told.output)
                run.sync(connection)
            return
        except Unreachable as error:
            lost = error
        if isinstance(lost, Gone) or not pauses or (not is_connected and _has_ended(run, say)):
            break
        if is_connected:
            say("the connection was lost, but the run continues; reconnecting")
        time.sleep(pauses.pop(0))
    has_ended = _has_ended(run, say)
    if not run.folder.ledger.exists():
        raise lost
    after = msgspec.convert(bookmark, Bookmark) if isinstance(bookmark, list | Bookmark) else None
    yield from RunLog(run.folder, step, after).read()
    if not has_ended:
        raise Unreachable(f"{lost}\nThe log above ends where the run was last seen.")


def _has_ended(run: RemoteRun, say: Say) -> bool:
    """Checks the mirror, since a machine that has terminated itself cannot answer."""
    with run.mirror() as mirror:
        run.recover(mirror, say)
    history = History()
    history.catch_up(LedgerReader(run.folder))
    return history.ended is not None
