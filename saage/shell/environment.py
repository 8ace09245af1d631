"""Which variables a command inherits."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from saage.config import Credentials, credentials_path
from saage.errors import UsageError
from saage.secret_detection import credentials_in

# Withheld whatever they hold, since even a path may lead to a secret.
_LOOKS_SECRET = re.compile(
    r"(^|_)((API)?KEY|TOKEN|SECRET|PASSPHRASE)$|PASSWORD|PASSWD|SECRET_KEY", re.IGNORECASE
)
# These only lose their credentials. If they were unset, an installer would look for private
# packages on the public index, and git would not start.
_NEVER_UNSET = re.compile(r"(^|_)(INDEX|REGISTRY)(_URL)?$|^GOPROXY$|^GIT_CONFIG_", re.IGNORECASE)
_INTERACTIVE_EDITOR = re.compile(
    r"(\S*/)?((g|m|n)?vim?|vim\.\w+|nano|pico|micro|hx|kak|joe|mcedit|emacs(client)?|code|codium"
    r"|cursor|subl|zed|mate|gedit|kate)( +(-w|--wait|-f|-nw|-t|-c))*"
)
_EDITORS = ("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR")
_NO_PAGER = dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat")
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",  # which also overrides core.askPass
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
}


class Environments:
    """The base environments of one run, read once from this process's."""

    def __init__(
        self,
        secret_names: Collection[str],
        key_names: Collection[str],
        credentials: Callable[[], Credentials],
    ) -> None:
        self.secrets = _find_secrets(secret_names, credentials)
        # Windows reports every name in upper case.
        keys = {name.upper() for name in key_names}
        inherited = {name: value for name, value in os.environ.items() if name.upper() not in keys}
        inherited["SAAGE_PYTHON"] = sys.executable
        self.for_step = _without_interactive_editor(inherited) | self.secrets
        self.for_agent = _unattended(dict(_without_credentials(inherited))) | self.secrets


def _without_interactive_editor(variables: Mapping[str, str]) -> dict[str, str]:
    """vim waits for ever, even with no terminal. An editor that is a script still works."""
    dropped = [name for name in _EDITORS if _INTERACTIVE_EDITOR.fullmatch(variables.get(name, ""))]
    return {"EDITOR": "false"} | {n: value for n, value in variables.items() if n not in dropped}


def _unattended(variables: Mapping[str, str]) -> dict[str, str]:
    """Nothing that the user has set up may wait for them. Git keeps the text that it proposes."""
    kept = {name: value for name, value in variables.items() if name not in (*_EDITORS, "GPG_TTY")}
    # As `git -c` does: this overrides the user's files, and a command can override it in turn.
    git = f"{kept.get('GIT_CONFIG_PARAMETERS', '')} 'core.editor=true' 'sequence.editor=true'"
    editors = {"EDITOR": "false", "GIT_CONFIG_PARAMETERS": git.lstrip()}
    return kept | editors | _NO_PAGER | _NO_PROMPTS


def _without_credentials(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, value in variables.items():
        found = credentials_in(name, value)
        if not (found or _LOOKS_SECRET.search(name)):
            yield name, value
        elif _NEVER_UNSET.search(name):
            yield name, re.sub("|".join(map(re.escape, found)), "", value)


def with_venv(venv: Path, path: str) -> dict[str, str]:
    """The variables that activate `venv` ahead of `path`; none until it exists."""
    programs = os.path.join(venv, "Scripts" if os.name == "nt" else "bin")
    if not os.path.isdir(programs):
        return {}
    # An empty entry in PATH would mean the current folder.
    return {"PATH": programs + os.pathsep + path if path else programs, "VIRTUAL_ENV": str(venv)}


def _find_secrets(names: Collection[str], credentials: Callable[[], Credentials]) -> dict[str, str]:
    saved = {} if all(os.environ.get(name) for name in names) else credentials().secrets
    secrets = {name: os.environ.get(name) or saved.get(name, "") for name in names}
    if missing := [name for name, value in secrets.items() if not value]:
        raise UsageError(
            f"the flow lists secrets that are not set: {', '.join(missing)}; export each one,"
            f" or add it under [secrets] in {credentials_path()}"
        )
    return secrets
