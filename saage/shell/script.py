"""A command, and the text that makes a waiting shell run it and report."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from saage.errors import StepError
from saage.shell.launches import ERR, EXIT, OUT
from saage.shell.system import Job
from saage.values import head_and_tail

DONE = "saage-done"
# Reports go by a descriptor that a command can close, so that the pipe ends when the shell does.
PREAMBLE = b"exec 9>&1 >/dev/null\n"
_LONGEST_ARGUMENT = 100_000 if os.name == "posix" else 8_000  # bytes
_SHOWN_CHARACTERS = 400
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# A subshell is much cheaper than a new shell, but shares `$$` and SECONDS with the old one.
# What `.`, `source` or `eval` will run cannot be seen from here.
_NEEDS_OWN_SHELL = re.compile(r"\$\{?\$|SECONDS|\b(?:source|eval)\s|(?<![^\s;&|()])\.\s")
_REOPENS_OUTPUT = re.compile(r"/dev/std(?:out|err)|/fd/[12]\b")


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
    job: Job | None = None  # None runs it on this machine
    gpus: int = 0  # for a job
    may_have_moved: bool = False  # a job is looked for where `job` says, not where the ledger does
    files: Callable[[], Iterable[str]] = tuple  # those in `cwd` that a job takes with it

    @property
    def brief(self) -> str:
        return head_and_tail(self.shown, _SHOWN_CHARACTERS)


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

    `set -C` keeps the outer shell off an exit file that `end` has made. Once signalled, as at a
    shutdown, it writes no code, but exits with the command's; `!` makes that 1 until there is one.
    """
    assignments = " ".join(f"{name}={quoted(value)}" for name, value in exports.items())
    body = (
        f"set +C; cd -P {_path(os.path.abspath(command.cwd))} || exit; "
        f"export {assignments} || exit; {_invocation(command, shell)}"
    )
    # BusyBox undoes every redirection but those of `exec` before it runs an EXIT trap.
    is_piped = _REOPENS_OUTPUT.search(command.script)
    run = _through_pipes(body) if is_piped else f"exec >&7 2>&3 3>&- 7>&-; {body}"
    return os.fsencode(
        "{ set -C; ! trap exit HUP INT TERM; "
        f"{{ (exec </dev/null 9>&-; {run}); echo $? >{_path(stem + EXIT)}; }} "
        f"3>>{_path(stem + ERR)} 7>>{_path(stem + OUT)}; echo {DONE} >&9; }}\n"
    )


def _through_pipes(body: str) -> str:
    """`>/dev/stderr` opens its target afresh, which empties a file and leaves a pipe alone.

    The files are descriptors 3 and 7. Descriptor 5 carries the exit code, and closes when both
    copiers are done. A background child can hold them up for good, so they get two seconds.
    """
    copy = "{{ {{ trap '' TERM; command -p cat <&6 >&{}; }} & }} 6<&0".format
    run = f"(exec 2>&1 >&4 3>&- 4>&- 5>&- 7>&-; {body}); echo $? >&5"
    wait = (
        "read -r code; (PATH=/usr/bin:/bin:$PATH; exec sleep 2) & timer=$!; "
        "{ read -r _ <&6; kill -9 $timer; } & "
        'wait $timer; kill -9 $!; exit "${code:-137}"'
    )
    return f"{{ {{ {{ {run}; }} | {copy(3)}; }} 4>&1 | {copy(7)}; }} 5>&1 | ({wait}) 6<&0"


def _invocation(command: Command, shell: str) -> str:
    script = quoted(command.script)
    if not command.wrap and not _NEEDS_OWN_SHELL.search(command.script):
        return f"eval {script}"
    program = " ".join((*map(quoted, command.wrap), _path(shell)))
    if len(os.fsencode(script)) <= _LONGEST_ARGUMENT:
        return f"exec {program} -c {script}"
    return f"printf %s {script} | {program} -c 'eval \"$(command -p cat)\" </dev/null'"


def _check_text(text: str, what: str) -> None:
    try:
        if b"\0" in os.fsencode(text):
            raise StepError("expression", f"{what} holds a NUL, which no shell can pass on")
    except UnicodeEncodeError as error:
        raise StepError("expression", f"{what} is not valid text: {error.reason}") from None


def quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _path(path: str) -> str:
    return quoted(path.replace(os.sep, "/"))
