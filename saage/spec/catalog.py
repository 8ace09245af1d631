"""Where flows are found: by path, or by name in the project's, the user's and built-in places."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from saage.config import saage_home
from saage.errors import UsageError, did_you_mean

FLOW_FILES = ("flow.yaml", "flow.yml")


def find(name: str) -> Path:
    """The flow file of the first flow called `name`."""
    if _is_name(name):
        for place in places():
            if file := _named_in(place, name):
                return file
    hint = did_you_mean(name[:100], names())
    raise UsageError(f"no flow file, folder or name {name!r}{hint}")


def locate(source: str | Path, start: Path = Path()) -> Path:
    """The flow file that a file, a folder (both from `start`) or a name stands for."""
    path = start / os.path.expanduser(source)
    if os.path.isfile(path):
        return path
    if file := _flow_file(path):
        return file
    try:
        return find(str(source))
    except UsageError:
        if os.path.isdir(path):
            raise UsageError(f"{path} has no flow.yaml") from None
        raise


def is_installed(flow_folder: Path) -> bool:
    """Whether a flow lives in one of the user's or the built-in places, not in a project."""
    folder = flow_folder.resolve()
    return any(folder.is_relative_to(place.resolve()) for place in _installed_places())


def flows_in(folders: Iterable[Path] | None = None) -> dict[str, Path]:
    """The flow files by name, one level deep. An earlier folder wins."""
    found: dict[str, Path] = {}
    for place in places() if folders is None else folders:
        for entry in list_folder(place):
            name = entry.removesuffix(".yaml").removesuffix(".yml")
            if _is_name(name) and (file := _named_in(place, name)):
                found.setdefault(name, file)
    return dict(sorted(found.items()))


def names() -> list[str]:
    return list(flows_in())


def places() -> list[Path]:
    """In the order that they are searched."""
    return [Path("flows"), Path(".agents/workflows"), *_installed_places()]


def list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _installed_places() -> list[Path]:
    package = Path(__file__).parent.parent
    in_wheel = package / "builtin_flows"
    built_in = in_wheel if in_wheel.is_dir() else package.parent / "flows"
    return [saage_home() / "flows", Path.home() / ".agents/workflows", built_in]


def _is_name(text: str) -> bool:
    return text not in ("", "..") and Path(text).name == text


def _flow_file(folder: Path) -> Path | None:
    return next((folder / name for name in FLOW_FILES if os.path.isfile(folder / name)), None)


def _named_in(place: Path, name: str) -> Path | None:
    files = (place / f"{name}{suffix}" for suffix in (".yaml", ".yml"))
    return _flow_file(place / name) or next(filter(os.path.isfile, files), None)
