"""Recovers the secrets of a run that another process started. The ledger has only their names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from saage.config import load_config, load_credentials
from saage.engine.run_context import RunContext
from saage.errors import UsageError
from saage.masking import LONG_CHECK, check_value, fits
from saage.providers.keys import Keyring
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.records import RunOpened
from saage.secret_detection import credentials_in
from saage.shell.base import Launch
from saage.shell.launch_state import inspect, launches, raw_files
from saage.shell.output_files import size_of
from saage.workspace.credential_files import nearest_files, start_of
from saage.workspace.secret_masker import WorkspaceMasker, mask_name

_LONG_WORDS = (rb"[\w.+/~-]{16,}={0,2}", rb"""[^\s'"=]{16,}""", rb"""[^\s'":@]{16,}""")
_CHUNK_BYTES = 4 * 1024 * 1024


def recall_secrets(run: RunContext, folder: RunFolder, history: History) -> None:
    """An earlier engine may have had another environment, and other `.env` files."""
    run.masker.keep_names_in(folder.path / "masked_names")
    if not history.is_started:
        return
    run.masker.names |= set(history.opened.masked)
    adopted, checks = launches(history, folder).values(), check_values(run, folder)
    for launch in adopted:
        run.masker.watch(launch.shown, Path(run.settings.workspace))
    lacking = {n: c for n, c in history.opened.masked.items() if c and c != checks[n]}
    if adopted and lacking:
        run.masker.add(found := list(_in_adopted(lacking, folder, adopted)))
        # A long secret can be found in the output by its check value; a short one's is too weak.
        lost = {name for name, check in lacking.items() if len(check) == 1} - dict(found).keys()
        raw = (file for launch in adopted for file in raw_files(launch, folder))
        if lost and not run.forced and any(size_of(str(file)) for file in raw):
            raise UsageError(
                f"a command's output is not masked yet, and may contain {', '.join(sorted(lost))}."
                " Export the value that the run had or, to keep the output unmasked, ",
                cli="add --force.",
                web="force it to continue.",
                field="force",
            )


def check_values(run: RunContext, folder: RunFolder) -> dict[str, str]:
    checks = {name: check_value(value, folder.id) for name, value in run.masker.needs.items()}
    return checks | dict.fromkeys(sorted(run.masker.names - checks.keys()), "")


def rebuilt_masker(
    opened: RunOpened, folder: RunFolder, running: Iterable[Launch], engine: int | None = None
) -> WorkspaceMasker:
    """The masker of the engine that wrote `opened`. Raises if a value is unknown."""
    sources = [*_environments(folder, running, engine), os.environ]
    if any(opened.masked.values()):
        sources += _saved(opened)
    found = list(_fitting(opened.masked, folder.id, sources))
    if missing := {name for name, check in opened.masked.items() if check} - dict(found).keys():
        names = ", ".join(sorted({name.removesuffix("_SAVED") for name in missing}))
        raise UsageError(f"it cannot be masked here without the run's value of {names}")
    flow = (start_of(path) for _, path in nearest_files(str(folder.definition)))
    masker = WorkspaceMasker(dict(found), {}, opened.settings.workspace, flow)
    masker.add(found)
    return masker


def _in_adopted(
    masked: Mapping[str, str], folder: RunFolder, running: Iterable[Launch]
) -> Iterator[tuple[str, str]]:
    """The secrets that an earlier engine gave to commands whose output is still to be masked."""
    for launch in running:
        found = list(_fitting(masked, folder.id, _environments(folder, [launch], None)))
        yield from found
        if not found:  # its shell has exited, but a long secret can be found by its check value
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
    folder: RunFolder, running: Iterable[Launch], engine: int | None
) -> Iterator[Mapping[str, str]]:
    import psutil

    shells = [e.pid for e in running if not e.job and inspect(e, folder).status == "running"]
    for pid in filter(None, (*shells, engine)):
        with suppress(psutil.Error, OSError):
            yield psutil.Process(pid).environ()


def _saved(opened: RunOpened) -> Iterator[Mapping[str, str]]:
    from saage.notify.addresses import WRITTEN_OUT, secrets_of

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
