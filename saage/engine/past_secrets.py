"""Finds the secrets of a run that another process began. Its ledger has only their names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from saage.config import load_config, load_credentials
from saage.errors import UsageError
from saage.masking import LONG_CHECK, check_value, fits
from saage.notify.addresses import WRITTEN_OUT, secrets_of
from saage.providers.keys import Keyring
from saage.runs.folder import RunFolder
from saage.runs.records import RunOpened
from saage.secrets.env_files import nearest_files, start_of
from saage.secrets.masker import WorkspaceMasker, mask_name
from saage.secrets.rules import credentials_in
from saage.shell.launches import inspect, raw_files
from saage.shell.system import Launch

_LONG_WORDS = (rb"[\w.+/~-]{16,}={0,2}", rb"""[^\s'"=]{16,}""", rb"""[^\s'":@]{16,}""")
_CHUNK_BYTES = 4 * 1024 * 1024


def rebuilt_masker(
    opened: RunOpened, folder: RunFolder, launches: Iterable[Launch], engine: int | None = None
) -> WorkspaceMasker:
    """The masker of the engine that wrote `opened`. Raises if a value is unknown."""
    sources = [*_environments(folder, launches, engine), os.environ]
    if any(opened.masked.values()):
        sources += _saved(opened)
    found = list(_fitting(opened.masked, folder.id, sources))
    if missing := {name for name, check in opened.masked.items() if check} - dict(found).keys():
        names = ", ".join(sorted({name.removesuffix("_SAVED") for name in missing}))
        raise UsageError(f"it cannot be masked here without {names}, as the run had it")
    flow = (start_of(path) for _, path in nearest_files(str(folder.definition)))
    masker = WorkspaceMasker(dict(found), {}, opened.settings.workspace, flow)
    masker.add(found)
    return masker


def in_adopted(
    masked: Mapping[str, str], folder: RunFolder, launches: Iterable[Launch]
) -> Iterator[tuple[str, str]]:
    """The secrets that an earlier engine gave to commands whose output is still to be masked."""
    for launch in launches:
        found = list(_fitting(masked, folder.id, _environments(folder, [launch], None)))
        yield from found
        if not found:  # its shell is gone, but a long secret can be known by its check value
            names = {check: name for name, check in masked.items() if len(check) == LONG_CHECK}
            for word in _long_words(raw_files(launch, folder)) if names else ():
                if name := names.get(check_value(word, folder.id)):
                    yield name, word


def _fitting(
    masked: Mapping[str, str], run_id: str, sources: Iterable[Mapping[str, str]]
) -> Iterator[tuple[str, str]]:
    variables = [(mask_name(name), value) for each in sources for name, value in each.items()]
    for name, check in masked.items():
        names = (name, name.removesuffix("_SAVED"), f"{name}_SAVED")
        for value in dict.fromkeys(value for other, value in variables if other in names):
            parts = credentials_in(name, value)
            if value and fits(value, run_id, check):
                yield name, value.strip()
            elif any(fits(part, run_id, check) for part in parts):
                yield from ((name, part) for part in parts)


def _environments(
    folder: RunFolder, launches: Iterable[Launch], engine: int | None
) -> Iterator[Mapping[str, str]]:
    import psutil

    shells = [e.pid for e in launches if not e.job and inspect(e, folder).status == "running"]
    for pid in filter(None, (*shells, engine)):
        with suppress(psutil.Error, OSError):
            yield psutil.Process(pid).environ()


def _saved(opened: RunOpened) -> Iterator[Mapping[str, str]]:
    credentials = cache(load_credentials)
    yield from (Keyring((), credentials).known(), credentials().secrets)
    if any(name.startswith(WRITTEN_OUT) for name in opened.masked):
        config = opened.settings.config
        yield secrets_of(config, load_config(Path(config) if config else None).notify, credentials)


def _long_words(files: Iterable[Path]) -> Iterator[str]:
    for path in files:
        with suppress(FileNotFoundError), path.open("rb") as file:
            for lines in iter(partial(file.readlines, _CHUNK_BYTES), []):
                text = b"".join(lines)
                yield from {os.fsdecode(word) for p in _LONG_WORDS for word in re.findall(p, text)}
