"""Where flows are found: by path, or by name in the project's, the user's and built-in places."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from saage.config import saage_home
from saage.errors import UsageError, did_you_mean
from saage.files import current_folder

WORKFLOW_FILE = "WORKFLOW.md"
CHAT = "chat"  # the built-in flow that is a conversation
FLOW_FILES = ("flow.yaml", "flow.yml", WORKFLOW_FILE)
_WORKFLOWS = Path(".agents/workflows")
PROJECT_PLACES = (Path("flows"), _WORKFLOWS)


def find(name: str) -> Path:
    """The flow file of the first flow called `name`."""
    if is_name(name):
        for place in places():
            if file := named_in(place, name):
                return file
    hint = did_you_mean(name[:100], names())
    raise UsageError(f"no flow file, folder or name {name!r}{hint}")


def locate(source: str | Path, start: Path = Path()) -> Path:
    """The flow file for a file, a folder (both relative to `start`) or a name."""
    path = start / os.path.expanduser(source)
    if os.path.isfile(path):
        return path
    if file := flow_file(path):
        return file
    try:
        return find(str(source))
    except UsageError:
        if os.path.isdir(path):
            raise UsageError(f"{path} has no flow.yaml or {WORKFLOW_FILE}") from None
        raise


def origin(flow_folder: Path) -> Literal["project", "user", "built-in"]:
    """Decided by where the flow is, not by whether it was given by name or by path."""
    folder = flow_folder.resolve()
    if is_built_in(folder):
        # In a checkout of saage they are ./flows, like any project's.
        here, place = Path.cwd(), _built_in_place()
        return "project" if here == place.parent or here.is_relative_to(place) else "built-in"
    return "user" if any(_contains(place, folder) for place in _user_places()) else "project"


def project_workspace(flow_folder: Path, written: str) -> Path:
    """Where a project's flow works, given its `workspace`, which is `.` if it has none."""
    folder = flow_folder.resolve()
    # The project may be above the flow, or above the current folder with a link to the flow.
    here = Path(current_folder() or folder.parent)
    projects = {here, *here.parents, *folder.parents}
    if Path(written) == Path() and any(_contains(one / _WORKFLOWS, folder) for one in projects):
        return Path()
    return flow_folder / written


def _contains(place: Path, folder: Path) -> bool:
    entries = (place / entry for entry in list_folder(place))
    linked = (os.path.realpath(entry) for entry in entries if os.path.islink(entry))
    return folder.is_relative_to(os.path.realpath(place)) or str(folder) in linked


def is_built_in(flow_folder: Path) -> bool:
    return flow_folder.resolve().is_relative_to(_built_in_place())


def is_checkout() -> bool:
    """Whether saage runs from its source, where the built-in flows may be edited."""
    return _built_in_place().name == "flows"


def install_place() -> Path:
    return saage_home() / "flows"


def flows_in(folders: Iterable[Path] | None = None) -> dict[str, Path]:
    """The flow files by name, one level deep. An earlier folder wins."""
    found: dict[str, Path] = {}
    for place in places() if folders is None else folders:
        for entry in list_folder(place):
            name = entry.removesuffix(".yaml").removesuffix(".yml")
            if is_name(name) and (file := named_in(place, name)):
                found.setdefault(name, file)
    return dict(sorted(found.items()))


def names() -> list[str]:
    return list(flows_in())


def places() -> list[Path]:
    """In the order that they are searched."""
    return [*PROJECT_PLACES, *_user_places(), _built_in_place()]


def list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _user_places() -> list[Path]:
    return [install_place(), Path.home() / _WORKFLOWS]


def _built_in_place() -> Path:
    package = Path(__file__).resolve().parent.parent
    in_wheel = package / "builtin_flows"
    return (in_wheel if in_wheel.is_dir() else package.parent / "flows").resolve()


def is_name(text: str) -> bool:
    return text not in ("", "..") and Path(text).name == text


def flow_file(folder: Path) -> Path | None:
    return next((folder / name for name in FLOW_FILES if os.path.isfile(folder / name)), None)


def named_in(place: Path, name: str) -> Path | None:
    files = (place / f"{name}{suffix}" for suffix in (".yaml", ".yml"))
    return flow_file(place / name) or next(filter(os.path.isfile, files), None)
