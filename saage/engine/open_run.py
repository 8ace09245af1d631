"""Opens a run in this engine: to start it, to resume it, or to cancel it."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shlex
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from saage import __version__
from saage.engine import climbed_skills
from saage.engine.abandon import retire, stop_commands
from saage.engine.options import Resume, Start, first_settings, resumed_settings
from saage.engine.past_secrets import check_values, rebuilt_masker, recall_secrets
from saage.engine.run_context import Hooks, RunContext
from saage.engine.run_to_end import cancellation, drive
from saage.errors import Halt, UsageError
from saage.files import current_folder
from saage.masking import MASK, Masker
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.inbox import CANCEL, Finish
from saage.runs.ledger import LedgerReader, LedgerWriter
from saage.runs.loop_orders import last_climb, loops_to_finish, with_more_rounds
from saage.runs.narration import order_line
from saage.runs.recorder import Recorder
from saage.runs.records import FORMAT, Notice, Retired, RunCreated, RunEnded, RunOpened
from saage.runs.result import RunResult, writers_of
from saage.runs.run_list import announced
from saage.runs.steering import read_inbox
from saage.shell import commands
from saage.shell.launch_state import this_system
from saage.shell.pool import Shells
from saage.spec import catalog, knobs
from saage.spec.flow import Flow
from saage.spec.loader import Found, load_flow
from saage.threads import to_its_end
from saage.values import listed, plain

DICT_FLOW = "flow.json"  # where a flow that was given as a dict is kept, for its resume

T = TypeVar("T")

_log = logging.getLogger("saage")


# Starting


@asynccontextmanager
async def started(start: Start, hooks: Hooks) -> AsyncIterator[RunContext]:
    """Check everything, then create and lock the run. If it is refused, nothing is left behind."""
    source = os.fspath(start.source) if isinstance(start.source, os.PathLike) else start.source
    found = start.found or {}  # kept, so that a name means the same file when the run is resumed
    load = partial(load_flow, given=start.names, extra_tools=hooks.tool_names, found=found)
    flow = source if isinstance(source, Flow) else load(source)
    run, given, values = checked(start, flow, hooks, found=found or None)
    if isinstance(source, Mapping):
        _check_storable("the flow", source, run.masker)
    make_workspace(run.settings.workspace)
    folder = RunFolder.create(start.run_id, start.runs)
    with folder.owned():
        history = History()
        if any(history.is_started for _ in history.follow(LedgerReader(folder))):
            raise UsageError(
                f"run {folder.id} already exists.",
                cli=f" Continue it with `saage resume {folder.id}`, or choose another --run-id.",
            )
        warnings: list[str] = []
        if start.worktree:
            from saage.engine.worktrees.whole_run import start_in_worktree

            await run.aclose()
            settings, warnings = await to_its_end(start_in_worktree, folder, run.settings)
            run = RunContext(flow, settings, hooks, given)
        async with _recording(run, folder, History(), size=0) as recorder:
            if isinstance(source, Mapping):
                (folder.path / DICT_FLOW).write_text(json.dumps(source, default=plain))
            created = RunCreated(
                format=FORMAT,
                version=__version__,
                run_id=folder.id,
                flow=flow.name,
                flow_path=str(flow.path) if flow.path else None,
                flow_dir=str(flow.folder),
                started_in=current_folder(),
            )
            recorder.append(created)
            _record_opening(run, _fingerprint(flow), given, values, {})
            for warning in warnings:
                recorder.warn(warning)
            yield run


def checked(
    start: Start, flow: Flow, hooks: Hooks, *, found: Found | None = None, elsewhere: bool = False
) -> tuple[RunContext, dict[str, Any], dict[str, Any]]:
    """Check a start. Returns the run's context, the given knobs and the store's initial values."""
    typed = {**start.knobs, **knobs.parse_sets(flow, start.sets)}  # once: `@file` may be a pipe
    settings = replace(
        first_settings(start, flow, typed), own_provider=hooks.provider is not None, found=found
    )
    run = RunContext(flow, settings, hooks, typed, elsewhere=elsewhere)
    given = {**(run.models.script.set if run.models.script else {}), **typed}
    values = knobs.first_values(flow, given)
    for name, value in values.items():
        _check_storable(f"the knob '{name}'", value, run.masker, f"overrides.{name}")
    return run, given, values


def _check_storable(what: str, value: object, masker: Masker, field: str = "") -> None:
    """Refuse a value that the ledger cannot store exactly, or a resume would see it changed."""

    def other(part: object) -> object:
        if isinstance(part, Mapping):
            return dict(part)
        return os.fspath(part)  # type: ignore[call-overload]

    try:
        text = json.dumps(value, default=other, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{what} must be made of text, numbers, lists and dicts") from None
    has_secret = masker.found_in_json(text.encode(errors="replace"))
    if has_secret and (found := MASK.search(masker.text(text))):
        raise UsageError(
            f"{what} contains a secret, which would be stored as {found[0]}. "
            "Make the command read it from its .env file instead, or from an environment "
            "variable that you list under `secrets`.",
            field=field,
        )


def make_workspace(workspace: str) -> None:
    try:
        os.makedirs(workspace, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot create the workspace {workspace}: {error.strerror}",
            cli="; pass --workspace DIR",
        ) from None


# Resuming


class Opened:
    """A run that this process has locked and read, but not yet written to."""

    def __init__(self, folder: RunFolder) -> None:
        if folder.is_remote:
            raise UsageError(
                f"run {folder.id} was handed to another machine",
                cli="; use `saage remote resume`, `saage remote kill` or `saage approve`",
            )
        self.folder = folder
        self.history = History()
        reader = LedgerReader(folder)
        self.history.catch_up(reader)
        self.history.require_started(folder)
        self.size = reader.offset

    def clock_at_death(self) -> tuple[float, dict[str, float]]:
        """The clock when the last engine stopped, and how long each command ran after that."""
        history, last_seen = self.history, self.history.last_seen(self.folder)
        alive = {
            path: commands.inspect(launch, self.folder).last_alive - last_seen
            for path, launch in commands.launches(history, self.folder).items()
        }
        outlived = {path: round(seconds, 3) for path, seconds in alive.items() if seconds > 0}
        return history.clock + last_seen - history.at, outlived


@asynccontextmanager
async def resumed(opened: Opened, resume: Resume, hooks: Hooks) -> AsyncIterator[RunContext]:
    """Check everything, then reopen the ledger. If the resume is refused, nothing changes."""
    folder, history = opened.folder, opened.history
    flow = load_again(folder, history, resume, hooks)
    if not (resume.force or resume.is_fork):
        _refuse_changes(opened, flow)
        _refuse_if_running_elsewhere(opened)
    settings = resumed_settings(history.opened.settings, resume)
    if settings.own_provider and hooks.provider is None:
        raise UsageError(
            f"run {folder.id} was started from Python with a custom provider. "
            "Resume it from that program",
            cli=", or choose another provider with --provider.",
            web=".",
        )
    if not os.path.isdir(settings.workspace):
        raise UsageError(f"the run's workspace is missing: {settings.workspace}. Restore it first.")
    retried, redone = _to_retry(history, flow, resume), _to_redo(history, resume)
    loops = () if resume.finish is None else loops_to_finish(history, resume.finish, retried)
    new_knobs = {**resume.knobs, **knobs.parse_sets(flow, resume.sets)}
    definition, given, values = _definition(history.opened, flow, resume, new_knobs)
    run = RunContext(flow, settings, hooks, values, forced=resume.force)
    for name in new_knobs:
        _check_storable(f"the knob '{name}'", values[name], run.masker, f"overrides.{name}")
        _refuse_if_overwritten(history, name, filter(None, (retried, redone)), resume)
    rewound = redone if redone and redone.steps and not resume.keep_files else None
    files = None
    if folder.snapshots.exists():
        from saage.engine.resumed_files import ResumedFiles

        files = await to_its_end(ResumedFiles, folder, history, rewound)
    cleaned_up = history.ended is not None and _has_cleaned_up(history)
    is_upgraded = bool(_replaced_by_upgrade(folder, history, resume))
    clock, outlived = opened.clock_at_death()
    folder.inbox.remove(CANCEL)  # meant for an engine that is gone
    async with _recording(run, folder, history, opened.size, clock) as recorder:
        if retried is not None:
            await retire(recorder, retried)
        if files and rewound:
            await files.rewind(recorder, rewound)
        elif redone is not None:
            await retire(recorder, redone)
        _record_opening(run, definition, given, values, outlived)
        if loops:  # through the inbox, so that a kill cannot leave one of them without its order
            folder.inbox.queue_finish(Finish(loops, history.lines, is_stopped=True))
        read_inbox(recorder)
        if redone and redone.then:
            recorder.append(Notice(text=order_line(redone.then, history), warning=False))
        for warning in files.warnings() if files else ():
            recorder.warn(warning)
        if rewound and not files:
            recorder.warn("no files were rewound, because this run has no `snapshots`")
        if is_upgraded:
            recorder.warn(
                f"the built-in flow {flow.name} has changed. This run continues with the old "
                "version; new runs use the new one."
            )
        if cleaned_up and resume.from_step is None and not resume.to_cancel:
            recorder.warn(
                "`finally` has run, and may have removed what later steps need. "
                "To redo the steps that set it up, resume with --from STEP."
            )
        yield run


def _has_cleaned_up(history: History) -> bool:
    return any(
        paths.FINALLY in path.rpartition("/")[0]
        and not (state.finished and state.finished.status == "skipped")
        for path, state in history.steps.items()
    )


def _definition(
    earlier: RunOpened, flow: Flow, resume: Resume, new_knobs: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, Any], dict[str, Any]]:
    """What the run continues with: its files' digests, the given knobs, and all knobs."""
    if (definition := _fingerprint(flow)) == earlier.definition:
        values = knobs.first_values(flow, {**earlier.given, **new_knobs}) if new_knobs else {}
        new = {name: values[name] for name in new_knobs}
        return definition, {**earlier.given, **new_knobs}, earlier.knobs | new
    given = {key: value for key, value in earlier.given.items() if key in flow.mentions}
    given.update(new_knobs)
    values = knobs.first_values(flow, given)
    if resume.to_cancel:
        return earlier.definition, earlier.given, values | earlier.knobs
    return definition, given, values


def load_again(folder: RunFolder, history: History, resume: Resume, hooks: Hooks) -> Flow:
    created, earlier = history.created, history.opened
    given = {**earlier.given, **resume.names}
    load = partial(
        load_flow, given=given, extra_tools=hooks.tool_names, found=earlier.settings.found
    )
    kept = {} if resume.force else climbed_skills.as_loaded(folder, history)
    if created.flow_path is None:
        written = json.loads((folder.path / DICT_FLOW).read_bytes())
        return load(written, folder=Path(created.flow_dir), kept=kept)
    if not os.path.isfile(created.flow_path):
        raise UsageError(
            f"the run's flow is missing: {created.flow_path}. "
            f"Restore it first; there is a copy in {folder.definition}"
        )
    return load(created.flow_path, kept=kept | _replaced_by_upgrade(folder, history, resume))


def _replaced_by_upgrade(folder: RunFolder, history: History, resume: Resume) -> dict[Path, bytes]:
    """The run's saved copies of the built-in flow files that an upgrade has changed.

    Its finished steps may not match the newer flow, and the user did not ask for that one.
    """
    flow_dir = Path(history.created.flow_dir)
    takes_edits = resume.force and not resume.to_cancel and catalog.is_checkout()
    if takes_edits or catalog.origin(flow_dir) != "built-in":
        return {}
    kept = {}
    for name, digest in history.opened.definition.items():
        path = Path(name)
        if catalog.is_built_in(path.parent) and not _has(path, digest):
            copy = folder.copy_of(path, flow_dir)
            if _has(copy, digest):
                kept[path] = copy.read_bytes()
    return kept


def _has(file: Path, digest: str) -> bool:
    return file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == digest


def _refuse_if_overwritten(
    history: History, name: str, retired: Iterable[Retired], resume: Resume
) -> None:
    """Refuse to set a knob that a finished step has written, because the step's value would win."""
    how = "Fork at" if resume.is_fork else "Add --from"
    forgotten = {path for each in retired for path in each.steps}
    for path in writers_of(history, name):
        if not paths.within_any(path, forgotten):
            raise UsageError(
                f"step {path} has already set {name}, so ",
                cli=f"--set would change nothing. {how} {shlex.quote(path)} to redo that step.",
                web="a new value would change nothing. Go back to that step or an earlier one.",
                field=f"overrides.{name}",
            )


def _refuse_changes(opened: Opened, flow: Flow) -> None:
    before, now = opened.history.opened.definition, _fingerprint(flow)
    if changed := [file for file in before | now if before.get(file) != now.get(file)]:
        raise UsageError(
            f"the flow has changed since run {opened.folder.id} last ran: {', '.join(changed)}\n",
            cli="To continue with the new definition and keep finished steps, add --force. "
            f"The old one is in {opened.folder.definition}",
            web="If you force it to continue, it keeps finished steps and uses the new definition.",
            field="force",
        )


def _refuse_if_running_elsewhere(opened: Opened) -> None:
    for path, launch in commands.launches(opened.history, opened.folder).items():
        if commands.inspect(launch, opened.folder).status == "elsewhere":
            raise UsageError(
                f"the command of {path} was started on {launch.host}, and may still be running. "
                "Resume there or, if you are sure that it has stopped, ",
                cli="here with --force.",
                web="force it to continue here.",
                field="force",
            )


def refuse_for_completed(history: History, resume: Resume) -> None:
    """Resuming a completed run only returns its result, so refuse flags that would do nothing."""
    run, advice = history.created.run_id, "Add --from STEP to redo a part of it."
    if resume.finish is not None:
        raise UsageError(f"run {run} has completed, so it has no loop to finish")
    if climb := last_climb(history):
        advice = f"Add --more N for N more rounds of {climb}, or --from STEP to redo a part."
    if resume.knobs or resume.sets:
        raise UsageError(
            f"run {run} has completed, so ",
            cli=f"--set would change nothing. {advice}",
            web="a new value would change nothing. Redo or fork it from a step.",
        )
    files = history.opened.definition.items()
    if climb and resume.force and not all(_has(Path(file), digest) for file, digest in files):
        raise UsageError(
            f"run {run} has completed, so the edit would change nothing. ",
            cli=advice,
            web="Redo or fork it from a step.",
        )


def _to_redo(history: History, resume: Resume) -> Retired | None:
    from saage.runs import rewind  # `saage run` loads this file too, and needs none of it

    if resume.from_step is not None:
        return rewind.from_step(history, resume.from_step)
    return with_more_rounds(history, resume.more) if resume.more else None


def _to_retry(history: History, flow: Flow, resume: Resume) -> Retired | None:
    from saage.runs import rewind

    root = history.steps.get(paths.ROOT)
    # Retry only a reported failure. Otherwise a crash would reset a loop's attempts.
    if history.ended is None or root is None or resume.from_step is not None:
        return None
    has_failed = root.finished.failure if root.finished else history.ended.error
    return rewind.after_failure(history, flow) if has_failed else None


# Opening the ledger, for a start or a resume


def _fingerprint(flow: Flow) -> dict[str, str]:
    return {str(path): hashlib.sha256(data).hexdigest() for path, data in flow.files.items()}


@asynccontextmanager
async def _recording(
    run: RunContext, folder: RunFolder, history: History, size: int, clock: float = 0.0
) -> AsyncIterator[Recorder]:
    """Open the ledger for appending at `size`. The caller holds the run's lock."""
    this_system().raise_limits()
    recall_secrets(run, folder, history)
    try:
        folder.create_subfolders()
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
    except Halt as halt:  # the disk is too full even to open the run
        raise UsageError(str(halt)) from None
    finally:
        writer.close()
        await run.aclose()


def _record_opening(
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
        masked=check_values(run, recorder.folder),
        outlived=outlived,
        hourly_usd=hooks.hourly_usd,
    )
    opened = recorder.append(opened)
    recorder.sync_now()
    if hooks.on_open is not None:
        _logging_errors(hooks.on_open)(recorder.history)
    if hooks.on_event is not None:
        recorder.listeners.append(_logging_errors(hooks.on_event))
    for listener in recorder.listeners:
        listener(opened)
    for problem in flow.warnings:
        recorder.warn(f"{problem.file}:{problem.line}: {problem.message}")
    if not (run.settings.origin or hooks.is_test):
        others = recorder.closing.enter_context(announced(recorder.folder, run.settings.workspace))
        if others:
            recorder.warn(
                f"this workspace is in use by run {listed(others)}, so each may change the other's "
                "files. To keep a run apart, start it with --worktree."
            )


def _logging_errors(callback: Callable[[T], object]) -> Callable[[T], None]:
    """A closed terminal or a bug in a callback must not stop the run."""
    has_failed = False

    def call(value: T) -> None:
        nonlocal has_failed
        try:
            callback(value)
        except Exception:
            if not has_failed:
                _log.warning("an event callback failed; the run continues", exc_info=True)
            has_failed = True

    return call


# Cancelling a run that has no engine


def has_nothing_to_cancel(history: History, folder: RunFolder) -> bool:
    is_over = history.ended and history.ended.status in ("completed", "failed", "cancelled")
    return bool(is_over) and not commands.launches(history, folder)


async def cancel(opened: Opened) -> RunResult:
    history = opened.history
    if has_nothing_to_cancel(history, opened.folder):
        return RunResult.of(history)
    _refuse_if_running_elsewhere(opened)
    resume = Resume(force=True, to_cancel=True)
    async with AsyncExitStack() as stack:
        try:
            run = await stack.enter_async_context(resumed(opened, resume, Hooks()))
        except UsageError as error:
            return await _cancel_without_flow(opened, str(error))
        await stop_commands(run.recorder)
        # Replay the finished steps so that `finally` sees the store. The halt stops all the others.
        run.recorder.halt = cancellation(history)
        return await drive(run)


async def _cancel_without_flow(opened: Opened, reason: str) -> RunResult:
    """Cancel without loading the flow: a missing key or a broken flow must not block a cancel."""
    history, masker = opened.history, None
    with suppress(UsageError):
        launches = commands.launches(history, opened.folder).values()
        masker = rebuilt_masker(history.opened, opened.folder, launches)
        masker.names |= set(history.opened.masked)
    with closing(LedgerWriter(opened.folder, opened.size)) as writer:
        recorder = Recorder(opened.folder, history, writer, masker or Masker({}), history.clock)
        await stop_commands(recorder)
        recorder.warn(f"any `finally` steps were not run: {reason}")
        recorder.append(
            RunEnded(status="cancelled", position=history.position, usage=history.usage)
        )
        recorder.sync_now()
        if masker is not None:  # else raw output stays, since there is no masked copy
            commands.sweep(history, opened.folder)
    return RunResult.of(history)
