"""Installs a flow among the user's own, and removes one."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from saage.api import download
from saage.api.flow_permissions import visible
from saage.documents.parse_context import ParseContext
from saage.documents.text import decode, read_bytes
from saage.errors import UsageError, did_you_mean
from saage.spec import catalog
from saage.spec.flow import Flow
from saage.spec.loader import Found, load_flow
from saage.spec.skills import read_frontmatter

_NAME = re.compile(r"\w([\w.-]{0,98}\w)?")


class Offer(NamedTuple):
    """A validated copy of a flow. If the user confirms, exactly this copy is installed."""

    flow: Flow
    source: str
    target: Path
    files: list[str]
    replaces: bool


def add_flow(
    source: str,
    confirm: Callable[[Offer], bool],
    *,
    name: str | None = None,
    folder: str | None = None,
    ref: str | None = None,
    force: bool = False,
) -> Path | None:
    """Install from a path, a git URL or `gh:user/repo`. Returns its folder, or None if declined."""
    with _scratch() as scratch:
        given = download.read_source(source, folder, ref)
        file, shown = _fetch(given, scratch)
        name = _own_name(file, given) if name is None else name
        if not _NAME.fullmatch(name) or name.endswith((".yaml", ".yml")):
            raise UsageError(
                f"{name!r} cannot be a flow's name; give --name one of letters, digits, _ and -"
            )
        target, earlier = catalog.install_place() / name, _entries(name)
        if earlier and not force:
            raise UsageError(f"{earlier[0]} exists already; replace it with --force, or use --name")
        staged = scratch / "new" / name
        files = _stage(file, staged, given.is_git)
        flow = _checked(staged, file, shown)
        if not confirm(Offer(flow, shown, target, files, bool(earlier))):
            return None
        _swap_in(staged, target, _entries(name) if force else [], scratch)
    return target


def installed_entry(name: str) -> Path:
    """What `remove_flow` would delete."""
    place = catalog.install_place()
    if catalog.is_name(name) and (file := catalog.named_in(place, name)):
        return file if file.parent == place else file.parent
    if elsewhere := catalog.flows_in().get(name):
        raise UsageError(f"{name} is at {elsewhere}; only the flows in {place} can be removed")
    hint = did_you_mean(name[:100], catalog.flows_in([place]))
    raise UsageError(f"no flow named {name!r} is installed in {place}{hint}")


def remove_flow(name: str) -> Path:
    """If the entry is a link, its target is left alone."""
    entry = installed_entry(name)
    with _scratch() as scratch:
        entry.rename(scratch / "old")
    return entry


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder beside the installed flows, so that one rename moves a whole flow in or out."""
    place = catalog.install_place()
    try:
        place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        place.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".staging-", dir=place, ignore_cleanup_errors=True
        ) as folder:
            yield Path(folder).resolve()
    except (UsageError, OSError) as error:  # the message may quote untrusted text
        raise UsageError("\n".join(map(visible, str(error).split("\n")))) from None


def _fetch(source: download.Source, scratch: Path) -> tuple[Path, str]:
    """The flow file, and what to call its folder in messages."""
    top, shown = Path(source.place).resolve(), source.shown.rstrip("/")
    if source.is_git:
        top, commit = download.check_out(source, scratch)
        shown += f"@{commit}"
    path = Path(os.path.realpath(top / source.folder))
    if not path.is_relative_to(top):
        raise UsageError(f"{source.folder} leads outside {shown}")
    shown += f"/{source.folder.strip('/')}" if source.folder else ""
    if path.is_file():
        return path, os.path.dirname(shown) or "."
    if file := catalog.flow_file(path):
        return file, shown
    inner = catalog.flows_in([path, *(path / place for place in catalog.PROJECT_PLACES)])
    folders = [each.parent if each.name in catalog.FLOW_FILES else each for each in inner.values()]
    # A YAML file at the top is most often some other program's.
    folders = [each for each in folders if each.is_dir() or each.parent != path]
    choices = ", ".join(each.relative_to(top).as_posix() for each in folders[:30])
    hint = f"; choose one of its flows with --folder: {choices}" if choices else ""
    raise UsageError(f"{shown} has no flow.yaml or {catalog.WORKFLOW_FILE}{hint}")


def _own_name(file: Path, source: download.Source) -> str:
    if file.name not in catalog.FLOW_FILES:
        return file.stem
    if file.name == catalog.WORKFLOW_FILE and not file.is_symlink():
        try:
            front, _ = read_frontmatter(decode(read_bytes(file), ""), ParseContext(""))
        except UsageError:
            pass  # validation will say what is wrong, and where
        else:
            if name := front.at("name").text:
                return name
    if source.is_git and file.parent.parent.parent == catalog.install_place().resolve():
        return re.split(r"[/:\\]", re.sub(r"/*(\.git)?/*$", "", source.place))[-1]
    return file.parent.name


def _entries(name: str) -> list[Path]:
    """The installed files and folders that have this name."""
    paths = (catalog.install_place() / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml"))
    return list(filter(os.path.lexists, paths))


def _stage(file: Path, staged: Path, committed: bool) -> list[str]:
    staged.parent.mkdir()
    if file.name in catalog.FLOW_FILES:
        return download.copy_files(file.parent, staged, committed=committed)
    staged.mkdir()  # a single file: the files next to it are other flows
    (staged / "flow.yaml").write_bytes(read_bytes(file))
    return ["flow.yaml"]


def _checked(staged: Path, file: Path, shown: str) -> Flow:
    found: Found = {}
    try:
        flow = load_flow(staged, found=found)
    except UsageError as error:
        message = str(error)
        if file.name not in catalog.FLOW_FILES:
            message = message.replace(str(staged / "flow.yaml"), str(staged / file.name))
        raise UsageError(message.replace(str(staged), shown)) from None
    for owner, named in found.items():
        for what, path in named.items() if Path(owner).is_relative_to(staged) else ():
            kind, _, written = what.partition(" ")
            is_by_name = kind != "schema" and catalog.is_name(written)
            if not is_by_name and not Path(path).resolve().is_relative_to(staged):
                raise UsageError(f"the {kind} {written} is outside the flow's folder")
    return flow


def _swap_in(staged: Path, target: Path, earlier: list[Path], scratch: Path) -> None:
    aside = {entry: scratch / f"old-{number}" for number, entry in enumerate(earlier)}
    try:
        for entry, place in aside.items():
            entry.rename(place)
        staged.rename(target)  # fails if another flow has taken the name since
    finally:
        if staged.exists():
            for entry, place in aside.items():
                if os.path.lexists(place):
                    shutil.move(place, entry)
