"""Resumes a run: checks that it may go on, and says which steps must run again."""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.engine.abandon import retire
from saage.engine.recorder_setup import fingerprint, open_run, recording
from saage.engine.run_context import Hooks, RunContext
from saage.engine.start import DICT_FLOW, Place, absolute
from saage.errors import UsageError
from saage.runs import paths
from saage.runs.budget import overridden
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.inbox import CANCEL
from saage.runs.ledger import LedgerReader
from saage.runs.records import Retired, RunOpened, Settings
from saage.shell import commands
from saage.spec import knobs
from saage.spec.flow import Budget, Flow
from saage.spec.loader import load_flow


@dataclass(frozen=True)
class Resume:
    force: bool = False
    from_step: str | None = None
    provider: ProviderSpec = field(default_factory=ProviderSpec)
    script: Place = None
    config: Place = None
    budget: Budget = field(default_factory=Budget)
    to_cancel: bool = False  # an edited flow's `finally` runs, but the edit is not accepted


class Opened:
    """A run that this process owns, and has read but not yet written to."""

    def __init__(self, folder: RunFolder) -> None:
        if folder.is_remote:
            raise UsageError(
                f"run {folder.id} was handed to another machine; "
                "steer it with `saage remote resume`, `saage remote kill` or `saage approve`"
            )
        self.folder = folder
        self.history = History()
        reader = LedgerReader(folder)
        self.history.catch_up(reader)
        self.history.require_started(folder)
        self.size = reader.offset

    def clock_at_death(self) -> tuple[float, dict[str, float]]:
        """The clock as the last engine left it, and how long each command ran on after that."""
        history, last_seen = self.history, self.history.at
        if history.ended is None:
            with suppress(OSError):
                last_seen = max(last_seen, self.folder.heartbeat.stat().st_mtime)
        alive = {
            path: commands.inspect(launch, self.folder).last_alive - last_seen
            for path, launch in commands.launches(history, self.folder).items()
        }
        outlived = {path: round(seconds, 3) for path, seconds in alive.items() if seconds > 0}
        return history.clock + last_seen - history.at, outlived


@asynccontextmanager
async def resumed(opened: Opened, resume: Resume, hooks: Hooks) -> AsyncIterator[RunContext]:
    """Check everything, then reopen the ledger. A refusal changes nothing."""
    folder, history = opened.folder, opened.history
    flow = _load(opened, hooks)
    if not resume.force:
        _refuse_changes(opened, flow)
        refuse_strangers(opened)
    settings = _settings(history.opened.settings, resume)
    if settings.own_provider and hooks.provider is None:
        raise UsageError(
            f"run {folder.id} was started on a Python program's own provider. "
            "Continue it from there, or name another with --provider."
        )
    if not os.path.isdir(settings.workspace):
        raise UsageError(f"the run's workspace is gone: {settings.workspace}. Put it back first.")
    run = RunContext(flow, settings, hooks, forced=resume.force)
    definition, given, values = _definition(history.opened, flow, resume)
    retired = _to_retire(history, flow, resume)
    cleaned_up = history.ended is not None and any(paths.FINALLY in p for p in history.steps)
    clock, outlived = opened.clock_at_death()
    folder.inbox.remove(CANCEL)  # meant for an engine that is gone
    async with recording(run, folder, history, opened.size, clock) as recorder:
        if retired is not None:
            await retire(recorder, retired)
        open_run(run, definition, given, values, outlived)
        if cleaned_up and resume.from_step is None and not resume.to_cancel:
            recorder.warn(
                "`finally` has run, and may have removed what later steps need. "
                "To redo the steps that set it up, resume with --from STEP."
            )
        yield run


def _definition(
    earlier: RunOpened, flow: Flow, resume: Resume
) -> tuple[dict[str, str], dict[str, Any], dict[str, Any]]:
    """What the run goes on with: its files' digests, the knobs that were given, and all knobs."""
    if (definition := fingerprint(flow)) == earlier.definition:
        return definition, earlier.given, earlier.knobs
    given = {key: value for key, value in earlier.given.items() if key in flow.mentions}
    values = knobs.first_values(flow, given)
    if resume.to_cancel:
        return earlier.definition, earlier.given, values | earlier.knobs
    return definition, given, values


def _load(opened: Opened, hooks: Hooks) -> Flow:
    created, earlier = opened.history.created, opened.history.opened
    load = partial(
        load_flow, given=earlier.given, extra_tools=hooks.tool_names, found=earlier.settings.found
    )
    if created.flow_path is None:
        written = json.loads((opened.folder.path / DICT_FLOW).read_bytes())
        return load(written, folder=Path(created.flow_dir))
    if not os.path.isfile(created.flow_path):
        raise UsageError(
            f"the run's flow is gone: {created.flow_path}. "
            f"Put it back first; there is a copy in {opened.folder.definition}"
        )
    return load(created.flow_path)


def _refuse_changes(opened: Opened, flow: Flow) -> None:
    before, now = opened.history.opened.definition, fingerprint(flow)
    if changed := [file for file in before | now if before.get(file) != now.get(file)]:
        raise UsageError(
            f"the flow has changed since run {opened.folder.id} last ran: {', '.join(changed)}\n"
            f"To go on with the new definition and keep finished steps, add --force. "
            f"The old one is in {opened.folder.definition}"
        )


def refuse_strangers(opened: Opened) -> None:
    for path, launch in commands.launches(opened.history, opened.folder).items():
        if commands.inspect(launch, opened.folder).status == "elsewhere":
            raise UsageError(
                f"the command of {path} was started on {launch.host}, and may still be running. "
                "Resume there or, once you know that it is dead, here with --force."
            )


def _settings(earlier: Settings, resume: Resume) -> Settings:
    flags = resume.provider
    if flags.type in (None, earlier.provider.type):
        given = {k: v for k, v in msgspec.structs.asdict(flags).items() if v not in (None, (), {})}
        flags = replace(earlier.provider, **given)
    return replace(
        earlier,
        provider=flags,
        own_provider=earlier.own_provider and flags.type is None,
        script=absolute(resume.script) or (earlier.script if flags.type == "scripted" else None),
        config=absolute(resume.config) or earlier.config,
        budget=overridden(earlier.budget, resume.budget),
    )


def _to_retire(history: History, flow: Flow, resume: Resume) -> Retired | None:
    from saage.runs import rewind  # `saage run` loads this file too, and needs none of it

    if resume.from_step is not None:
        return rewind.from_step(history, resume.from_step)
    root = history.steps.get(paths.ROOT)
    # Only a failure that the user has been told of: else a crash would grant a fresh allowance.
    if history.ended is None or root is None:
        return None
    has_failed = root.finished.failure if root.finished else history.ended.error
    return rewind.after_failure(history, flow) if has_failed else None
