"""Starts a new flow as a copy of another."""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path

from saage.documents.text import decode
from saage.errors import UsageError
from saage.files import remove
from saage.spec import catalog
from saage.spec.flow import Flow
from saage.spec.loader import load_flow
from saage.spec.schema import flow_schema
from saage.testing.scratch import copy_tree, workspace_of

SCHEMA_FILE = "flow.schema.json"
STARTER = Path(__file__).with_name("starter")
_SCHEMA_LINE = re.compile(r"^#\s*yaml-language-server:.*\n", re.MULTILINE)


def new_flow(folder: Path, source: str | None = None) -> list[str]:
    """Make `folder`, which must be missing or empty. Returns what the copy has yet to be given."""
    flow = load_flow(STARTER if source is None else source)
    if os.path.lexists(folder) and (not folder.is_dir() or catalog.list_folder(folder)):
        raise UsageError(f"{folder} exists already; choose another name")
    was_there = folder.is_dir()
    try:
        _copy(flow, folder)
    except (OSError, UsageError) as error:
        if not was_there:
            remove(folder)
        raise UsageError(f"cannot make {folder}: {getattr(error, 'strerror', error)}") from None
    try:
        load_flow(folder)
    except UsageError as error:  # a path that led out of the flow's folder
        return str(error).splitlines()
    return []


def _copy(flow: Flow, folder: Path) -> None:
    assert flow.path is not None
    work = flow.folder / "work"
    is_scratch = workspace_of(flow).is_relative_to(work)
    if flow.path.name in catalog.FLOW_FILES:
        copy_tree(flow.folder, folder, work if is_scratch else None)
    else:  # a lone file, whose neighbours are other flows
        _copy_definition(flow, folder)
    if flow.is_workflow_md:
        return
    (folder / flow.path.name).unlink(missing_ok=True)
    text = decode(flow.files[flow.path], str(flow.path))
    header = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
    (folder / "flow.yaml").write_text(header + _SCHEMA_LINE.sub("", text), encoding="utf-8")
    (folder / SCHEMA_FILE).write_text(json.dumps(flow_schema(), indent=2) + "\n", encoding="utf-8")
    if is_scratch and not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("/work/\n", encoding="utf-8")


def _copy_definition(flow: Flow, folder: Path) -> None:
    for skill in flow.skills.values():
        if flow.folder in skill.folder.parents:
            copy_tree(skill.folder, folder / skill.folder.relative_to(flow.folder))
    for file in flow.files:
        if file.is_relative_to(flow.folder):
            copy = folder / file.relative_to(flow.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
