"""What passes between the engine, the driver, and the module of each program."""

from __future__ import annotations

import importlib
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, cast

from msgspec import Struct

from saage.config import CommandPolicy, McpServer, ProviderSpec
from saage.runs.messages import Reply, ToolResult, Usage
from saage.runs.records import Mode
from saage.spec.tools import Grant

if TYPE_CHECKING:
    from saage.harness.external.event_writer import Teller

# `cut` was stopped part-way and can go on. `lost` could not open its session. `fault` halts.
How = Literal["end", "truncated", "refused", "max_steps", "cut", "lost", "fault"]

# The `native` of a reply whose tool call came from the same model call as the one before it.
SAME_CALL = "same call"


class Limits(Struct, frozen=True):
    """What the step and the user allow."""

    grant: Grant
    mode: Mode
    policy: CommandPolicy
    mcp: dict[str, McpServer]


class Files(Struct, frozen=True):
    workspace: str
    readable: tuple[str, ...]
    definition: tuple[str, ...]
    protect: tuple[str, ...]


class Job(Struct, frozen=True):
    """One start of a program."""

    program: str  # the name of its module
    spec: ProviderSpec  # with no type, since `acp` is not one that people may write
    command: tuple[str, ...]
    limits: Limits
    files: Files
    hidden: tuple[str, ...]  # variables for the program alone, not for its commands
    system: str
    prompt: str
    session: str | None  # to go on with
    spent: Usage  # in that session so far
    max_steps: int  # those that are left
    usd: float | None  # left in the budget

    @property
    def whole_prompt(self) -> str:
        """For a program with no system prompt. A leading slash would make it a command."""
        instructions = f"{self.system}\n\n" if self.system and self.session is None else ""
        text = instructions + self.prompt
        return f"Task: {text}" if text.lstrip().startswith("/") else text


class Session(Struct, frozen=True, tag="session", tag_field="role"):
    id: str


class Ended(Struct, frozen=True, omit_defaults=True, tag="ended", tag_field="role"):
    how: How
    message: str = ""
    usage: Usage = Usage()  # what no reply has carried


Event = Session | Reply | ToolResult | Ended


class Program(Protocol):
    """A program's module."""

    INSTALL: str
    KEYS: tuple[str, ...]  # the variables that it logs in with
    SETTINGS: tuple[str, ...]  # the provider keys that it takes
    BUDGETS: Mapping[str, str]  # those that it cannot keep without a `price`, and why

    def unenforceable(self, limits: Limits) -> Iterator[str]: ...

    def drive(self, job: Job, teller: Teller) -> None:
        """Runs in the driver, and ends by `teller.end`."""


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
    """Runs a module of this package. With `-m`, files in the workspace could stand in for ours."""
    code = (
        f"import sys; sys.path[0] = sys.argv.pop(1); import {__package__}.{module} as m; m.main()"
    )
    return [Path(sys.executable).as_posix(), "-c", code, str(Path(__file__).parents[3])]
