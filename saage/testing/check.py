"""Runs a flow from its script in a scratch copy, and checks what the script expects."""

from __future__ import annotations

import math
import os
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from saage import documents
from saage.api.arguments import checked
from saage.engine.open_run import started
from saage.engine.options import Place, Start
from saage.engine.run_context import Hooks
from saage.engine.run_to_end import drive
from saage.errors import UsageError
from saage.files import remove
from saage.runs.result import RunResult
from saage.spec import catalog
from saage.spec.loader import load_flow
from saage.spec.script_yaml import SCRIPT_FILE, Script
from saage.testing.expect import differences
from saage.testing.scratch import copy_flow
from saage.testing.scripted_roles import Cast

RUN_ID = "test"  # fixed, so that a script can expect a file that is named after the run
Tools = Sequence[Callable[..., Any]]


class FlowTestFailed(AssertionError):
    def __init__(self, script: Path, problems: Sequence[str], scratch: Path | None = None) -> None:
        lines = [textwrap.indent(problem, "    ")[2:] for problem in problems]
        if scratch is not None:
            lines.append(f"  The files and the run are kept in {scratch}")
        super().__init__("\n".join([f"the run does not match {script}:", *lines]))
        self.problems, self.scratch = tuple(problems), scratch


class Replay(NamedTuple):
    result: RunResult
    workspace: Path
    unused: list[str]


@checked
async def check_flow_async(
    flow: str | os.PathLike[str], *, script: Place = None, tools: Tools = ()
) -> RunResult:
    """Test a flow (a file, a folder or a name) against its script.yaml, or against `script`.

    Raises `FlowTestFailed`, an `AssertionError`, or `UsageError` for a bad flow or script.
    """
    __tracebackhide__ = True
    file = script_file(flow, script)
    if script is None and not documents.is_there(file):
        load_flow(os.fspath(flow))  # its own problems come first
        raise UsageError(f"there is no {file}; write one, or make one from a run with --record RUN")
    written = documents.load(file, Script)
    with scratch_folder() as scratch:
        replayed = await replay(flow, written, file, scratch, tools)
        problems = [*differences(written.expect, replayed.result, replayed.workspace)]
        if not (problems and problems[0].startswith("status:")):
            problems += replayed.unused
        if problems:
            raise FlowTestFailed(file, problems, scratch)
        return replayed.result.plain(most_bytes=math.inf)  # its run goes with the folder


def script_file(flow: str | os.PathLike[str], script: Place) -> Path:
    if script is None:
        return catalog.locate(os.fspath(flow)).parent / SCRIPT_FILE
    return Path(os.path.expanduser(script))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Removed afterwards, unless a failed test points to it."""
    folder, is_kept = Path(tempfile.mkdtemp(prefix="saage-test-")).resolve(), False
    try:
        yield folder
    except FlowTestFailed as failed:
        is_kept = failed.scratch == folder
        raise
    finally:
        if not is_kept:
            remove(folder)


async def replay(
    source: str | os.PathLike[str], script: Script, file: Path, scratch: Path, tools: Tools = ()
) -> Replay:
    cast = Cast(script, file)
    hooks = Hooks(provider=cast, person=cast, tools=tools, is_test=True)
    flow = load_flow(os.fspath(source), given=script.set, extra_tools=hooks.tool_names)
    if misnamed := list(cast.misnamed(flow)):
        raise FlowTestFailed(file, misnamed)
    copy = copy_flow(flow, scratch / "files", _fixture(script, file))
    start = Start(
        copy.flow,
        knobs=script.set,
        workspace=copy.workspace,
        venv=copy.venv,
        mode=script.mode,
        run_id=RUN_ID,
        runs=scratch / "runs",
    )
    async with started(start, hooks) as run:
        result = await drive(run)
    return Replay(result, copy.workspace, list(cast.unused()))


def _fixture(script: Script, file: Path) -> Path | None:
    if script.workspace is None:
        return None
    folder = (file.parent / os.path.expanduser(script.workspace)).resolve()
    if not folder.is_dir():
        raise UsageError(f"{file}: `workspace` names {folder}, which is not a folder")
    return folder
