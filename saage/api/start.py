"""Runs a flow, resumes a run, or starts one in the background."""

from __future__ import annotations

import asyncio
import inspect
import subprocess
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

import msgspec
from typing_extensions import Unpack

from saage.api.arguments import checked
from saage.config import ProviderSpec
from saage.engine.resume import Opened, Resume, resumed
from saage.engine.run_context import Hooks, Person
from saage.engine.session import drive
from saage.engine.start import Place, Source, Start, started
from saage.errors import UsageError
from saage.providers.base import Provider
from saage.runs.budget import parse_budget
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.recorder import Listener
from saage.runs.records import Mode, RunOpened
from saage.runs.result import RunResult
from saage.runs.run_info import list_infos
from saage.shell.detached import start_detached
from saage.spec.loader import Found

Amount = Annotated[float, msgspec.Meta(ge=0)]


class Options(TypedDict, total=False):
    provider: str | Mapping[str, Any] | Provider | None  # a type, its settings, or your own model
    model: str | None
    base_url: str | None
    script: Place
    config: Place
    budget: Mapping[str, float | str]
    tools: Sequence[Callable[..., Any]]
    person: Person | None
    on_event: Listener | None
    on_open: Callable[[History], object] | None
    hourly_usd: Amount
    hold: Callable[[], Awaitable[None]] | None


class RunOptions(Options, total=False):
    knobs: Mapping[str, Any]
    sets: Sequence[str]
    workspace: Place
    venv: Place
    mode: Mode | None  # by default plan for a WORKFLOW.md, and otherwise full
    run_id: str | None
    found: Found | None


class ResumeOptions(Options, total=False):
    force: bool
    from_step: str | None
    detach: bool  # go on in a process that outlives this one, and return at once


@checked
async def run_flow_async(flow: Source, **options: Unpack[RunOptions]) -> RunResult:
    """Run a flow, given as a file, a folder, a name or a dict, until it ends or waits at a gate.

    A failed run is a result. `UsageError` means that nothing was run.
    """
    async with started(start_of(flow, options), _hooks(options)) as run:
        return (await drive(run)).plain()


@checked
async def resume_run_async(run: str | None = None, **options: Unpack[ResumeOptions]) -> RunResult:
    """Continue a run: by default, the latest unfinished one that is not live."""
    resume, hooks = resume_of(options)
    folder = RunFolder.find(_latest_unfinished() if run is None else run)
    with folder.owned():
        opened = Opened(folder)
        ended = opened.history.ended
        if ended and ended.status == "completed" and resume.from_step is None:
            return RunResult.of(opened.history).plain()
        async with resumed(opened, resume, hooks) as services:
            if not options.get("detach"):
                return (await drive(services)).plain()
    await hand_over(folder, "resume", "--quiet", *["--force"] * resume.force)
    return RunResult.of(opened.history, live=True).plain()


@checked
async def launch_flow_async(flow: Source, **options: Unpack[RunOptions]) -> str:
    """Check a flow and start it in a process that outlives this one. Returns the run's id."""
    async with started(start_of(flow, options), _hooks(options, detached=True)) as run:
        folder = run.recorder.folder
    await hand_over(folder, "resume", "--quiet")
    return folder.id


async def hand_over(folder: RunFolder, *command: str) -> None:
    """Run a saage command on the run in the background, and return once that process has it."""
    reader, log = LedgerReader(folder), folder.path / "engine.log"
    reader.skip_to_end()
    with log.open("wb") as output:
        process = start_detached(
            "saage.cli", *command, folder.id, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    while True:
        has_exited = process.poll() is not None
        if process.returncode == 0 or any(isinstance(record, RunOpened) for record in reader):
            threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie
            return
        if has_exited:
            raise UsageError(f"run {folder.id} did not start: {log.read_text(errors='replace')}")
        await asyncio.sleep(0.02)


def _hooks(options: Options, detached: bool | None = False) -> Hooks:
    provider = options.get("provider")
    hooks = Hooks(
        on_open=options.get("on_open"),
        on_event=options.get("on_event"),
        tools=options.get("tools", ()),
        provider=None if isinstance(provider, (str, Mapping)) else provider,
        person=options.get("person"),
        hourly_usd=options.get("hourly_usd", 0.0),
        hold=options.get("hold"),
    )
    if inspect.iscoroutinefunction(hooks.on_event):
        raise UsageError("on_event is called between effects, so it must be a plain function")
    if detached and (hooks.tools or hooks.provider):
        raise UsageError("a detached run cannot use this process's tool functions or provider")
    return Hooks() if detached else hooks


def start_of(flow: Source, options: RunOptions) -> Start:
    own = {k: v for k, v in options.items() if k not in Options.__annotations__}
    return Start(flow, **own, **_shared(options))  # type: ignore[arg-type]


def resume_of(options: ResumeOptions) -> tuple[Resume, Hooks]:
    resume = Resume(options.get("force", False), options.get("from_step"), **_shared(options))
    return resume, _hooks(options, options.get("detach"))


def _shared(options: Options) -> dict[str, Any]:
    """The options that a start and a resume both take."""
    provider, script = options.get("provider"), options.get("script")
    written = dict(provider) if isinstance(provider, Mapping) else {}
    if isinstance(provider, str) or (script and provider is None):
        written["type"] = provider or "scripted"
    if script and written.get("type") != "scripted":
        raise UsageError("--script goes with the scripted provider, and no other")
    flags = {"model": options.get("model"), "base_url": options.get("base_url")}
    try:
        spec = msgspec.convert(written | {k: v for k, v in flags.items() if v}, ProviderSpec)
    except msgspec.ValidationError as error:
        raise UsageError(f"provider: {error}") from None
    budget = parse_budget(f"{key}={limit}" for key, limit in options.get("budget", {}).items())
    return {"provider": spec, "script": script, "config": options.get("config"), "budget": budget}


def _latest_unfinished() -> str:
    for info in list_infos():
        if info.status not in ("completed", "running", "damaged") and not info.target:
            return info.run_id
    raise UsageError("there is no unfinished run to resume; `saage runs` lists them all")
