"""Brings the checkpoint of a stopped run up to all the work that the run has finished."""

from __future__ import annotations

import asyncio
import os
from contextlib import closing, suppress

from msgspec.structs import replace

from saage.engine.past_secrets import rebuilt_masker
from saage.engine.resume import Opened
from saage.errors import Halt, UsageError
from saage.masking import Masker
from saage.remote.host.layout import Berth, box_root
from saage.remote.host.scanner import Scanner
from saage.remote.mirror import Manifest
from saage.remote.protocol import Job
from saage.runs.effects import Effects
from saage.runs.ledger import LedgerWriter
from saage.runs.recorder import Recorder
from saage.runs.records import RunEnded
from saage.shell import commands


def catch_up(berth: Berth, job: Job) -> None:
    """Hold the box's lock meanwhile, and have the run's secrets in the environment."""
    if not berth.has_begun():
        return
    with berth.run.owned():
        opened = Opened(berth.run)
        try:
            asyncio.run(_close_ledger(opened))
        except Halt as halt:
            raise UsageError(str(halt)) from None
        with berth.using_mirror() as mirror:
            manifest = mirror.manifest()
            # An older one is better if it lacks nothing, since it has no half-done writes.
            if manifest is None or berth.is_ahead_of(manifest.checkpoint):
                with closing(Scanner(berth, job)) as scanner:
                    snapshot = scanner.snapshot()
                home = os.path.expanduser("~")
                mirror.publish(Manifest(job.stint, str(box_root()), home, snapshot))


async def _close_ledger(opened: Opened) -> None:
    """Record what became of the commands that outlived the engine: no other box could find out."""
    folder, history = opened.folder, opened.history
    ended, launches = history.ended, commands.launches(history, folder)
    if ended and not launches:
        return
    masker = Masker({})
    if launches:
        try:
            masker = rebuilt_masker(history.opened, folder, launches.values())
        except UsageError as error:
            raise UsageError(
                f"only the box has the output of {', '.join(launches)}, and {error}. "
                f"Go on there: saage remote resume {folder.id}"
            ) from None
    clock, outlived = opened.clock_at_death()
    with closing(LedgerWriter(folder, opened.size)) as writer:
        recorder = Recorder(folder, history, writer, masker, clock)
        recorder.halt = Halt("internal", f"a job of run {folder.id} has no result yet")
        if outlived:  # their time counts towards the limits round them
            recorder.append(replace(history.opened, outlived=outlived))
        with recorder.closing:
            for path, launch in launches.items():
                intent = history.intents[path]
                await _settle(launch, Effects(recorder, intent.step, intent.part))
        interrupted = RunEnded(status="interrupted", position=history.position, usage=history.usage)
        recorder.append(ended or interrupted)
        recorder.sync_now()


async def _settle(launch: commands.Launch, effects: Effects) -> None:
    folder = effects.recorder.folder
    if commands.inspect(launch, folder).status in ("running", "elsewhere"):
        raise UsageError(f"the command of {effects.path} may still be running")
    await commands.stop(launch, effects)  # gives it up if it is simply to run again
    if effects.intent(commands.Launch) is not None:
        # This only adopts: the recorder's halt lets nothing start.
        nothing = commands.Command("", "", folder.path, {}, rerun_if_lost=False)
        with suppress(commands.OutcomeUnknown):
            await commands.run_command(effects, nothing)
