"""A masker that also hides the credentials of an environment and of a workspace."""

from __future__ import annotations

import os
import re
import socket
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from saage.masking import Masker, is_maskable
from saage.secret_detection import credentials_in
from saage.workspace.credential_files import (
    git_config_of,
    is_credential_file,
    nearest_files,
    start_of,
    variables_in,
)

_WORD = re.compile(r"[A-Za-z]{1,15}|[a-z]{2,8}_[a-z]{2,8}")
_PATH = re.compile(r"""[^\s'"`;&|<>()=,\0]+""")
_MOST_WATCHED = 8
_MOST_SOURCE_BYTES = 16 * 1024 * 1024


class WorkspaceMasker(Masker):
    def __init__(
        self,
        secrets: Mapping[str, str],
        environment: Mapping[str, str],
        workspace: str,
        flow_texts: Iterable[bytes] = (),
    ) -> None:
        """`secrets` are masked in full. In other variables, only the credentials are masked."""
        super().__init__(secrets)
        self._workspace, self._flow_texts = workspace, tuple(flow_texts)
        self._lock = threading.RLock()
        self._versions: dict[str, tuple[int, int]] = {}  # of the files that were read
        self._watched: tuple[str, ...] = ()
        self._is_ordinary: dict[str, bool] = {}
        self._names_file: Path | None = None
        # The variables that another process needs in order to mask the same values.
        self.needs = {name: value for name, value in secrets.items() if is_maskable(value)}
        for name, value in self.learn([*secrets.items(), *environment.items()]):
            self.needs.setdefault(name, value)
        for name, path in nearest_files(workspace):
            if is_credential_file(name):
                self._read(path)
        self.learn([("GIT_CONFIG", git_config_of(workspace))])

    def learn(self, variables: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Mask the credentials among these variables, and return them."""
        found = [
            (mask_name(name), part)
            for name, value in variables
            for part in credentials_in(name, value)
            if is_maskable(part)
        ]
        with self._lock:
            self._find_ordinary({part for _, part in found} - self._is_ordinary.keys())
            found = [(name, part) for name, part in found if not self._is_ordinary[part]]
            known = self.names
            self.add(found)
            if self._names_file and self.names != known:
                with self._names_file.open("a") as file:
                    file.writelines(f"{name}\n" for name in self.names - known)
        return found

    def keep_names_in(self, file: Path) -> None:
        """Save the masks' names, so that a resume knows those from files since deleted."""
        self._names_file = file
        self.names |= set(start_of(str(file)).decode(errors="replace").split())

    def watch(self, text: str, folder: os.PathLike[str]) -> None:
        if named := [p for p in _PATH.findall(text) if is_credential_file(os.path.basename(p))]:
            paths = [os.path.join(folder, os.path.expanduser(path)) for path in named]
            self._watched = tuple(dict.fromkeys([*paths, *self._watched]))[:_MOST_WATCHED]
            self.refresh()  # the command may print one and then delete it

    def refresh(self) -> None:
        for path in (os.path.join(self._workspace, ".env"), *self._watched):
            self._read(path)

    def read(self, path: str) -> None:
        if is_credential_file(os.path.basename(path)):
            self._read(path)

    def _read(self, path: str) -> None:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return
        with self._lock:
            if self._versions.get(path) != (version := (status.st_ctime_ns, status.st_size)):
                self.learn(variables_in(path))
                self._versions[path] = version

    def _find_ordinary(self, values: set[str]) -> None:
        """Find the values that must not be masked.

        Those are parts of the workspace's path, the home folder or the host name, which records
        need, and plain words that appear in the flow or the project's files.
        """
        places = f"{self._workspace} {os.path.expanduser('~')} {socket.gethostname()}"
        words = {v for v in values if _WORD.fullmatch(v)}
        unseen = {w for w in words if not any(w.encode() in text for text in self._flow_texts)}
        left = _MOST_SOURCE_BYTES
        for name, path in nearest_files(self._workspace) if unseen else ():
            if not unseen or left <= 0:
                break
            if not is_credential_file(name) and not name.endswith((".log", ".out", "_history")):
                text = start_of(path)
                unseen, left = {w for w in unseen if w.encode() not in text}, left - len(text)
        self._is_ordinary |= {v: v in places or v in words - unseen for v in values}


def mask_name(variable: str) -> str:
    return re.sub(r"\W", "_", variable, flags=re.ASCII)
