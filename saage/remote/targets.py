"""The boxes that runs can be handed to: one small file each."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from saage.config import saage_home
from saage.errors import UsageError, did_you_mean
from saage.files import write_whole

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,49}", re.ASCII)
# ssh puts the host and the user into a ProxyCommand's shell line.
_WORD = re.compile(r"[\w:][\w.:%@+-]*")


class Target(Struct, frozen=True, omit_defaults=True):
    name: str
    host: str
    user: str | None = None
    port: int | None = None
    key: str | None = None
    hourly_usd: float = 0.0
    instance: str | None = None  # its id at Lambda, if `spawn` made it

    def __post_init__(self) -> None:
        check_name(self.name)
        for what, word in (("host", self.host), ("user", self.user)):
            if word is not None and not _WORD.fullmatch(word):
                raise UsageError(f"{word!r} is not a {what} name")
        if not 0 <= self.hourly_usd < math.inf:
            raise UsageError("--hourly-usd must be 0 or more")

    @property
    def address(self) -> str:
        login = f"{self.user}@{self.host}" if self.user else self.host
        return f"{login}:{self.port}" if self.port else login

    def save(self) -> None:
        write_whole(_file(self.name), msgspec.json.encode(self))

    def forget(self) -> None:
        _file(self.name).unlink(missing_ok=True)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(f"target name {name!r} must be up to 50 letters, digits, '.', '_', '-'")


def remote_home() -> Path:
    folder = saage_home() / "remote"
    for path in (folder.parent, folder, folder / "targets"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def all_targets() -> dict[str, Target]:
    targets = {}
    for file in sorted((remote_home() / "targets").glob("*.json")):
        try:
            targets[file.stem] = msgspec.json.decode(file.read_bytes(), type=Target)
        except msgspec.DecodeError as error:
            raise UsageError(f"{file}: {error}; fix or delete it") from None
    return targets


def find_target(name: str) -> Target:
    targets = all_targets()
    if name not in targets:
        hint = did_you_mean(name, targets) or "; add it with `saage remote add-target`"
        raise UsageError(f"there is no target '{name}'{hint}")
    return targets[name]


def key_file(given: str) -> str:
    path = os.path.abspath(os.path.expanduser(given))
    if not os.path.isfile(path):
        raise UsageError(f"--key: there is no file {path}")
    return path


def _file(name: str) -> Path:
    return remote_home() / "targets" / f"{name}.json"
