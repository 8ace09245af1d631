"""What passes between the engine, the driver, and the module of each agent program."""

from __future__ import annotations

import importlib
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NoReturn, Protocol, cast

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from saage.config import CommandPolicy, McpServer, ProviderSpec
from saage.providers.prices import Listing, cost_of
from saage.runs.folder import RunFolder
from saage.runs.messages import Reply, ToolCall, ToolResult, Usage
from saage.runs.records import Mode
from saage.spec.tool_allow_lists import Grant

# `cut`: interrupted, and can continue. `lost`: its session did not open. `fault`: stops the run.
Stop = Literal["end", "truncated", "refused", "max_steps", "cut", "lost", "fault"]

# The `native` of a reply whose tool call came from the same model call as the one before it.
SAME_CALL = "same call"


class Limits(Struct, frozen=True):
    """What the step and the user allow."""

    grant: Grant
    mode: Mode
    policy: CommandPolicy
    mcp: dict[str, McpServer]
    instructions: bool = True  # whether it reads the project's AGENTS.md or CLAUDE.md


class Files(Struct, frozen=True):
    workspace: str
    readable: tuple[str, ...]
    definition: tuple[str, ...]
    protect: tuple[str, ...]
    run: str  # its folder


def command_refusal(command: str, cwd: str | None, limits: Limits, files: Files) -> str | None:
    """Why `run_command` would refuse it, apart from the step's list of allowed commands."""
    from saage.harness.policy import lost_work, may_lose_work, refusal

    reason = refusal(command, limits.policy)
    if reason or not may_lose_work(command, limits.policy):
        return reason
    return lost_work(command, RunFolder(Path(files.run)), Path(files.workspace, cwd or ""))


class Request(Struct, frozen=True):
    """One start of a program."""

    program: str  # the name of its module
    spec: ProviderSpec  # with no type, since `acp` is not one that people may write
    command: tuple[str, ...]
    limits: Limits
    files: Files
    hidden: tuple[str, ...]  # variables for the program alone, not for its commands
    system: str
    prompt: str
    session: str | None  # to continue
    spent: Usage  # in that session so far
    max_steps: int  # that are left
    usd: float | None  # left in the budget
    # In a chat: the start of the names of the files that hold its draft and the person's answers.
    chat: str | None = None

    @property
    def whole_prompt(self) -> str:
        """For a program with no system prompt. A leading slash would make it a command."""
        instructions = f"{self.system}\n\n" if self.system and self.session is None else ""
        text = instructions + self.prompt
        return f"Task: {text}" if text.lstrip().startswith("/") else text


class Session(Struct, frozen=True, tag="session", tag_field="role"):
    id: str
    can_resume: bool = True


class Permission(Struct, frozen=True, tag="permission", tag_field="role"):
    """The program waits until the file with this number says `yes` or `no`."""

    number: int
    prompt: str


def chat_file(stem: str, number: int | None = None) -> Path:
    """The file of an answer, or of the draft, which is no event because it is not masked."""
    return Path(f"{stem}.{number or 'draft'}")


class Ended(Struct, frozen=True, omit_defaults=True, tag="ended", tag_field="role"):
    how: Stop
    message: str = ""
    usage: Usage = Usage()  # what no reply has reported


Event = Session | Reply | ToolResult | Permission | Ended


class Program(Protocol):
    """A program's module."""

    INSTALL: str
    SETTINGS: tuple[str, ...]  # the provider keys that it takes
    BUDGETS: Mapping[str, str]  # the budgets that it cannot enforce without a `price`, and why

    def key_variables(self) -> tuple[str, ...]:
        """The variables that it logs in with."""

    def unenforceable(self, limits: Limits) -> Iterator[str]: ...

    def drive(self, request: Request, events: EventWriter) -> None:
        """Runs in the driver, and finishes by calling `events.end`."""


def program(name: str | None) -> Program:
    return cast(Program, importlib.import_module(f"saage.harness.external.{name}"))


def missing_program(name: str | None, executable: str) -> str | None:
    """What to do about it, if the program is not there."""
    if shutil.which(executable):
        return None
    install = program(name).INSTALL
    how = f". Install it with `{install}`, and log in" if install else ""
    return f"there is no program '{executable}' on PATH{how}"


def python_command(module: str) -> list[str]:
    """Runs a module of this package. With `-m`, files in the workspace could shadow ours."""
    code = (
        f"import sys; sys.path[0] = sys.argv.pop(1); import {__package__}.{module} as m; m.main()"
    )
    return [Path(sys.executable).as_posix(), "-c", code, str(Path(__file__).parents[3])]


class Finished(BaseException):
    """The ending has been reported, so the driver stops the program."""


class EventWriter:
    def __init__(self, request: Request) -> None:
        self.model = request.spec.model or ""
        self.text = ""  # said since the last tool call
        self.total = Usage()  # since the program started
        self._request = request
        self._unreported = Usage()
        self.calls: list[ToolCall] = []
        self._open: set[str] = set()
        self._steps = 0

    def session(self, session_id: str, can_resume: bool = True) -> None:
        _print(Session(session_id, can_resume))

    def draft(self, piece: str) -> None:
        if self._request.chat:
            with suppress(OSError), chat_file(self._request.chat).open("ab") as file:
                file.write(piece.encode(errors="replace"))

    def ask(self, permission: Permission) -> None:
        _print(permission)

    def call(self, call: ToolCall) -> None:
        self.calls.append(call)

    def spend(self, usage: Usage) -> None:
        usage = replace(usage, cost_usd=cost_of(usage, self._request.spec, Listing()))
        self.total += usage
        self._unreported += usage

    def reply(self, is_same_call: bool = False) -> None:
        """Report the calls made so far. Text alone waits, since it may be the final answer."""
        if self.calls:
            self._open.update(call.id for call in self.calls)
            self._steps += not is_same_call
            _print(replace(self._taken(), native=SAME_CALL if is_same_call else None))

    def result(self, call_id: str, text: str, failed: bool = False) -> None:
        self.reply()
        if call_id in self._open:
            self._open.remove(call_id)
            _print(ToolResult(call_id, f"ERROR: {text}" if failed else text, failed))

    def check_steps(self) -> None:
        if not self._open and self._steps >= self._request.max_steps:
            self.end("max_steps")

    def end(self, how: Stop, message: str = "") -> NoReturn:
        self.reply()
        if how in ("end", "truncated", "refused"):
            _print(replace(self._taken(), stop=how))
        _print(Ended(how, message, self._unreported))
        raise Finished

    def _taken(self) -> Reply:
        reply = Reply(
            self.text.strip(), tuple(self.calls), usage=self._unreported, model=self.model
        )
        self.text, self.calls, self._unreported = "", [], Usage()
        if self._request.chat:
            with suppress(OSError):
                chat_file(self._request.chat).unlink()
        return reply


def usage_added(total: Usage, known: Usage) -> Usage:
    """The part of a running total that is not in `known`."""
    tokens = (max(a - b, 0) for a, b in zip(astuple(total)[:4], astuple(known), strict=False))
    cost = None if total.cost_usd is None else total.cost_usd - (known.cost_usd or 0)
    return replace(Usage(*tokens), cost_usd=cost)


def _print(event: Event) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(event) + b"\n")
    sys.stdout.buffer.flush()
