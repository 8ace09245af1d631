"""Abandons started work: stops its commands and withdraws its questions."""

from __future__ import annotations

import asyncio
from collections.abc import Container, Iterable

from saage.errors import Halt
from saage.runs import effect_kinds, paths
from saage.runs.effects import Effects
from saage.runs.recorder import Recorder
from saage.runs.records import Retired
from saage.shell import commands


async def retire(recorder: Recorder, record: Retired) -> None:
    if not await stop_commands(recorder, record.steps):
        raise Halt("provider", "cannot stop a job, because its executor is not responding")
    recorder.append(record)


def withdraw_gates(recorder: Recorder, step: str, but: Container[str] = ()) -> None:
    """Withdraw the open questions inside `step`, because nothing waits for their answers."""
    for question in recorder.history.questions():
        if paths.within(question.path, step) and question.path not in but:
            Effects(recorder, question.step, question.part).abandon()


async def stop_commands(recorder: Recorder, steps: Iterable[str] = (paths.ROOT,)) -> bool:
    """Stop the commands still running inside `steps`. False if one could not be stopped."""
    outer, intents = set(steps), recorder.history.intents
    stopping = (
        commands.stop(launch, Effects(recorder, intents[path].step, intents[path].part))
        for path, launch in commands.launches(recorder.history, recorder.folder).items()
        if paths.within_any(path, outer)
    )
    has_stopped = all(await asyncio.gather(*stopping))
    for path, state in list(recorder.history.steps.items()):
        effects = () if state.finished else state.effects.values()
        is_protected = any(effect.kind == effect_kinds.PROTECTED for _, effect in effects)
        if is_protected and paths.within_any(path, outer):
            from saage.shell import leftovers

            await asyncio.to_thread(leftovers.stop, leftovers.mark_of(Effects(recorder, path)))
    return has_stopped
