"""The flows that the server lists, each loaded again only when one of its files has changed."""

from __future__ import annotations

import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from saage import api, documents
from saage.api.flows import flow_info
from saage.errors import UsageError, did_you_mean
from saage.server.replies import NotFound
from saage.server.settings import Settings
from saage.spec import catalog
from saage.spec.flow import Flow
from saage.spec.loader import load_flow
from saage.spec.script_yaml import SCRIPT_FILE, Script

# A broken flow may be missing a file anywhere, so it is simply reloaded this often.
_RETRY_SECONDS = 3


class Listed(Struct):
    info: api.FlowInfo
    flow: Flow | None  # None if it is broken
    script_sets: dict[str, Any] | None  # the knobs that its script sets, if it has one to play
    files: dict[Path, bytes | None]
    is_built_in: bool
    loaded_at: float
    version: int  # changes with what a page shows of it

    @property
    def is_chat(self) -> bool:
        return self.is_built_in and self.info.name == "chat"


class FlowList:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loaded: dict[tuple[str, Path], Listed] = {}

    def all(self, *, is_poll: bool = False) -> list[Listed]:
        return [self._listed(*named, is_poll) for named in self._settings.flow_files().items()]

    def named(self, name: str) -> Listed:
        """Finds only listed flows. The name is never treated as a path."""
        files = self._settings.flow_files()
        if name not in files:
            raise NotFound(f"there is no flow {name[:100]!r}{did_you_mean(name[:100], files)}")
        return self._listed(name, files[name], is_poll=False)

    def for_trigger(self, name: str) -> api.FlowInfo:
        """Never the built-in chat, which would replace a deleted flow that was named `chat`."""
        if (listed := self.named(name)).is_chat:
            raise UsageError("the built-in chat waits for a person, so no trigger can start it")
        return listed.info

    def _listed(self, name: str, file: Path, is_poll: bool) -> Listed:
        if known := self._loaded.get((name, file)):
            is_recent = is_poll and time.monotonic() - known.loaded_at < _RETRY_SECONDS
            is_same = all(_content(path) == content for path, content in known.files.items())
            if is_same and (known.flow or is_recent):
                return known
        self._loaded[name, file] = listed = _load(name, file)
        return listed


def _load(name: str, file: Path) -> Listed:
    script_file, flow, sets = file.parent / SCRIPT_FILE, None, None
    files = {path: _content(path) for path in (file, script_file)}
    try:
        flow = load_flow(file)
    except UsageError as error:
        info = api.FlowInfo(name, str(file), errors=error.web.splitlines())
    else:
        info = flow_info(flow, name)
        files |= flow.files
        with suppress(UsageError):
            sets = None if files[script_file] is None else documents.load(script_file, Script).set
    version = zlib.crc32(ascii((info, sets, flow and flow.spec.shared)).encode())
    return Listed(
        info, flow, sets, files, catalog.is_built_in(file.parent), time.monotonic(), version
    )


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
