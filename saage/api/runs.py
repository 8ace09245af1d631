"""Starts, steers and lists runs, whether they are on this machine or were handed to another."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Annotated

import msgspec
from typing_extensions import Unpack

from saage.api.arguments import checked
from saage.engine import local_runs
from saage.engine.options import ResumeOptions, RunOptions, Source, hooks_of, resume_of, start_of
from saage.errors import UsageError
from saage.files import remove
from saage.runs.chats import open_chats, waits_for_message
from saage.runs.folder import RunFolder, RunIsLive, runs_root
from saage.runs.history import History
from saage.runs.inbox import Answer
from saage.runs.result import RunResult
from saage.runs.run_list import RunInfo, list_infos, read_info
from saage.spec.catalog import CHAT

if TYPE_CHECKING:
    from saage.api.remote_runs import RemoteControl

MOST_SAID = 20_000  # characters

Amount = Annotated[float, msgspec.Meta(ge=0)]

# Receives progress messages about remote runs. By default they are discarded.
remote_progress: ContextVar[Callable[[str], object]] = ContextVar(
    "remote_progress", default=lambda line: None
)


@checked
async def run_flow_async(flow: Source, **options: Unpack[RunOptions]) -> RunResult:
    """Run a flow, given as a file, a folder, a name or a dict, until it ends or waits at a gate.

    A failed run is a result. `UsageError` means that nothing was run.
    """
    return await local_runs.run_flow(start_of(flow, options), hooks_of(options))


@checked
async def launch_flow_async(flow: Source, **options: Unpack[RunOptions]) -> str:
    """Check a flow and start it in a process that outlives this one. Returns the run's id."""
    return await local_runs.launch_flow(start_of(flow, options), hooks_of(options, detached=True))


@checked
async def resume_run_async(run: str | None = None, **options: Unpack[ResumeOptions]) -> RunResult:
    """Continue a run: by default, the latest unfinished one on this machine that is not live."""
    if run is not None and (folder := RunFolder.find(run)).is_remote:
        return await _remote(folder).resume(options)
    if run is None and options.get("more"):
        raise UsageError("--more needs the run's id; `saage runs` lists them")
    resume, hooks = resume_of(options)
    folder = RunFolder.find(_latest_unfinished() if run is None else run)
    return await local_runs.resume_run(folder, resume, hooks, detach=options.get("detach", False))


@checked
async def answer_gate_async(
    run: str,
    approved: bool,
    gate: str | None = None,
    note: str = "",
    **options: Unpack[ResumeOptions],
) -> RunResult:
    """Answer a gate. A paused run is resumed; a running one picks the answer up itself."""
    _require_text("note", note)
    folder, answer = RunFolder.find(run), Answer(approved, note)
    if folder.is_remote:
        words = {"approved": approved, "note": note, "gate": gate}
        return await _remote(folder).tell("answer", words, options)
    resume, hooks = resume_of(options)
    detach = options.get("detach", False)
    return await local_runs.answer_gate(folder, answer, gate, resume, hooks, detach=detach)


@checked
async def say_async(
    run: str,
    text: str,
    to: str | None = None,
    *,
    answers: bool = True,
    **options: Unpack[ResumeOptions],
) -> RunResult:
    """Send a message to the running agents, or to the next one that starts.

    If an agent is waiting at `ask_user`, the message answers it, unless `answers` is false. An
    answer resumes a paused run with `options`. So does a message with `from_step`, or to a chat.
    """
    from saage.engine.steering import chat_for, say, send

    _require_text("message", text + (to or ""))
    if not text.strip():
        raise UsageError("the message is empty")
    if len(text) > MOST_SAID:
        raise UsageError(
            f"a message may have up to {MOST_SAID:,} characters. Put the text in a file in the "
            "workspace, and tell the agent to read it."
        )
    if (folder := RunFolder.find(run)).is_remote:
        return await _remote(folder).tell(
            "say", {"text": text, "to": to, "answers": answers}, options
        )
    resume, hooks = resume_of(options)
    detach = options.get("detach", False)
    # With `answers=False`, a chat gets the message only if the caller need not wait for the reply.
    may_chat = (answers or detach) and resume.from_step is None
    if may_chat and (chat := chat_for(History.read(folder), to)):
        return await send(folder, chat, text, resume, hooks, detach=detach)
    return await say(folder, text, to, resume, hooks, answers=answers, detach=detach)


@checked
async def interrupt_chat_async(run: str, **options: Unpack[ResumeOptions]) -> RunResult:
    """Stop the reply that a chat is writing. The chat continues with its next message."""
    from saage.engine.steering import interrupt

    if (folder := RunFolder.find(run)).is_remote:
        raise UsageError(f"run {folder.id} is on another machine, where a reply cannot be stopped")
    resume, hooks = resume_of(options)
    return await interrupt(folder, resume, hooks, detach=options.get("detach", False))


@checked
async def finish_run_async(
    run: str, step: str | None = None, **options: Unpack[ResumeOptions]
) -> RunResult:
    """End the current climb or counting loop early, and continue with the steps after it.

    A run that has stopped is resumed with `options`.
    """
    from saage.engine.steering import finish

    if (folder := RunFolder.find(run)).is_remote:
        return await _remote(folder).tell("finish", {"step": step or ""}, options)
    resume, hooks = resume_of(options)
    return await finish(folder, step or "", resume, hooks, detach=options.get("detach", False))


@checked
async def cancel_run_async(run: str, *, detach: bool = False) -> RunResult:
    """Stop a run and all its commands, even if its process has died, and run its `finally`.

    With `detach`, the `finally` steps run in a background process.
    """
    if (folder := RunFolder.find(run)).is_remote:
        return await _remote(folder).cancel()
    return await local_runs.cancel_run(folder, detach=detach)


@checked
async def wait_for_run_async(run: str) -> RunResult:
    """Return once the run has stopped, or has a gate that waits for an answer."""
    if (folder := RunFolder.find(run)).is_remote:
        return await _remote(folder).wait(or_gate=True)
    polls = local_runs.poll_run(folder)
    while (result := next(polls)) is None:
        await asyncio.sleep(local_runs.POLL_SECONDS)
    return result.plain()


@checked
def get_run(run: str) -> RunResult:
    folder = RunFolder.find(run)
    return _remote(folder).get() if folder.is_remote else local_runs.read_result(folder)


@checked
def find_run(run: str | None = None) -> RunFolder:
    """A run's folder, by its id or the start of it. By default, the latest run's."""
    if run is None:
        if not (infos := list_infos()):
            raise UsageError("there are no runs yet")
        run = infos[0].run_id
    return RunFolder.find(run)


def list_runs() -> list[RunInfo]:
    """Newest first."""
    infos = list_infos()
    for info in infos:
        if info.status in ("interrupted", "failed"):
            info.commands_running = local_runs.commands_running(
                RunFolder(runs_root() / info.run_id)
            )
    return infos


@checked
def prune_runs(
    older_than: Amount,
    *,
    unfinished: bool = False,
    dry_run: bool = False,
    force: bool = False,
    on_spared: Callable[[str, str], object] | None = None,
) -> list[str]:
    """Delete completed runs, cancelled runs and idle chats that are over `older_than` seconds old.

    With `unfinished`, also delete runs that could be resumed. A run with a running command is never
    deleted. A run with the only copy of some work is kept unless `force` is set; `on_spared` is
    called with its id and the reason.
    """
    pruned = []
    for info in list_runs():
        is_over = info.status in ("completed", "cancelled") or (unfinished and not info.target)
        is_old = time.time() - info.updated_at > older_than
        if is_old and (is_over or _is_idle_chat(info)) and not info.commands_running:
            folder = RunFolder(runs_root() / info.run_id)
            if info.target and not (folder.remote / "fetched.json").exists():
                continue  # needed to fetch its results
            with suppress(RunIsLive):
                with folder.owned(patience=0):
                    if not force and (reason := _reason_to_spare(folder)):
                        if on_spared:
                            on_spared(info.run_id, reason)
                        continue
                    if not dry_run:
                        folder.ledger.unlink()  # without a ledger, it no longer counts as a run
                if not dry_run:
                    remove(folder.path)
                pruned.append(info.run_id)
    for folder in RunFolder.all():
        with suppress(RunIsLive, OSError):
            if _is_half_made(folder, older_than):
                with folder.owned(patience=0):
                    if read_info(folder) is not None:
                        continue  # it has just started
                    if not dry_run:
                        remove(folder.path)
                pruned.append(folder.id)
    return pruned


def _is_half_made(folder: RunFolder, older_than: float) -> bool:
    """Whether saage was killed while it made the run's worktree, and left a folder with no run."""
    if folder.is_remote or not folder.snapshots.exists() or read_info(folder) is not None:
        return False
    return time.time() - folder.snapshots.stat().st_mtime > older_than


def _reason_to_spare(folder: RunFolder) -> str:
    """The work that would be lost with the run, and how to get it. Empty if there is none."""
    from saage.engine.worktrees.cleanup import unmerged_work
    from saage.workspace.run_apply import unapplied_work

    if folder.is_remote:
        return ""  # its repository here is only a fetch's copy
    try:
        return "\n".join((*unmerged_work(folder), *unapplied_work(folder)))
    except (UsageError, OSError) as error:
        return f"it may have unmerged work, which could not be checked: {error}"


def _require_text(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"the {what} is not valid text: {error}") from None


def _is_idle_chat(info: RunInfo) -> bool:
    """A chat that only waits for a message. Users often leave these open."""
    if info.flow != CHAT or info.target or info.status in ("running", "damaged"):
        return False
    try:
        history = History.read(RunFolder(runs_root() / info.run_id))
    except UsageError:
        return False
    return waits_for_message(history) or (info.status == "cancelled" and bool(open_chats(history)))


def _latest_unfinished() -> str:
    for info in list_infos():
        is_unfinished = info.status not in ("completed", "running", "damaged") and not info.target
        if is_unfinished and not _is_idle_chat(info):
            return info.run_id
    raise UsageError("there is no unfinished run to resume; `saage runs` lists them all")


def _remote(folder: RunFolder) -> RemoteControl:
    from saage.api.remote_runs import RemoteControl

    return RemoteControl(folder, remote_progress.get())
