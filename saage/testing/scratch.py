"""A copy of a flow and its workspace, for a test to change as it likes."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from msgspec import structs

from saage.config import saage_home
from saage.errors import UsageError
from saage.spec import catalog, knobs
from saage.spec.flow import Flow
from saage.workspace.git import Git, UserGit
from saage.workspace.walk import walk

MOST_FILES = 50_000
MOST_BYTES = 1024**3


@dataclass(frozen=True)
class Copy:
    flow: Flow
    workspace: Path
    venv: Path


def copy_flow(flow: Flow, into: Path, fixture: Path | None) -> Copy:
    """The copies keep the originals' layout, so relative paths between them still work."""
    workspace = workspace_of(flow)
    folders = {each.folder for each in flow.with_subflows()}
    paths = _PathMap({workspace, *folders}, into)
    copied = paths.of(workspace)
    is_own = workspace.is_relative_to(flow.folder)  # then it comes along, unless it is ignored
    if fixture is not None:
        copy_tree(fixture, copied)
    for folder in sorted(folders if is_own or fixture else {workspace, *folders}):
        if folder.is_dir():
            copy_tree(folder, paths.of(folder), workspace if fixture else None)
    copied.mkdir(parents=True, exist_ok=True)
    if workspace in folders or not is_own or fixture or any(copied.iterdir()):
        _clone_history(fixture or workspace, copied)
    if flow.commits and not (copied / ".git").exists():
        _start_history(into)
    name = os.path.expanduser(flow.spec.venv)
    venv, copied_venv = (Path(os.path.abspath(base / name)) for base in (workspace, copied))
    if venv.is_dir() and copied_venv.is_relative_to(into):
        _link_contents(venv, copied_venv)
    return Copy(paths.flow(flow), copied, venv if venv.is_dir() else copied_venv)


def workspace_of(flow: Flow) -> Path:
    written = knobs.workspace(flow, {})
    if catalog.origin(flow.folder) == "project" and not flow.is_workflow_md:
        return catalog.project_workspace(flow.folder, written).resolve()
    return (flow.folder / written).resolve()  # it belongs to no project that a test could copy


def copy_tree(source: Path, target: Path, leave_out: Path | None = None) -> None:
    """Copy the files that git does not ignore. No link in the copy points outside it."""
    try:
        entries = _entries(source, leave_out or saage_home())
        target.mkdir(parents=True, exist_ok=True)
        for name, entry in entries:
            if not os.path.lexists(target / name):
                _copy_entry(entry, source, target, target / name)
    except OSError as error:
        raise UsageError(f"cannot copy {source}: {error}") from None


class _PathMap:
    """Maps each original path to its place in the copy."""

    def __init__(self, roots: set[Path], into: Path) -> None:
        self._roots, self._into = roots, into
        levels = zip(*(root.parent.parts for root in roots), strict=False)
        self._shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels))) or 1
        self._flows: dict[int, Flow] = {}

    def of(self, path: Path) -> Path:
        if any(map(path.is_relative_to, self._roots)):
            return self._into.joinpath(*path.parts[self._shared :])
        return path

    def flow(self, flow: Flow) -> Flow:
        if id(flow) not in self._flows:
            # A secret that is not exported is left out, so that a test needs no saved credentials.
            secrets = tuple(filter(os.environ.get, flow.spec.secrets))
            self._flows[id(flow)] = structs.replace(
                flow,
                folder=self.of(flow.folder),
                path=flow.path and self.of(flow.path),
                spec=structs.replace(flow.spec, secrets=secrets),
                skills={
                    k: structs.replace(s, file=self._copied(s.file), folder=self._copied(s.folder))
                    for k, s in flow.skills.items()
                },
                subflows={name: self.flow(subflow) for name, subflow in flow.subflows.items()},
                files={self._copied(path): content for path, content in flow.files.items()},
            )
        return self._flows[id(flow)]

    def _copied(self, path: Path) -> Path:
        return copy if (copy := self.of(path)).exists() else path


def _entries(source: Path, leave_out: Path) -> list[tuple[str, os.DirEntry[str]]]:
    entries, size = [], 0
    for name, entry in walk(source, source, leave_out):
        entries.append((name, entry))
        size += entry.stat().st_size if entry.is_file() else 0
        if len(entries) > MOST_FILES or size > MOST_BYTES:
            raise UsageError(
                f"{source} is over the limit of {MOST_FILES:,} files or 1 GiB for a copy. "
                "List what is not needed in a .gitignore, or give the script a small `workspace:`."
            )
    return entries


def _copy_entry(entry: os.DirEntry[str], source: Path, target: Path, copy: Path) -> None:
    if entry.is_symlink() and (real := Path(os.path.realpath(entry))).is_relative_to(source):
        inside = os.path.relpath(target / real.relative_to(source), copy.parent)
        copy.symlink_to(inside, target_is_directory=entry.is_dir())
    elif entry.is_file():
        shutil.copy2(entry, copy)
        copy.chmod(entry.stat().st_mode | stat.S_IWUSR)  # the test may write to it
    elif entry.is_dir(follow_symlinks=False):
        copy.mkdir()


def _clone_history(repository: Path, copy: Path) -> None:
    """The copy borrows the repository's objects, and has no remote that a push could reach."""
    if not (repository / ".git").exists() or not shutil.which("git"):
        return
    git = UserGit(copy, unset=r"GIT_\w*")
    git.attempt("clone", "--mirror", "--shared", repository, ".git")
    if (copy / ".git").is_dir():
        git.attempt("--git-dir=.git", "config", "--remove-section", "remote.origin")
        git.attempt("--git-dir=.git", "config", "core.bare", "false")
        git.attempt("--git-dir=.git", "read-tree", "HEAD")


def _start_history(folder: Path) -> None:
    """For a `commit` step. It is above the workspace, whose flow may yet make one of its own."""
    git = Git(folder).on(folder, folder / ".git")
    git("init", "--quiet", "--template=")
    git("add", "--all")
    git("commit", "--quiet", "--allow-empty", "--message=The files as the test found them")


def _link_contents(venv: Path, copy: Path) -> None:
    """For commands that name the venv by its path. Windows may refuse links; PATH still has it."""
    with suppress(OSError):
        copy.mkdir(parents=True, exist_ok=True)
        for part in venv.iterdir():
            (copy / part.name).symlink_to(part, target_is_directory=part.is_dir())
