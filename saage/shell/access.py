"""Paths that a command may not change, or not even read, and what enforces that."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from msgspec import Struct

from saage.errors import StepError
from saage.runs.effects import Effects
from saage.shell.script import Command
from saage.values import listed

Level = Literal["read", "write", "hide"]
Plan = dict[Path, Level]  # what may be done under each real path; the deepest above a file decides

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
# The best first. Docker and Ubuntu 24.04 refuse namespaces by default.
MECHANISMS = {"linux": ("namespace", "landlock"), "darwin": ("seatbelt",)}.get(sys.platform, ())
NO_JOBS = "`hide` cannot be enforced on a cluster; take out `hide` or `runs_on`"

_CONFINE = str(Path(__file__).with_name("confine.py"))
_REFUSALS = {"landlock": "permission denied", "seatbelt": "operation not permitted"}
_SEATBELT_RULES = {"read": "file-write*", "hide": "file-read-data file-write*"}


class Access(Struct, frozen=True):
    plan: Mapping[Path, Level] = {}
    mechanism: str = ""  # none if nothing here can enforce the plan

    def level(self, real: Path) -> Level:
        return next((self.plan[p] for p in (real, *real.parents) if p in self.plan), "write")

    def paths(self, level: Level) -> list[Path]:
        return sorted(path for path, its in self.plan.items() if its == level)

    def applied(self, command: Command) -> Command:
        """The command under this plan, and still in the sandbox that it had."""
        if command.job and self.paths("hide"):
            raise StepError("expression", NO_JOBS)
        if command.job or not self.mechanism:
            return command
        if self.mechanism == "seatbelt":  # profiles do not nest
            wrap = command.wrap or (SANDBOX_EXEC, "-p", "(version 1)(allow default)")
            return replace(command, wrap=(*wrap[:2], wrap[2] + self._seatbelt_rules()))
        rules = [f"{level}:{path}" for path, level in self.plan.items()]
        rules += (f"only:{path}" for path in command.writable)
        python = os.path.realpath(sys.executable)
        wrap = (python, "-IS", _CONFINE, self.mechanism, *rules, "--")
        return replace(command, wrap=wrap, writable=())

    def description(self) -> str:
        """For an agent, before it begins."""
        read_only, writable = (_listed(self.paths(level)) for level in ("read", "write"))
        but = f" (but for {writable})" if writable else ""
        return read_only and f"These are read-only here, also through a link: {read_only}{but}"

    def explain(self, effects: Effects, printed: str, is_strict: bool = False) -> str:
        """A note for a command that seems to have met this plan. The user gets it too."""
        read_only = self.paths("read")
        signs = ("read-only file system", "readonly database", _REFUSALS.get(self.mechanism))
        if not (read_only and any(sign in printed.lower() for sign in filter(None, signs))):
            return ""
        note = (
            f"a command may have tried to change what the climb links, which is read-only:"
            f" {_listed(read_only)}. The flow can allow a path under the climb's `writable`"
        )
        if is_strict:
            note += ", if the user's `sandbox.writable` has it too"
        elif self.mechanism == "landlock":
            note += ". On this machine, the folders above those cannot be given new files either"
        effects.recorder.warn(note, effects.step)
        return note

    def _seatbelt_rules(self) -> str:
        rules = []
        for path, level in self.plan.items():
            if level != "write":
                inside = (p for p in self.paths("write") if p.is_relative_to(path))
                but = "".join(f"(require-not {subpath(p)})" for p in inside)
                rules.append(f"(deny {_SEATBELT_RULES[level]} (require-all {subpath(path)}{but}))")
        return "".join(rules)


UNLIMITED = Access()


def enforced(plan: Plan, folder: Path) -> Access:
    """With the first mechanism under which a command really starts in `folder`."""
    for mechanism in MECHANISMS if plan else ():
        if mechanism == "landlock":
            from saage.shell import landlock

            if landlock.problem(str(folder)):
                continue
        access = Access(plan, mechanism)
        argv = [*access.applied(Command("", "", folder, {})).wrap, "/bin/sh", "-c", ":"]
        probe = os.path.exists(argv[0]) and subprocess.run(argv, cwd=folder, capture_output=True)
        if probe and probe.returncode == 0:
            load_cuda_driver()
            return access
    return Access(plan)


def subpath(path: Path | str) -> str:
    """A folder and all that is in it, in a sandbox-exec profile."""
    return f"(subpath {json.dumps(str(path), ensure_ascii=False)})"


def load_cuda_driver() -> None:
    """CUDA would on its first use, through this setuid program, which confinement disables."""
    is_due = os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm")
    if is_due and (program := shutil.which("nvidia-modprobe")):
        subprocess.run([program, "-u", "-c=0"], capture_output=True)


def _listed(paths: list[Path]) -> str:
    return listed(tuple(map(str, paths)))
