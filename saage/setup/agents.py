"""The coding agents that can drive saage: where each keeps its MCP servers, and our entry there."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from saage.config import saage_home
from saage.errors import UsageError
from saage.setup import json_text, skills, toml_text
from saage.setup.text_file import TextFile

NAMES = ("claude", "cursor", "codex", "windsurf", "gemini")

_SERVER = "saage"
# `wait_for_job` is one long call. Codex would end it after a minute, and Gemini CLI after ten.
_WAIT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Agent:
    name: str  # also that of its program
    title: str
    folder: Path
    file: Path
    # For a new entry only, since the user may retune them.
    extras: dict[str, Any] = field(default_factory=dict)
    takes_skills: bool = False

    @property
    def skill_folders(self) -> list[Path]:
        return [self.folder / "skills" / name for name in skills.NAMES if self.takes_skills]

    def is_present(self) -> bool:
        return self.folder.is_dir() or self.file.exists() or bool(shutil.which(self.name))

    def entry(self) -> dict[str, Any] | None:
        """saage's entry in the agent's settings, if there is one."""
        return self._entry_in(TextFile(self.file))

    def wire(self) -> bool:
        """Add our entry, or point it at this installation. False if it is right already."""
        file = TextFile(self.file)
        entry = self._entry_in(file)
        wanted = server_entry() | (self.extras if entry is None else {})
        if entry and "command" not in entry:
            raise UsageError(f"{self.file} has another kind of server named {_SERVER}; rename it")
        syntax = toml_text if self._is_toml else json_text
        with self._naming_the_file():
            return file.save(syntax.update(file.text, {self._table: {_SERVER: wanted}}))

    @property
    def _is_toml(self) -> bool:
        return self.file.suffix == ".toml"

    @property
    def _table(self) -> str:
        return "mcp_servers" if self._is_toml else "mcpServers"

    def _entry_in(self, file: TextFile) -> dict[str, Any] | None:
        with self._naming_the_file():
            settings = (toml_text if self._is_toml else json_text).read(file.text)
            servers = settings.get(self._table) or {}
            if not isinstance(servers, dict) or not isinstance(servers.get(_SERVER, {}), dict):
                raise ValueError(f"`{self._table}` does not map names to servers")
            return servers.get(_SERVER)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise UsageError(f"{self.file}: {error}") from None


def all_agents() -> list[Agent]:
    home = Path.home()
    claude = _folder("CLAUDE_CONFIG_DIR", home / ".claude")
    claude_file = _folder("CLAUDE_CONFIG_DIR", home) / ".claude.json"
    cursor, windsurf = home / ".cursor", home / ".codeium/windsurf"
    codex = _folder("CODEX_HOME", home / ".codex")
    gemini = _folder("GEMINI_CLI_HOME", home) / ".gemini"
    codex_waits = {"startup_timeout_sec": 60, "tool_timeout_sec": _WAIT_SECONDS}
    gemini_waits = {"timeout": _WAIT_SECONDS * 1000}
    return [
        Agent("claude", "Claude Code", claude, claude_file, {"type": "stdio"}, takes_skills=True),
        Agent("cursor", "Cursor", cursor, cursor / "mcp.json", {"type": "stdio"}),
        Agent("codex", "Codex", codex, codex / "config.toml", codex_waits),
        Agent("windsurf", "Windsurf", windsurf, windsurf / "mcp_config.json"),
        Agent("gemini", "Gemini CLI", gemini, gemini / "settings.json", gemini_waits),
    ]


def server_entry() -> dict[str, Any]:
    """How to start `saage mcp` from any folder, with no venv active and few variables."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    folders = (Path(sysconfig.get_path("scripts", scheme)) for scheme in schemes)
    scripts = (folder / ("saage.exe" if os.name == "nt" else "saage") for folder in folders)
    # The script where there is one: `-m` would prefer a `saage.py` in the agent's project.
    script = next(filter(Path.is_file, scripts), None)
    command, *args = [str(script)] if script else [sys.executable, "-m", "saage"]
    entry: dict[str, Any] = {"command": command, "args": [*args, "mcp"]}
    if os.environ.get("SAAGE_HOME"):
        entry["env"] = {"SAAGE_HOME": str(saage_home())}
    return entry


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
