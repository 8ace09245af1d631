"""Gives up work that was begun, and leaves no command of it running."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from saage.runs import paths
from saage.runs.effects import Effects
from saage.runs.recorder import Recorder
from saage.runs.records import Retired
from saage.shell import commands


async def retire(recorder: Recorder, record: Retired) -> None:
    await stop_commands(recorder, record.steps)
    recorder.append(record)


async def stop_commands(recorder: Recorder, steps: Iterable[str] = (paths.ROOT,)) -> None:
    """End the commands within `steps` that an earlier engine left running."""
    outer = set(steps)

    async def stop(path: str, launch: commands.Launch) -> None:
        # One that finished by itself keeps its intent, so that a resume still takes its result.
        if commands.inspect(launch, recorder.folder).status != "finished":
            intent = recorder.history.intents[path]
            await commands.stop(launch, recorder.folder)
            Effects(recorder, intent.step, intent.part).abandon()

    await asyncio.gather(
        *(
            stop(path, launch)
            for path, launch in commands.launches(recorder.history, recorder.folder).items()
            if paths.within_any(path, outer)
        )
    )
