"""An agent's background commands, and check_command, the tool that reads, awaits and stops them.

Each is an ordinary command, recorded under the call that started it, and awaited by a task.
It ends with its step. If the run only pauses, or its engine is killed, a resume adopts it.
"""

from __future__ import annotations

import asyncio
import io
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from saage.harness.tools.base import ToolContext, ToolError, Workbench
from saage.harness.tools.execution import NOTE_CHARS, execute, shown
from saage.harness.tools.list_and_search import Search
from saage.harness.write_sandbox import denial_note
from saage.runs.effect_kinds import COMMAND, Kind
from saage.runs.effects import Effects
from saage.runs.output import CommandOutput, Stream
from saage.shell import commands, launch_state
from saage.shell.output_files import Cursor, abandoned_streams
from saage.threads import to_its_end
from saage.values import listed, one_line
from saage.workspace.protection import at_work

BACKGROUND_SECONDS = 6 * 3600.0  # so that it ends even if the run is never resumed
_UNTIL_SECONDS = 600.0
_POLL_SECONDS = 0.05
_SEARCH_SECONDS = 10.0
_LONGEST_LINE = 4096  # how far back a search goes, for a line that was unfinished
_STOPPED_EXITS = (143, -1)  # of a shell that this engine started, and of an adopted one
# One stream keeps the lines in order. Jobs started with `&` count as part of the command.
_PREAMBLE = "exec 2>&1; trap 'for job in $(jobs -p); do wait $job; done' EXIT\n"


class _Started(Struct, frozen=True):
    id: int
    command: str
    seconds: float
    log: str  # the name of the copy of its output
    launch: commands.Launch | None  # None if it had ended before it was seen


class _Read(Struct, frozen=True):
    id: int
    end: int  # in bytes of masked output


_STARTED = Kind("background", _Started)
_READ = Kind("background_read", _Read)
_STOPPED = Kind("background_stopped", str)  # why


@dataclass
class _Command:
    started: _Started
    call: Effects
    task: asyncio.Task[None] | None = None
    output: CommandOutput | None = None
    stopped: str | None = None
    reads: dict[str, int] = field(default_factory=dict)  # where each call's reading ended
    cursor: Cursor | None = None

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def status(self) -> str:
        output = self.output
        if self.is_running:
            return "is still running"
        if output and output.timed_out:
            return f"timed out after {self.started.seconds:g} s, and was stopped"
        if self.stopped and (output is None or output.exit in _STOPPED_EXITS):
            return f"was stopped {self.stopped}"
        if output is None or output.exit < 0:
            return (
                "is gone, with no exit code: its step or the run was stopped, or the run was forked"
            )
        return f"has ended with exit code {output.exit}"

    def load(self) -> None:
        self.output = self.call.at("command").recorded(COMMAND)
        self.stopped = self.call.at("stopped").recorded(_STOPPED)

    async def stop(self, why: str) -> None:
        launch = self.call.at("command").intent(commands.LAUNCH)
        if self.task is None or launch is None:
            return
        try:
            self.call.at("stopped").record(_STOPPED, why)
        finally:  # also on a full disk
            await launch_state.end(launch, self.call.recorder.folder)
        await asyncio.wait([self.task])
        self.load()

    async def copy_output(self) -> Stream:
        """Bring a masked copy of all that it has printed up to date."""
        recorder, launch = self.call.recorder, self.started.launch
        copy, mode = recorder.logs / self.started.log, "ab" if self.cursor else "wb"
        self.cursor = cursor = self.cursor or Cursor()
        if self.output or not launch:
            chunks = cursor.read_kept(
                self.output.stdout if self.output else Stream(), recorder.logs
            )
        elif self.is_running:
            raw = commands.raw_files(launch, recorder.folder)[0]
            chunks = cursor.read_spool(raw, recorder.masker, has_ended=False)
        else:
            chunks = cursor.read_kept(abandoned_streams(launch, recorder.folder)[0], recorder.logs)
        with copy.open(mode) as file:
            await to_its_end(file.writelines, chunks)
            return Stream(log=copy.name, size=file.tell())


def _known(effects: Effects) -> dict[int, _Command]:
    """The background commands of the step's conversation, by id. Sub-agents share them."""
    return effects.recorder.shared((_Command, effects.step), dict)


@asynccontextmanager
async def supervised(
    steps: Sequence[Effects], bench: Workbench, is_pause: Callable[[BaseException], bool]
) -> AsyncIterator[None]:
    """Watch the background commands of a conversation's `steps` while the last step runs."""
    known = _known(steps[-1])
    known.clear()
    for step in steps:
        with step.read_back():
            for place, started in step.all_recorded(_STARTED):
                call = step.at(place.part.rpartition("/")[0])
                known[started.id] = _Command(started, call)
                known[started.id].load()
            for place, read in step.all_recorded(_READ):
                if read.id in known:
                    known[read.id].reads[place.path] = read.end
    for job in known.values():
        if job.call.at("command").intent(commands.LAUNCH):
            job.task = _run(ToolContext(bench, job.call), job.started.command, job.started.seconds)
    try:
        yield
    except BaseException as stop:
        if is_pause(stop):
            tasks = [job.task for job in known.values() if job.task]
            known.clear()
            for task in tasks:
                task.cancel(commands.LET_GO)
            await asyncio.gather(*tasks, return_exceptions=True)
        raise
    finally:
        if known:
            await _stop_all(list(known.values()))


async def _stop_all(known: list[_Command]) -> None:
    tasks = [job.task for job in known if job.task]
    running = [job for job in known if job.is_running]
    try:
        why = "when your step ended or the run stopped"
        await asyncio.gather(*(job.stop(why) for job in known), return_exceptions=True)
    finally:
        for job in running:
            if job.task and job.call.at("command").intent(commands.LAUNCH):
                job.task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for job in running:
        command = one_line(job.started.command, 100)
        if job.status.startswith("was stopped"):
            note = f"an agent's background command was still running, and was stopped: {command}"
            job.call.recorder.warn(note, job.call.step)


def _run(ctx: ToolContext, command: str, seconds: float) -> asyncio.Task[None]:
    async def run() -> None:
        async with at_work(ctx.effects.at("command"), ctx.bench.tracker):
            try:
                await execute(ctx, _PREAMBLE + command, command, seconds)
            except ToolError:
                if ctx.effects.at("command").effect is None:  # otherwise its status reports it
                    raise

    return asyncio.create_task(run())


async def start(ctx: ToolContext, command: str, seconds: float) -> str:
    known, place = _known(ctx.effects), ctx.effects.at("background")
    if (started := place.recorded(_STARTED)) is None:
        task = _run(ctx, command, seconds)
        try:
            launch = await _begun(ctx.effects.at("command"), task)
            log = f"background-{ctx.effects.recorder.history.lines}.log"
            started = _Started(max(known, default=0) + 1, command, seconds, log, launch)
            started = place.record(_STARTED, started)
        except BaseException:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise
        known[started.id] = _Command(started, ctx.effects, task)
    return (
        f"Started background command {started.id}. Use check_command to read, wait for or stop it."
        f" It is stopped when your step ends with your final answer, or after {seconds:g} s."
    )


async def _begun(place: Effects, task: asyncio.Task[None]) -> commands.Launch | None:
    """Wait until the command would survive a kill of the engine. None if it ended first."""
    launch = None
    while not task.done():
        launch = place.intent(commands.LAUNCH) or launch
        if launch and commands.raw_files(launch, place.recorder.folder)[0].exists():
            return launch
        await asyncio.sleep(0.002)
    task.result()
    return launch


async def check_command(
    ctx: ToolContext,
    id: int,
    wait: Annotated[float, Meta(ge=0)] | None = None,
    until: str | None = None,
    stop: bool = False,
) -> str:
    """Get a background command's state, and what it has printed since you last checked.
    `wait`: first wait up to that many seconds for it to end. Prefer one long wait to many checks.
    `until`: wait only until a new line matches this regular expression (default `wait`: 600).
    `stop`: then end it, with all its processes."""
    known = _known(ctx.effects)
    if id not in known:
        there = (
            f"the ids are: {listed(tuple(map(str, known)))}" if known else "you have started none"
        )
        raise ToolError(f"there is no background command {id}; {there}")
    job, place = known[id], ctx.effects.at("read")
    # A call that was interrupted by a kill is made again, and must give the same output.
    seen = max((end for path, end in job.reads.items() if path != place.path), default=0)
    seconds = wait if wait is not None else _UNTIL_SECONDS if until else 0
    has_matched = await _wait(ctx.effects, job, seen, seconds, until)
    if stop:
        await job.stop("by you")
    if job.task and job.task.done():
        job.task.result()
        job.load()
    missed = f" No new line matches {until}" if until and not has_matched else ""
    heading = f"Command {id} {job.status}.{missed}"  # before the output, which may yet grow
    copy = await job.copy_output()
    text = shown(ctx, copy, ctx.limit - NOTE_CHARS, seen) if copy.size > seen else ""
    if job.output:  # only a sandbox that could not start it prints on stderr
        text += job.output.stderr.tail(ctx.effects.recorder.logs, NOTE_CHARS)
    text += denial_note(ctx.bench, ctx.effects, job.output.exit if job.output else 0, text)
    job.reads[place.path] = place.record(_READ, _Read(id, copy.size)).end
    return f"{heading}\n{text or '[No new output.]'}".rstrip("\n")


async def _wait(
    effects: Effects, job: _Command, seen: int, seconds: float, until: str | None
) -> bool:
    """Whether a line after `seen` has matched."""
    search = Search(until, False, lambda: _SEARCH_SECONDS) if until else None
    give_up, searched = time.monotonic() + seconds, seen
    while True:
        is_last = not job.is_running or time.monotonic() >= give_up
        if job.task and job.task.done():
            job.load()
        if search and (copy := await job.copy_output()).size > searched:
            file, start = effects.recorder.logs / str(copy.log), max(searched - _LONGEST_LINE, seen)
            if await to_its_end(_has_match, search, file, start):
                return True
            searched = copy.size
        if is_last:
            return False
        await effects.pause(_POLL_SECONDS)


def _has_match(search: Search, copy: Path, start: int) -> bool:
    with copy.open("rb") as raw, io.TextIOWrapper(raw, "utf-8", "replace") as file:
        raw.seek(start)
        try:
            return any(search.lines(iter(lambda: file.read(65536), "")))
        except TimeoutError:
            raise ToolError("`until` takes too long to match; simplify it") from None
