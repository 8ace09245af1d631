"""A command, and the text that makes a waiting shell run it and report."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from saage.errors import StepError
from saage.shell.launches import ERR, EXIT, OUT

DONE = "saage-done"
_LONGEST_ARGUMENT = 100_000 if os.name == "posix" else 8_000  # bytes
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_OWN_PID = re.compile(r"\$\{?\$")


@dataclass(frozen=True, slots=True)
class Command:
    script: str  # shell text of any size
    shown: str  # for the ledger
    cwd: Path
    environment: Mapping[str, str]  # the same for many commands
    variables: Mapping[str, str] = field(default_factory=dict)  # added for this one
    wrap: Sequence[str] = ()  # a sandbox's arguments, put before `sh -c`
    measure_hw: bool = False
    rerun_if_lost: bool = True


def check_startable(command: Command) -> None:
    for name, value in command.variables.items():
        if not _NAME.fullmatch(name):
            raise StepError("expression", f"{name!r} cannot be the name of a shell variable")
        _check_text(value, f"the variable {name}")
    _check_text("".join((command.script, *command.wrap)), "the command")
    if not os.path.isdir(command.cwd):
        raise StepError("exit", f"cannot run a command in {command.cwd}: there is no such folder")


def instructions(command: Command, exports: Mapping[str, str], shell: str, stem: str) -> bytes:
    """One compound command, so that a shell which gets only a part of it runs nothing.

    The outer shell writes no exit code once it has been signalled, as at a shutdown.
    """
    assignments = " ".join(f"{name}={_quoted(value)}" for name, value in exports.items())
    run = (
        f"(cd -P {_path(os.path.abspath(command.cwd))} || exit; "
        f"export {assignments} || exit; {_invocation(command, shell)})"
    )
    return os.fsencode(
        f"{{ trap exit HUP INT TERM; {{ {run} 2>&3 3>&-; {_report(stem)}; }}"
        f" </dev/null 3>>{_path(stem + ERR)} >>{_path(stem + OUT)}; echo {DONE}; }}\n"
    )


def _report(stem: str) -> str:
    return f'set -C -- $?; echo "$1" >{_path(stem + EXIT)}; set +C; shift'


def _invocation(command: Command, shell: str) -> str:
    script = _quoted(command.script)
    # A subshell is much cheaper than a new shell, and differs only in what `$$` is.
    if not command.wrap and not _OWN_PID.search(command.script):
        return f"eval {script}"
    program = " ".join((*map(_quoted, command.wrap), _path(shell)))
    if len(os.fsencode(script)) <= _LONGEST_ARGUMENT:
        return f"exec {program} -c {script}"
    return f"printf %s {script} | {program} -c 'eval \"$(command -p cat)\" </dev/null'"


def _check_text(text: str, what: str) -> None:
    try:
        if b"\0" in os.fsencode(text):
            raise StepError("expression", f"{what} holds a NUL, which no shell can pass on")
    except UnicodeEncodeError as error:
        raise StepError("expression", f"{what} is not valid text: {error.reason}") from None


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _path(path: str) -> str:
    return _quoted(path.replace(os.sep, "/"))
