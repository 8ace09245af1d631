"""The default sandbox, which limits only writing: Landlock on Linux, sandbox-exec on macOS."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from saage.config import saage_home
from saage.harness import writable_paths
from saage.harness.sandbox import sandbox_argv
from saage.harness.tools.base import Workbench
from saage.runs.effects import Effects
from saage.runs.recorder import Recorder
from saage.shell.access import SANDBOX_EXEC, load_cuda_driver, subpath
from saage.shell.commands import Command

_ERROR = "operation not permitted" if sys.platform == "darwin" else "permission denied"
# Matches a program's error, but not source code that quotes one, or ssh refusing a key.
_DENIED = re.compile(
    rf'(?:[:\]] |\(){_ERROR}(?! \(publickey)|accessdeniedexception: /|"no new privileges" flag'
)
_PATH = re.compile(r"(?<![\w.])/[^\s'\"`\u2019:,]+")
_NOT_EXECUTABLE = 126
_NOTE = (
    "\n[A sandbox lets commands write only to the workspace, its git folder, temporary folders, the"
    " active environment and caches, and sudo does not work. If that caused this error, work in"
    " those places, or say in your answer which folder the user should add to `sandbox.writable`.]"
)


def confined(command: Command, bench: Workbench, recorder: Recorder) -> Command:
    """An agent's command, in whichever sandbox the user has chosen."""
    if bench.sandbox.mode == "workspace":
        readable = (*bench.readable, *bench.outputs)
        wrap = sandbox_argv(bench.sandbox, bench.workspace, readable, bench.read_only, bench.access)
        return replace(command, wrap=wrap)
    if bench.sandbox.mode == "writes" and (paths := _WriteSandbox.of(bench, recorder).paths):
        if sys.platform == "darwin":
            command = replace(command, wrap=_seatbelt(paths))
        else:
            command = replace(command, writable=paths)
    return bench.access.applied(command)


def denial_note(bench: Workbench, effects: Effects, code: int, printed: str) -> str:
    """What to add to a command's output, if the sandbox may have denied it something."""
    if note := bench.access.explain(effects, printed, bench.sandbox.mode == "workspace"):
        return f"\n[Note: {note}.]"
    if bench.sandbox.mode != "writes" or code == _NOT_EXECUTABLE:
        return ""
    sandbox = _WriteSandbox.of(bench, effects.recorder)
    if not sandbox.paths or not _DENIED.search(printed.lower()):
        return ""
    lines = (line.strip() for line in printed.splitlines() if _DENIED.search(line.lower()))
    return next(filter(None, (sandbox.explain(line, effects) for line in lines)), "")


def problem(workspace: Path) -> str | None:
    """Why the sandbox cannot be enforced for this workspace."""
    if sys.platform == "darwin":  # it fails inside another sandbox
        argv = [*_seatbelt([str(workspace)]), "/usr/bin/true"]
        works = os.path.exists(argv[0]) and not subprocess.run(argv, capture_output=True).returncode
        return None if works else "sandbox-exec does not run"
    if sys.platform == "linux":
        from saage.shell import landlock

        return landlock.problem(str(workspace))
    return "it needs Linux (WSL 2 works) or macOS"


class _WriteSandbox:
    def __init__(self, bench: Workbench, recorder: Recorder) -> None:
        self.paths: tuple[str, ...] = ()  # none if it cannot be enforced
        if bench.sandbox.network is False:
            recorder.warn("`network: false` has no effect without `sandbox: {mode: workspace}`")
        if reason := problem(bench.workspace):
            recorder.warn(
                f"agents' commands can write anywhere, since the sandbox cannot be enforced here:"
                f" {reason}. To accept that, put `sandbox: none` in {saage_home() / 'config.yaml'}"
            )
            return
        given = (*bench.writable, *bench.sandbox.paths)
        needed = _real((*given, *writable_paths.needed(bench.environment)))
        possible = _real(writable_paths.possible(bench.workspace, bench.environment))
        self.paths = tuple(sorted(needed | possible))
        # A command could not make these itself, since it cannot write to the folder above.
        for path in sorted(needed):
            if not self._allows(os.path.dirname(path)):
                _make(path)
        load_cuda_driver()

    @classmethod
    def of(cls, bench: Workbench, recorder: Recorder) -> _WriteSandbox:
        key = (cls, bench.workspace, bench.writable, bench.sandbox)
        return recorder.shared(key, lambda: cls(bench, recorder))

    def explain(self, line: str, effects: Effects) -> str:
        # A program's own path may come first. A relative path could be anywhere.
        for path in _real(_PATH.findall(line)[-1:]):
            if self._allows(path):
                return ""
            # A cache of something that is not on PATH, such as a Python library.
            if made := next((top for top in self.paths if _is_under(path, top) and _make(top)), ""):
                return f"\n[saage has now created {made}, which the sandbox needed. Try again.]"
        warning = (
            f"the sandbox may have denied an agent's command ({line[:200]}). To allow a folder,"
            f" put `sandbox: {{writable: [PATH]}}` in {saage_home() / 'config.yaml'}"
        )
        effects.recorder.shared(denial_note, partial(effects.recorder.warn, warning, effects.step))
        return _NOTE

    def _allows(self, path: str) -> bool:
        return any(_is_under(path, top) and os.path.exists(top) for top in self.paths)


def _real(paths: Iterable[str | Path]) -> set[str]:
    return set(map(os.path.realpath, paths))


def _is_under(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _make(folder: str) -> bool:
    with suppress(OSError):
        os.makedirs(folder)
        return True
    return False


def _seatbelt(paths: Iterable[str]) -> list[str]:
    subpaths = "".join(map(subpath, paths))
    profile = (  # `ps` is setuid, and so cannot start in a sandbox
        f"(version 1)(allow default)(deny file-write*)(allow file-write* {subpaths})"
        '(allow process-exec (with no-sandbox) (literal "/bin/ps"))'
    )
    return [SANDBOX_EXEC, "-p", profile]
