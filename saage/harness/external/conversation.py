"""A step's conversation with an agent program: as many starts as it takes to get an answer."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice, takewhile

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.errors import Halt
from saage.files import write_whole
from saage.harness.calls import call_paths
from saage.harness.context_window import ANSWER_AGAIN
from saage.harness.external.driver_protocol import (
    SAME_CALL,
    Ended,
    Event,
    Files,
    Limits,
    Permission,
    Request,
    Session,
    Stop,
    chat_file,
    program,
    python_command,
)
from saage.harness.loop import RESUMED, Ending, Task
from saage.harness.tools.base import RESULT_CHARS
from saage.providers.prices import Listing, cost_of
from saage.runs import effect_kinds, paths
from saage.runs.budget import Tariff
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects, TimeUp
from saage.runs.inbox import Subject
from saage.runs.messages import Prompt, Reply, ToolResult, Usage, UserMessage
from saage.runs.output import CommandOutput
from saage.runs.steering import Listener
from saage.shell import commands
from saage.shell.output_files import abandoned_streams
from saage.values import head_and_tail

_INTERRUPTED = (
    "You were interrupted. Continue your task from where you were. A tool call that has no "
    "result may have done all, some or none of its work."
)
_SESSION_LOST = (
    "You have already worked on this task, but that conversation is lost. Look at what is done, "
    "and do not do it again."
)
_HOW_TO_GIVE_UP = (
    "If the task is impossible, and not just hard, end with a line that starts with "
    "`GIVE UP:` and says why, and what a person should do."
)
_GIVEN_UP = re.compile(r"^[*`]*GIVE UP:[*`]*", re.MULTILINE)

_POLL_SECONDS = 0.05
_MESSAGE_CHARS = 1500


@dataclass(frozen=True, kw_only=True)
class ProgramTask(Task):
    spec: ProviderSpec
    command: tuple[str, ...]
    limits: Limits


async def converse(effects: Effects, task: ProgramTask) -> Ending:
    prompt = effects.at("opening").remember(effect_kinds.PROMPT, task.prompt)
    conversation = _Conversation(effects, task, prompt)
    if prompt.continues:
        conversation.continue_session(
            effects.at("taken_up").remember(_TAKEN_UP, _session_of(effects, prompt))
        )
    for number in count(1):
        here = effects.at(f"{paths.PROGRAM}{number}]")
        outcome = here.recorded(_ENDED)
        conversation.collect_guidance(number)
        if outcome is None:
            _warn_if_unconfined(effects, task)
            outcome = await conversation.start(here)
            if outcome.how == "fault":  # only a new error stops the run, not a replayed one
                message = f"{task.spec.type} failed: {outcome.message}"
                raise effects.halt(Halt("provider", message))
        if conversation.is_over_after(outcome, here) and not conversation.must_answer_again(
            number + 1
        ):
            break
    return conversation.ending


class _Session(Struct, frozen=True):
    id: str | None = None
    spent: Usage = Usage()
    heard: tuple[str, ...] = ()  # the ids of the user's messages so far


_TAKEN_UP = Kind("program_taken_up", _Session)


def _session_of(effects: Effects, prompt: Prompt) -> _Session:
    """The session of the step that this one continues. Only one step can take it over."""
    inbox = effects.recorder.folder.inbox
    session, place = _Session(), effects.of_earlier_step(prompt.continues)
    if place is None:
        return session
    with place.read_back():
        session = place.at("taken_up").recorded(_TAKEN_UP) or session
        said = effects.recorder.history.said.items()
        heard = (*session.heard, *(id_ for id_, state in said if place.step in state.heard_by))
        starts = (place.at(f"{paths.PROGRAM}{number}]").recorded(_ENDED) for number in count(1))
        for ended in filter(None, takewhile(bool, starts)):
            spent = session.spent if ended.session in (None, session.id) else Usage()
            session = _Session(ended.session or session.id, spent + ended.usage)
    taken = Subject(f"session {session.id} {prompt.continues}")
    if taken in inbox or effects.recorder.history.created.fork:
        return _Session(heard=heard)
    inbox.send(taken)
    return replace(session, heard=heard)


def _warn_if_unconfined(effects: Effects, task: ProgramTask) -> None:
    """Programs write directly in the home folder, so cannot be sandboxed. Codex does its own."""
    runs_commands = task.limits.mode == "full" and task.limits.grant.allows("run_command")
    if runs_commands and task.bench.sandbox.mode == "writes" and task.spec.type != "codex":
        effects.recorder.warn(
            f"saage's sandbox does not cover {task.spec.type}: only that program's own settings"
            " limit where its commands write"
        )


class _Conversation:
    def __init__(self, effects: Effects, task: ProgramTask, prompt: Prompt) -> None:
        self._effects, self._task, self._prompt = effects, task, prompt
        self._program = program(task.spec.type)
        self.ending = Ending()
        self._session: str | None = None
        self._spent = Usage()  # in that session
        self._turns = self._steps = 0
        self._asked = prompt.text  # the latest question, which is still to be answered
        self._has_worked = False  # whether the session shows work on that question
        self._is_continued = False
        self._listener = Listener(effects, task.audience)
        self._guidance = ""  # the user's messages that it has not acted on yet

    def continue_session(self, session: _Session) -> None:
        self._listener.ids += session.heard
        if session.id is not None:
            self._session, self._spent = session.id, session.spent
            self._asked, self._is_continued = self._prompt.message, True

    def collect_guidance(self, number: int) -> None:
        """Collect the user's messages for the start with this number."""
        said = self._listener.hear(self._before(number), is_past=self._has_begun(number))
        self._guidance = "\n\n".join(filter(None, (self._guidance, said)))

    def must_answer_again(self, number: int) -> bool:
        """Whether a message came before the program's answer, so that it must answer again."""
        if self.ending.failure and self.ending.failure[0] != "gave_up":
            return False
        if not self._listener.has_news(self._before(number), is_past=self._has_begun(number)):
            return False
        self.ending, self._asked, self._has_worked = Ending(), ANSWER_AGAIN, False
        return True

    def _before(self, number: int) -> Effects:
        return self._effects.at(f"start[{number}]")  # views leave out what is under `program`

    def _has_begun(self, number: int) -> bool:
        here = self._effects.at(f"{paths.PROGRAM}{number}]")
        launch = _Start(self._effects, here, self._turns, self._task)
        return bool(here.effect or launch.is_under_way or launch.session)

    async def start(self, here: Effects) -> ProgramEnd:
        launch = _Start(self._effects, here, self._turns, self._task)
        if not launch.is_under_way:
            if launch.session is not None:  # it was stopped while no engine was there
                return launch.close()
            self._effects.check()
        async with self._effects.spending(self._tariff, is_under_way=launch.is_under_way):
            return await self._run(here, launch)

    def _tariff(self) -> Tariff:
        spec = self._task.spec

        def price(usage: Usage) -> float:
            return cost_of(usage, spec, Listing()) or 0

        return Tariff(price=price if spec.price else None, is_program=True)

    async def _run(self, here: Effects, launch: _Start) -> ProgramEnd:
        bench, recorder = self._task.bench, here.recorder
        names = self._program.key_variables()
        keys = {name: os.environ[name] for name in names if os.environ.get(name)}
        file = recorder.folder.spool / f"{os.urandom(8).hex()}.job"
        try:
            file.write_bytes(msgspec.json.encode(self._request(keys, launch.chat)))
        except OSError as error:
            raise recorder.storage_halt(error) from None
        command = commands.Command(
            script=shlex.join(["exec", *python_command("driver_process"), str(file)]),
            shown=shlex.join(self._task.command),
            cwd=bench.workspace,
            environment=bench.environment,
            variables=bench.variables() | keys,
            rerun_if_lost=False,
        )
        command = bench.access.applied(command)
        try:
            return await launch.run(command, lambda: self._listener.has_news(here, is_past=False))
        finally:
            file.unlink(missing_ok=True)

    def is_over_after(self, outcome: ProgramEnd, here: Effects) -> bool:
        ending, task = self.ending, self._task
        self._turns, self._steps = self._turns + outcome.turns, self._steps + outcome.steps
        self._session, self._spent = outcome.session or self._session, self._spent + outcome.usage
        self._has_worked |= outcome.turns > 0
        self._guidance = "" if outcome.turns else self._guidance
        # A session in which nothing was said is not worth continuing.
        if outcome.how == "lost" or not (self._turns or self._is_continued):
            self._session, self._spent = None, Usage()
        if outcome.how == "truncated" or outcome.how == "refused":
            ending.failure = outcome.how, outcome.message or f"its answer was {outcome.how}"
        elif outcome.how == "max_steps" or self._steps >= task.max_steps:
            ending.failure = task.out_of_steps(outcome.answer)
        elif outcome.how == "end" and (given_up := _GIVEN_UP.search(outcome.answer)):
            ending.failure = "gave_up", outcome.answer[given_up.end() :].strip() or outcome.answer
        if here.is_from_earlier_try:
            self._steps, self.ending = 0, Ending()
            self._asked, self._has_worked = RESUMED.format(task.max_steps), False
            return False
        if ending.failure or outcome.how == "end":
            ending.answers.append(outcome.answer)
            if ending.failure or not (follow_up := task.follow_up(ending.answers)):
                return True
            asking = self._effects.at(f"turn[{self._turns}]/follow_up")
            self._asked = asking.remember(effect_kinds.FOLLOW_UP, UserMessage(follow_up)).text
            self._has_worked = False
        return False

    def _text_to_send(self) -> str:
        if self._session is not None:
            parts = [self._guidance, _INTERRUPTED if self._has_worked else self._asked]
            return "\n\n".join(filter(None, parts))
        said = self._listener.text_of(self._listener.ids)
        how = "" if self._task.bench.chat else _HOW_TO_GIVE_UP
        parts = [self._prompt.text, how, _SESSION_LOST if self._turns else "", said]
        if self.ending.answers:
            parts += [f"Your answer was:\n{self.ending.answers[-1]}", self._asked]
        return "\n\n".join(filter(None, parts))

    def _request(self, keys: Mapping[str, str], chat: str | None) -> Request:
        task, bench = self._task, self._task.bench
        return Request(
            program=str(task.spec.type),
            spec=replace(task.spec, type=None),
            command=task.command,
            limits=task.limits,
            files=Files(
                str(bench.workspace),
                tuple(map(str, bench.readable)),
                tuple(map(str, bench.definition)),
                bench.protect,
                str(self._effects.recorder.folder.path),
            ),
            hidden=tuple(name for name in keys if name not in bench.environment),
            system=self._prompt.system,
            prompt=self._text_to_send(),
            session=self._session,
            spent=self._spent,
            max_steps=task.max_steps - self._steps,
            usd=self._usd_left(),
            chat=chat,
        )

    def _usd_left(self) -> float | None:
        steps = self._effects.recorder.history.steps
        left = (
            budget.usd - steps[path].priced_usd
            for path, budget in self._effects.budgets
            if budget.usd is not None
        )
        return min(left, default=None)


class ProgramEnd(Struct, frozen=True):
    """All that the next start needs, so a replay reads no output."""

    how: Stop
    message: str
    session: str | None
    turns: int  # the replies that it recorded
    steps: int  # its model calls that called tools
    answer: str
    usage: Usage


_ENDED = Kind("program_ended", ProgramEnd)
_SESSION = Kind("program_session", str)


class _Start:
    def __init__(self, step: Effects, here: Effects, turns: int, task: ProgramTask) -> None:
        """One start of the program, after `turns` earlier turns."""
        self._step, self._here, self._command = step, here, here.at("command")
        self._first = self._turn = turns
        self._task = task
        self._permissions: deque[Permission] = deque()  # requests with no answer yet
        self._events = _EventReader(self._command)
        self._open: dict[str, Effects] = {}  # the tool calls that have no result yet
        self._is_between_calls = self._can_resume = self._is_detached = False
        self._ended: Ended | None = None

    @property
    def is_under_way(self) -> bool:
        command = self._command
        return bool(command.intent(commands.LAUNCH) or command.recorded(effect_kinds.COMMAND))

    @property
    def session(self) -> str | None:
        return self._here.at("session").recorded(_SESSION)

    @property
    def chat(self) -> str | None:
        """See `Request.chat`. A later engine that adopts the driver finds the same files."""
        if self._task.bench.chat is None:
            return None
        recorder = self._step.recorder
        name = f"{self._here.path} {recorder.history.steps[self._step.step].line}"
        return str(recorder.folder.spool / hashlib.sha256(name.encode()).hexdigest()[:16])

    async def _serve_chat(self, stem: str, driver: asyncio.Future[CommandOutput]) -> None:
        """Show the user the draft reply, and ask them about requests for permission."""
        if draft := self._task.draft:
            draft.begin()
            with suppress(OSError):
                draft.add(chat_file(stem).read_bytes().decode(errors="ignore"))
        while self._permissions and (setup := self._task.bench.chat):
            asked = self._permissions.popleft()
            place = self._here.at(f"{paths.PERMISSION}{asked.number}]")
            try:
                is_allowed = await setup.ask_permission(place, asked.prompt)
            except (Exception, asyncio.CancelledError, Halt, TimeUp):
                raise
            except BaseException:  # the run pauses, and the program waits for the next engine
                self._is_detached = driver.cancel(commands.LET_GO)
                await asyncio.wait([driver])
                raise
            write_whole(chat_file(stem, asked.number), b"yes" if is_allowed else b"no")

    async def run(self, command: commands.Command, has_news: Callable[[], bool]) -> ProgramEnd:
        """A message from the user stops it between calls, if its session can be resumed."""
        task = asyncio.ensure_future(commands.run_command(self._command, command))
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                self._record(self._events.so_far())
                if stem := self.chat:
                    await self._serve_chat(stem, task)
                if self._is_between_calls:
                    self._step.check()
                    if self._can_resume and has_news():
                        task.cancel()
                        await asyncio.wait([task])
                        return self.close()
            output = task.result()
        except commands.OutcomeUnknown:
            return self.close()
        except BaseException:
            if self._is_detached:
                raise
            task.cancel()
            try:
                self._record(self._events.so_far())
                await asyncio.gather(task, return_exceptions=True)
            finally:
                if self.session is not None or self._turn > self._first:
                    self.close()
            raise
        errors = output.stderr.tail(self._step.recorder.logs, _MESSAGE_CHARS // 2).strip()
        return self.close(Ended("fault", f"it died with status {output.exit}\n{errors}"))

    def close(self, otherwise: Ended | None = None) -> ProgramEnd:
        """Record the outcome. `otherwise` is used if the driver reported no ending."""
        self._record(self._events.rest())
        ended = self._ended or otherwise or Ended("cut")
        replies: list[Reply] = []
        while reply := self._turn_at(self._first + len(replies) + 1).recorded(effect_kinds.MODEL):
            replies.append(reply)
        rest = ended.usage
        if not self._is_cost_known(sum((reply.usage for reply in replies), rest)):
            rest = replace(rest, cost_usd=None)
        outcome = ProgramEnd(
            how=ended.how,
            message=self._fitted(ended.message.strip(), _MESSAGE_CHARS),
            session=self.session,
            turns=len(replies),
            steps=sum(bool(reply.calls) and reply.native != SAME_CALL for reply in replies),
            answer=replies[-1].text if replies else "",
            usage=sum((reply.usage for reply in replies), rest),
        )
        return self._here.record(_ENDED, outcome, rest)

    def _is_cost_known(self, reported: Usage) -> bool:
        if self._task.spec.price:
            return True
        if reported.tokens and not reported.cost_usd:  # an unlisted model is priced at the end
            return False
        return self._ended is not None or "usd" not in program(self._task.spec.type).BUDGETS

    def _record(self, events: Iterable[Event]) -> None:
        """An adopted driver is read from its start, so recorded events are skipped."""
        masker = self._step.recorder.masker
        for event in events:
            masker.refresh()
            match event:
                case Session():
                    self._here.at("session").remember(_SESSION, event.id)
                    self._can_resume = event.can_resume
                case Reply():
                    self._turn += 1
                    masker.watch(" ".join(map(call_paths, event.calls)), self._task.bench.workspace)
                    turn = self._turn_at(self._turn)
                    if turn.recorded(effect_kinds.MODEL) is None:
                        turn.record(effect_kinds.MODEL, event, event.usage)
                    self._open |= {c.id: turn.at(f"tool[{i}]") for i, c in enumerate(event.calls)}
                case ToolResult() if call := self._open.pop(event.call_id, None):
                    if call.effect is None:
                        text = self._fitted(event.text, RESULT_CHARS)
                        call.record(effect_kinds.TOOL, text, is_error=event.is_error)
                case Permission():
                    self._permissions.append(event)
                case Ended():
                    self._ended = event
            self._is_between_calls = isinstance(event, ToolResult) and not self._open

    def _turn_at(self, number: int) -> Effects:
        return self._step.at(f"turn[{number}]")

    def _fitted(self, text: str, limit: int) -> str:
        # Masked first, since a cut could leave half of a secret.
        return head_and_tail(self._step.recorder.masker.text(text), limit)


class _EventReader:
    """Reads the events that a driver prints, one to a line, each of them once."""

    def __init__(self, command: Effects) -> None:
        self._command = command
        self._launch = command.intent(commands.LAUNCH)
        self._decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
        self._bytes_read = self._lines_read = 0

    def so_far(self) -> Iterator[Event]:
        self._launch = self._command.intent(commands.LAUNCH) or self._launch
        if self._launch is None:
            return
        raw = commands.raw_files(self._launch, self._command.recorder.folder)[0]
        with suppress(FileNotFoundError), raw.open("rb") as file:  # it goes when the command ends
            file.seek(self._bytes_read)
            yield from self._events(file)

    def rest(self) -> Iterator[Event]:
        """The remaining events, once the command has ended or been abandoned."""
        recorder = self._command.recorder
        if (output := self._command.recorded(effect_kinds.COMMAND)) is not None:
            kept = output.stdout
        elif self._launch is not None:
            kept = abandoned_streams(self._launch, recorder.folder)[0]
        else:
            return
        # Masking changed the length of the kept lines, so the place is found by counting them.
        with kept.open(recorder.logs) as file:
            yield from self._events(islice(file, self._lines_read, None))

    def _events(self, lines: Iterable[bytes]) -> Iterator[Event]:
        for line in takewhile(lambda line: line.endswith(b"\n"), lines):
            self._bytes_read += len(line)
            self._lines_read += 1
            with suppress(msgspec.DecodeError):  # a stray line that is not an event
                yield self._decoder.decode(line)
