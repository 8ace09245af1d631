"""Stops a run's commands at their time limits, if the engine has died.

An engine starts this process with its first command that has a time limit. It waits for its
stdin to close, which means that the engine is gone, and only then imports the rest.
"""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from saage.runs.folder import RunFolder
    from saage.shell.base import Launch

_PULSE_SECONDS = 0.2
FILE_CLOCK_LAG = 0.05  # so that file times, which lag, show a resume that it was overdue


def main() -> None:
    sys.stdin.read()
    import asyncio

    asyncio.run(_watch(Path(sys.argv[1])))


async def _watch(path: Path) -> None:
    import asyncio

    from saage.runs.folder import RunFolder
    from saage.runs.history import History
    from saage.runs.ledger import LedgerReader
    from saage.shell.launch_state import inspect, launches

    folder, history = RunFolder(path), History()
    reader = LedgerReader(folder)
    history.catch_up(reader)
    watched = {launch.token for launch in launches(history, folder).values() if launch.due}
    stopping = []
    while watched and folder.ledger.exists():
        await asyncio.sleep(_PULSE_SECONDS)
        history.catch_up(reader)  # a resume may take a command's result, or give it more time
        still_open = [each for each in launches(history, folder).values() if each.token in watched]
        watched = set()
        for launch in still_open:
            if not launch.due or not (launch.job or inspect(launch, folder).status == "running"):
                continue
            if time.time() < launch.due + FILE_CLOCK_LAG or folder.is_live():
                watched.add(launch.token)
            else:
                stopping.append(asyncio.create_task(_stop(launch, folder)))
    await asyncio.gather(*stopping, return_exceptions=True)


async def _stop(launch: Launch, folder: RunFolder) -> None:
    from saage.shell.clusters.base import executor_for
    from saage.shell.clusters.jobs import inspect_job
    from saage.shell.launch_state import STOPPED, end

    if launch.job is None:
        await end(launch, folder)
    elif inspect_job(launch, folder).status == "running":
        (folder.spool / (launch.token + STOPPED)).touch()
        executor_for(launch.job, folder).cancel(launch.token)
