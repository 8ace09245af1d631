"""Whether this machine is ready to run flows."""

from __future__ import annotations

import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from saage import __version__, extras
from saage.config import PROGRAMS, ProviderSpec, load_config, load_credentials, saage_home
from saage.errors import UsageError
from saage.harness import write_sandbox
from saage.harness.external.driver_protocol import missing_program
from saage.harness.sandbox import check_sandbox
from saage.providers.pool import Providers
from saage.setup import agents, skills
from saage.shell.commands import find_shell
from saage.workspace.git import UserGit

_LOW_DISK_BYTES = 100 * 1024 * 1024


class Finding(NamedTuple):
    level: Literal["ok", "note", "error"]
    subject: str
    detail: str


class Note(Exception):
    """A problem that does not stop flows from running."""


def examine() -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "saage": lambda: f"{__version__} on Python {platform.python_version()} ({sys.executable})",
        "shell": _shell,
        "git": _git,
        "home": _home,
        "config": _config,
        "sandbox": _sandbox,
        "credentials": _credentials,
        "provider": _provider,
        "extras": _extras,
    }
    checks |= {a.title: partial(_wiring, a) for a in agents.all_agents() if a.is_present()}
    reported = set()
    for subject, check in checks.items():
        try:
            yield Finding("ok", subject, check())
        except Note as note:
            yield Finding("note", subject, str(note))
        except (UsageError, OSError) as error:
            if str(error) not in reported:  # a broken file fails every check that reads it
                yield Finding("error", subject, str(error))
            reported.add(str(error))


def _shell() -> str:
    shell = find_shell()
    if subprocess.run([shell, "-c", "exit 7"], capture_output=True).returncode != 7:
        raise UsageError(f"{shell} does not work as a POSIX shell; name one in SAAGE_SHELL")
    return shell


def _git() -> str:
    if shutil.which("git") is None:
        raise UsageError("not on PATH; git tools and worktrees need it, so install it")
    return UserGit(Path())("--version")


def _home() -> str:
    home = saage_home()
    existing = next(folder for folder in (home, *home.parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UsageError(f"cannot write to {home}: {error.strerror}; set SAAGE_HOME") from None
    free = shutil.disk_usage(existing).free
    if free < _LOW_DISK_BYTES:
        raise Note(f"{home} has only {free / 1e6:.0f} MB free; `saage prune` deletes old runs")
    return f"{home}, {free / 1e9:.1f} GB free"


def _config() -> str:
    load_config()
    file = saage_home() / "config.yaml"
    return str(file) if file.exists() else "none saved"


def _sandbox() -> str:
    sandbox = load_config().sandbox
    check_sandbox(sandbox)
    if sandbox.mode == "writes" and (reason := write_sandbox.problem(Path.cwd())):
        raise Note(f"cannot be enforced, so agents' commands can write anywhere: {reason}")
    return ", also ".join((sandbox.mode, *sandbox.writable))


def _credentials() -> str:
    saved = load_credentials()
    return ", ".join((*saved.keys, *saved.secrets)) or "none saved"


def _provider() -> str:
    config = load_config()
    providers = Providers(ProviderSpec(), config, load_credentials, lambda warning: None)
    if config.provider is None:
        keys = ", ".join(providers.keys()) or "none"
        raise Note(
            f"no default (keys found: {keys}). Save one with `saage setup`, or pass --provider; "
            "`--provider scripted` needs no key"
        )
    spec = providers.choose(None, None, None)
    if spec.type in PROGRAMS and (advice := missing_program(spec.type, str(spec.type))):
        raise UsageError(advice)
    return f"{spec.type} {spec.model or ''}".rstrip()


def _extras() -> str:
    if missing := [extra for extra in extras.EXTRAS if not extras.is_installed(extra)]:
        raise Note(f"not installed: {', '.join(missing)}. {extras.install_advice(*missing)}")
    return ", ".join(extras.EXTRAS)


def _wiring(agent: agents.Agent) -> str:
    again = f"saage setup --wire {agent.name}"
    try:
        entry = agent.entry()
    except UsageError as error:
        raise UsageError(f"{error}. Fix it, then run: {again}") from None
    if entry is None:
        raise Note(f"not connected. To give it saage's tools: {again}")
    command, ours = str(entry.get("command", "")), agents.server_entry()
    if shutil.which(command) is None:
        raise UsageError(f"{agent.file} starts {command!r}, which is not a program. Run: {again}")
    if command != ours["command"]:
        raise Note(f"it starts {command}, not this saage. To change that: {again}")
    if needed := extras.missing("mcp"):
        raise UsageError(f"saage mcp needs {needed}")
    for folder in agent.skill_folders:
        if (state := skills.state_of(folder)) in ("missing", "outdated"):
            raise Note(f"the skill {folder.name} is {state}. Run: {again}")
    return f"connected in {agent.file}"
