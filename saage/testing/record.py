"""Turns a real run into the script.yaml that replays it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, get_args

from saage import documents
from saage.api.arguments import checked
from saage.engine.options import Place
from saage.engine.past_secrets import rebuilt_masker
from saage.errors import HaltKind, UsageError
from saage.masking import MASK, Masker
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.result import RunResult
from saage.spec.flow import Flow
from saage.spec.loader import load_flow
from saage.spec.script_yaml import Script
from saage.testing.check import (
    RUN_ID,
    FlowTestFailed,
    Replay,
    Tools,
    replay,
    scratch_folder,
    script_file,
)
from saage.testing.expect import file_difference, value_differences
from saage.testing.recorded_replies import transcript
from saage.testing.scratch import workspace_of
from saage.testing.yaml_writer import as_yaml

_LONGEST_VALUE = 2000
_MOST_FILES = 20
_DISTINCT_ID = 8  # a shorter run id may well be an ordinary word


class Recording(NamedTuple):
    script: Path
    backup: Path | None  # where the script that was there before has gone
    left_out: list[str]  # values left out of `expect`, since a replay gave different ones


@checked
async def record_script_async(
    flow: str | os.PathLike[str], run: str, *, script: Place = None, tools: Tools = ()
) -> Recording:
    """Write the script that replays `run`. It is replayed once, to see what it can expect."""
    folder = RunFolder.find(run)
    history = History.read(folder)
    result = _replayable(RunResult.of(history, live=folder.is_live()))
    file, opened = script_file(flow, script), history.opened
    names = [getattr(tool, "__name__", "") for tool in tools]
    portable = _portable(history, load_flow(os.fspath(flow), given=opened.given, extra_tools=names))
    draft: dict[str, Any] = {"set": portable(opened.given)} if opened.given else {}
    with suppress(UsageError):
        if (fixture := documents.load(file, Script).workspace) is not None:
            draft["workspace"] = fixture
    if opened.settings.mode is not None:
        draft["mode"] = opened.settings.mode
    draft |= portable(transcript(LedgerReader(folder)))
    with scratch_folder() as scratch:
        (trial := scratch / file.name).write_text(as_yaml(draft), encoding="utf-8")
        try:
            replayed = await replay(flow, documents.load(trial, Script), file, scratch, tools)
        except FlowTestFailed as failed:
            raise UsageError(f"run {folder.id} is not of this flow: {failed.problems[0]}") from None
        draft["expect"], left_out = _expect(history, folder, result, replayed, portable)
    text = f"# Recorded from a run of {history.created.flow}.\n{as_yaml(draft)}"
    return Recording(file, _write(file, text.encode()), left_out)


def _replayable(result: RunResult) -> RunResult:
    is_halted = result.error is not None and result.error.kind in get_args(HaltKind)
    if is_halted or result.status not in ("completed", "failed", "waiting"):
        state = "halted" if is_halted else result.status
        raise UsageError(f"run {result.run_id} is {state}; record it once it has finished")
    return result


def _portable(history: History, flow: Flow) -> Callable[[Any], Any]:
    """Rewrites what would tie a value to the place and the id of the real run."""
    created = history.created
    swaps = {
        created.flow_dir: Path(os.path.relpath(flow.folder, workspace_of(flow))).as_posix(),
        history.opened.settings.workspace: ".",
    }
    if len(created.run_id) >= _DISTINCT_ID and not created.run_id.isalpha():
        swaps[created.run_id] = RUN_ID
    longest_first = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
    pattern = re.compile(rf"(?:(?<![\w.])|(?=\w))(?:{longest_first})(?![\w-])")

    def portable(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: swaps[match[0]], value)
        if isinstance(value, Mapping):
            return {key: portable(part) for key, part in value.items()}
        return list(map(portable, value)) if isinstance(value, (list, tuple)) else value

    return portable


def _expect(
    history: History,
    folder: RunFolder,
    result: RunResult,
    replayed: Replay,
    portable: Callable[[Any], Any],
) -> tuple[dict[str, Any], list[str]]:
    expect: dict[str, Any] = {"status": result.status}
    if result.error is not None:
        expect["error"] = {"kind": result.error.kind, "step": result.error.step}
    left_out = []
    for section, values, again in (
        ("shared", _written(history), replayed.result.shared),
        ("outputs", result.outputs, replayed.result.outputs),
    ):
        for name, value in portable(values).items():
            if any(value_differences(section, {name: value}, again)):
                left_out.append(f"{section}.{name}")
            elif len(repr(value)) <= _LONGEST_VALUE:
                expect.setdefault(section, {})[name] = value
    for name, line in portable(list(_last_lines(history, folder))):
        pattern = re.escape(line).replace("\\ ", " ")
        if file_difference(replayed.workspace / name, pattern):
            left_out.append(f"files.{name}")
        else:
            expect.setdefault("files", {})[name] = pattern
    return expect, left_out


def _written(history: History) -> dict[str, Any]:
    """The names that steps wrote, and how often each loop ran."""
    root = history.steps[paths.ROOT].finished
    written = dict(root.writes) if root else {}
    metrics = history.latest_runs(root) if root else {}
    loops = {
        step_id: {"iterations": record.metrics["iterations"]}
        for step_id, record in metrics.items()
        if "iterations" in record.metrics and record.metrics.get("exit_reason") != "timeout"
    }
    return written | {"step_metrics": loops} if loops else written


def _last_lines(history: History, folder: RunFolder) -> Iterator[tuple[str, str]]:
    """What to expect of each text file that the run wrote. "" expects only that it exists."""
    try:
        masker = rebuilt_masker(history.opened, folder, ())
    except UsageError:  # a secret's value is not known here, so any line could contain it
        masker = None
    for name in history.ended.files[:_MOST_FILES] if history.ended else ():
        with suppress(OSError):
            line = _last_line(Path(history.opened.settings.workspace, name), masker)
            yield Path(name).as_posix(), line


def _last_line(path: Path, masker: Masker | None) -> str:
    """Scripts get committed, so a line with a secret in it is left out."""
    with path.open("rb") as file:
        if masker is None:
            return ""
        masker.read(str(path))
        file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_VALUE - masker.longest, 0))
        text = masker.text(file.read().decode("utf-8-sig", errors="replace"))
    line = (text.strip().splitlines() or [""])[-1].strip()
    return line[-80:] if line[-80:].isprintable() and not MASK.search(line) else ""


def _write(file: Path, content: bytes) -> Path | None:
    backup = None
    try:
        if file.exists() and file.read_bytes() != content:
            names = (file.with_name(f"{file.name}.{number}.bak") for number in count(1))
            backup = file.rename(next(name for name in names if not os.path.lexists(name)))
        file.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
    return backup
