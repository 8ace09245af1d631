"""Checks a command line before an agent runs it: the denylist, lost work and allowed commands."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from saage.config import DEFAULT_DENY, CommandPolicy
from saage.harness.policy.parsed_command import UNSEEN, Command
from saage.harness.policy.parser import MOST_CHARACTERS, Reader, TooLong
from saage.harness.policy.rules import TESTS, changes_files, deleted, discards, overwritten
from saage.runs.folder import RunFolder
from saage.spec.tool_allow_lists import Grant, command_matches

_TOO_LONG = (
    f"the command is too long ({MOST_CHARACTERS:,} characters at most) or too deeply nested to"
    " check. Split it into simpler commands, and write long text with write_file."
)
_HARMLESS_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")
_WINDOWS_PATH = re.compile(
    r"""(\b[A-Za-z]:|%\w+%|\$env:\w+|\$HOME|(?<!\S)~|\\\\\.)(\\[^\s"'\\]*)+"""
)


def refusal(command: str, policy: CommandPolicy) -> str | None:
    """Why `policy` refuses this command line, and what to do instead; None if it may run."""
    if _is_allowed(command, policy) or not (policy.use_defaults or policy.deny):
        return None
    try:
        commands = _commands(command)
    except (TooLong, RecursionError):
        return _TOO_LONG
    for pattern in policy.deny:
        texts = (command, *(" ".join((c.name, *c.args)) for c in commands))
        if any(re.search(pattern, text) for text in texts):
            return (
                f"the user's command policy forbids commands that match `{pattern}`. Do the task"
                " without it, or say in your answer that it needs this command."
            )
    for found in commands if policy.use_defaults else ():
        for name, reason in DEFAULT_DENY.items():
            if TESTS[name](found):
                return f"{_quote(found)} {reason}"
    return None


def may_lose_work(command: str, policy: CommandPolicy) -> bool:
    """Whether a line that has no `refusal` is worth the cost of `lost_work`."""
    commands = _commands(command) if is_guarded(command, policy) else ()
    return any(
        c.name in ("mv", "cp") or overwritten(c) or deleted(c) or discards(c) for c in commands
    )


def is_guarded(command: str, policy: CommandPolicy) -> bool:
    return policy.use_defaults and not _is_allowed(command, policy)


def lost_work(command: str, run: RunFolder, cwd: Path) -> str | None:
    """Which of the user's work the line would lose, and what to do instead. It blocks."""
    from saage.harness.policy.losses import first_loss

    try:
        found = first_loss(command, run, cwd)
    except (TooLong, RecursionError):
        return "the command covers too many files to check. Split it by folder."
    return found and f"{_quote(found[0])} {found[1]}"


def file_changer(command: str) -> str | None:
    """The first program in the line that deletes, moves or copies files."""
    try:
        return next((f"`{c.name}`" for c in _commands(command) if changes_files(c)), None)
    except (TooLong, RecursionError):
        return "a line too long to check"


def _is_allowed(command: str, policy: CommandPolicy) -> bool:
    return any(re.fullmatch(pattern, command.strip()) for pattern in policy.allow)


@lru_cache(1)
def _commands(command: str) -> Sequence[Command]:
    reader = Reader(guess=True)
    # A POSIX shell drops the backslashes of a Windows path; check what was meant as well.
    meant = _WINDOWS_PATH.sub(lambda path: path[0].replace("\\", "/"), command)
    for line in dict.fromkeys((command, meant)):
        reader.read(line.replace("\0", ""))
    return reader.commands


def outside_grant(command: str, grant: Grant) -> str | None:
    """Why `grant` does not cover everything that this line would run; None if it does."""
    if not grant.allows("run_command"):
        return "this step may not run commands."
    if not grant.command_patterns:
        return None
    reader = Reader(guess=False)
    try:
        reader.read(command)
    except (TooLong, RecursionError):
        return _TOO_LONG
    for patterns in grant.command_patterns:
        allowed = f"This step may run only: {', '.join(f'`{p}`' for p in patterns)}."
        for found in reader.commands:
            if problem := _problem(found, patterns):
                return f"{problem}. {allowed}"
        if not reader.plain:
            return f"the line uses shell syntax that cannot be checked; simplify it. {allowed}"
    return None


def _problem(command: Command, patterns: Sequence[str]) -> str | None:
    if written := [path for path in command.writes if path not in _HARMLESS_FILES]:
        return f"output may not be redirected to `{written[0]}`; leave the redirection out"
    for path in command.reads:
        if path not in _HARMLESS_FILES and re.search(r"^[/~]|\.\.|[$`]|^\w:", path):
            return f"input may not be redirected from `{path}`; name a file in the workspace"
    if command.text and not _is_granted(command, patterns):
        return f"{_quote(command)} is not allowed"
    return None


def _is_granted(command: Command, patterns: Sequence[str]) -> bool:
    leading = (*command.assignments, *command.words[:1])
    if any(re.search(r"[\s`]", word) for word in leading):  # `"git status"` is not git
        return False
    if any(command_matches(pattern, command.text) for pattern in patterns):
        return True
    # `timeout 60 pytest *` grants the pytest that it starts; `timeout *` alone grants nothing more.
    launcher = command.launcher
    return launcher is not None and any(
        command_matches(pattern, launcher.text)
        and set(leading) <= set(pattern.removesuffix(":*").split()[1:])
        for pattern in patterns
    )


def _quote(command: Command) -> str:
    if UNSEEN in command.name and command.launcher:
        return _quote(command.launcher)
    text = " ".join([command.text, *(f"> {path}" for path in command.writes)]).strip()
    text = text.replace(UNSEEN, "$(...)") or "the redirection"
    return f"`{text[:200]}{'...' if len(text) > 200 else ''}`"
