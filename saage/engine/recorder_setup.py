"""What a start and a resume share: opening the ledger, and saying who has the run."""

from __future__ import annotations

import hashlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from saage.engine.run_context import RunContext
from saage.errors import Halt, UsageError
from saage.masking import check_value
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerWriter
from saage.runs.recorder import Recorder
from saage.runs.records import RunOpened
from saage.shell.launches import launches, raw_files, this_system
from saage.shell.output import size_of
from saage.shell.shells import Shells
from saage.spec.flow import Flow

T = TypeVar("T")

_log = logging.getLogger("saage")


def fingerprint(flow: Flow) -> dict[str, str]:
    return {str(path): hashlib.sha256(data).hexdigest() for path, data in flow.files.items()}


@asynccontextmanager
async def recording(
    run: RunContext, folder: RunFolder, history: History, size: int, clock: float = 0.0
) -> AsyncIterator[Recorder]:
    """Open the ledger for appending at `size`. The caller owns the run."""
    this_system().raise_limits()
    _recall_secrets(run, folder, history)
    try:
        folder.furnish()
        writer = LedgerWriter(folder, size)
    except OSError as error:
        raise UsageError(f"cannot write {folder.ledger}: {error.strerror}") from None
    run.recorder = Recorder(folder, history, writer, run.masker, clock)
    run.recorder.hold = run.hooks.hold
    try:
        with run.recorder.closing:
            if any(step.type == "command" for step in run.flow.steps()):
                Shells.of(run.recorder).warm()
            yield run.recorder
    except Halt as halt:  # too little room even to open the run
        raise UsageError(str(halt)) from None
    finally:
        writer.close()
        await run.aclose()


def _recall_secrets(run: RunContext, folder: RunFolder, history: History) -> None:
    """An earlier engine may have had another environment, and other `.env` files."""
    run.masker.keep_names_in(folder.path / "masked_names")
    if not history.is_started:
        return
    run.masker.names |= set(history.opened.masked)
    adopted, checks = launches(history, folder).values(), _checks(run, folder)
    for launch in adopted:
        run.masker.watch(launch.shown, Path(run.settings.workspace))
    lacking = {n: c for n, c in history.opened.masked.items() if c and c != checks[n]}
    if adopted and lacking:
        from saage.engine.past_secrets import in_adopted

        run.masker.add(found := list(in_adopted(lacking, folder, adopted)))
        # A long secret is found in the output by its check value, but a short one's is too weak.
        lost = {name for name, check in lacking.items() if len(check) == 1} - dict(found).keys()
        raw = (file for launch in adopted for file in raw_files(launch, folder))
        if lost and not run.forced and any(size_of(str(file)) for file in raw):
            raise UsageError(
                f"a command's output is still to be masked, and may hold {', '.join(sorted(lost))}."
                " Export that as the run had it or, to keep the output as it is, add --force."
            )


def _checks(run: RunContext, folder: RunFolder) -> dict[str, str]:
    checks = {name: check_value(value, folder.id) for name, value in run.masker.needs.items()}
    return checks | dict.fromkeys(sorted(run.masker.names - checks.keys()), "")


def open_run(
    run: RunContext,
    definition: dict[str, str],
    given: dict[str, Any],
    knobs: dict[str, Any],
    outlived: dict[str, float],
) -> None:
    recorder, flow, hooks = run.recorder, run.flow, run.hooks
    if not recorder.history.is_started or recorder.history.opened.definition != definition:
        try:
            recorder.folder.save_definition(flow.files, flow.folder)
        except OSError as error:
            raise recorder.storage_halt(error) from None
    opened = RunOpened(
        host=socket.gethostname(),
        pid=os.getpid(),
        settings=run.settings,
        definition=definition,
        given=given,
        knobs=knobs,
        models=run.models.labels,
        skills=run.skill_names,
        masked=_checks(run, recorder.folder),
        outlived=outlived,
        hourly_usd=hooks.hourly_usd,
    )
    opened = recorder.append(opened)
    recorder.sync_now()
    if hooks.on_open is not None:
        _harmless(hooks.on_open)(recorder.history)
    if hooks.on_event is not None:
        recorder.listeners.append(_harmless(hooks.on_event))
    for listener in recorder.listeners:
        listener(opened)
    for problem in flow.warnings:
        recorder.warn(f"{problem.file}:{problem.line}: {problem.message}")


def _harmless(callback: Callable[[T], object]) -> Callable[[T], None]:
    """A closed terminal or a caller's bug must not end a night's work."""
    has_failed = False

    def call(value: T) -> None:
        nonlocal has_failed
        try:
            callback(value)
        except Exception:
            if not has_failed:
                _log.warning("an event callback failed; the run goes on", exc_info=True)
            has_failed = True

    return call
