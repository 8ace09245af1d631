"""The `Command` type, and the shell script that wraps a command to run it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from saage.errors import StepError
from saage.shell.base import Job
from saage.shell.relay import DONE, ERR, EXIT, OUT
from saage.values import head_and_tail

_LONGEST_ARGUMENT = 100_000 if os.name == "posix" else 8_000  # bytes
_SHOWN_CHARACTERS = 400
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# A subshell is much cheaper than a new shell, but shares `$$` and SECONDS with the old one.
# What `.`, `source` or `eval` will run cannot be seen from here.
_NEEDS_OWN_SHELL = re.compile(r"\$\{?\$|SECONDS|\b(?:source|eval)\s|(?<![^\s;&|()])\.\s")


@dataclass(frozen=True, slots=True)
class Command:
    script: str  # shell text of any size
    shown: str  # for the ledger
    cwd: Path
    environment: Mapping[str, str]  # the same for many commands
    variables: Mapping[str, str] = field(default_factory=dict)  # added for this one
    wrap: Sequence[str] = ()  # a sandbox's arguments, put before the shell
    writable: Sequence[str] = ()  # if any, Landlock lets it write nowhere else
    measure_hw: bool = False
    rerun_if_lost: bool = True
    job: Job | None = None  # None runs it on this machine
    gpus: int = 0  # for a job
    may_have_moved: bool = False  # look for a running job at `job`'s address, not the ledger's
    files: Callable[[], Iterable[str]] = tuple  # those in `cwd` that a job takes with it

    @property
    def excerpt(self) -> str:
        """`shown`, cut to a length that suits the ledger."""
        return head_and_tail(self.shown, _SHOWN_CHARACTERS)


def check_startable(command: Command) -> None:
    for name, value in command.variables.items():
        if not _NAME.fullmatch(name):
            raise StepError("expression", f"{name!r} cannot be the name of a shell variable")
        _check_text(value, f"the variable {name}")
    _check_text("".join((command.script, *command.wrap)), "the command")
    if not os.path.isdir(command.cwd):
        raise StepError("exit", f"cannot run a command in {command.cwd}: there is no such folder")


def shell_text(command: Command, exports: Mapping[str, str], shell: str, stem: str) -> str:
    """What a subshell runs. `shell` is shell text, for a script that needs one of its own."""
    if "SAAGE_STDERR" in command.script:  # see broken_pipe_check.py
        exports = {**exports, "SAAGE_STDERR": (stem + ERR).replace(os.sep, "/")}
    assignments = " ".join(f"{name}={quoted(value)}" for name, value in exports.items())
    return (
        f"cd -P {quoted_path(os.path.abspath(command.cwd))} || exit; "
        f"export {assignments} || exit; {_invocation(command, shell)}"
    )


def node_shell() -> str:
    """Shell text that finds the shell on a cluster's node, where it may have another path."""
    chosen = os.environ.get("SAAGE_SHELL")
    return quoted(chosen) if chosen else '"$(command -v bash || echo /bin/sh)"'


def without_relay(text: str, stem: str) -> bytes:
    """For a shell that writes the files itself, and reports on descriptor 9.

    It is one compound command, so that a shell which gets only a part of it runs nothing.
    `set -C` keeps the outer shell off an exit file that `end` has made. A signalled shell writes
    no exit file, and exits with the command's code; `!` makes that 1 if the command never ran.
    """
    out, err, code = (quoted_path(stem + suffix) for suffix in (OUT, ERR, EXIT))
    return os.fsencode(
        "{ set -C; ! trap exit HUP INT TERM; "
        f"{{ (set +C; exec </dev/null 9>&-; {_through_pipes(text)}); echo $? >{code}; }} "
        f"3>>{err} 7>>{out}; echo {DONE.decode()} >&9; }}\n"
    )


def _through_pipes(body: str) -> str:
    """Output goes through pipes, since `>/dev/stderr` in the command would truncate a file.

    The files are descriptors 3 and 7. Descriptor 5 carries the exit code, and closes when both
    copiers are done. A background child can keep them open for ever, so they get two seconds.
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
    program = " ".join((*map(quoted, command.wrap), shell))
    if len(os.fsencode(script)) <= _LONGEST_ARGUMENT:
        return f"exec {program} -c {script}"
    return f"printf %s {script} | {program} -c 'eval \"$(command -p cat)\" </dev/null'"


def _check_text(text: str, what: str) -> None:
    try:
        if b"\0" in os.fsencode(text):
            raise StepError("expression", f"{what} contains a NUL, which a shell cannot pass on")
    except UnicodeEncodeError as error:
        raise StepError("expression", f"{what} is not valid text: {error.reason}") from None


def quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def quoted_path(path: str) -> str:
    return quoted(path.replace(os.sep, "/"))
