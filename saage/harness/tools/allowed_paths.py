"""Which paths the file tools may read and write."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from saage.config import saage_home
from saage.errors import did_you_mean
from saage.harness.tools.base import ToolContext, ToolError, Workbench
from saage.workspace.protect import matches

_MOST_NEIGHBOURS = 2000  # names compared for a did-you-mean
_KEPT_RESULT = re.compile(r"[/\\]logs[/\\](result-[0-9a-f]{24}\.txt)\Z")
# Python's packages and standard library, Node's packages, and Rust's standard library.
_LIBRARY_FOLDER = re.compile(
    r".*/(site-packages|dist-packages|lib(64)?/(python|pypy)3(\.\d+t?)?|Python3\d+/Lib"
    r"|node_modules|lib/rustlib/src)/",
    re.DOTALL,
)


def readable(bench: Workbench, path: str) -> Path:
    """The real path of `path`, which need not exist."""
    return _confined(_real(bench, path), path, (bench.workspace, *bench.readable, *bench.outputs))


def readable_by_tool(ctx: ToolContext, path: str) -> Path:
    """Like `readable`, but also allows installed libraries and the full text of a cut result."""
    bench, logs = ctx.bench, ctx.effects.recorder.logs
    # Found by name, since a fork or a handoff moves it from the path that the model has.
    if (kept := _KEPT_RESULT.search(path)) and (logs / kept[1]).is_file():
        return _confined(Path(os.path.realpath(logs / kept[1])), path, (logs.resolve(),))
    try:
        return readable(bench, path)
    except ToolError as error:
        real = _real(bench, path)
        if real.is_relative_to(bench.workspace):
            raise
        if not _is_library(bench, real):
            raise ToolError(f"{error}{_library_hint(bench)}") from None
        return real


def in_workspace(bench: Workbench, path: str) -> Path:
    """The real path of the entry itself: if it is a link, the link is not followed."""
    folder, name = os.path.split(path.rstrip("/") or path)
    entry = _real(bench, path) if name in ("", ".", "..") else _real(bench, folder) / _valid(name)
    return _confined(entry, path, (bench.workspace,))


def writable(bench: Workbench, path: str, *, follow: bool = True) -> Path:
    """The real path to change. With `follow`, that of a link's target."""
    real = _real(bench, path)
    if bench.access.level(real) == "read":
        raise ToolError(
            f"{path} is linked, and so is read-only in a climb. Commands can change only what the"
            " flow lists under the climb's `writable`"
        )
    target = _confined(real, path, (bench.workspace,)) if follow else in_workspace(bench, path)
    if any(_within(file, real) for file in bench.definition) and not target.is_dir():
        raise ToolError(f"{path} is part of the flow's definition, which a run may not change")
    # A link must not be a way around a rule, so check its name and its target's.
    for name in {target, Path(os.path.normpath(bench.workspace / path))}:
        if name.is_relative_to(bench.workspace):
            _check_name(bench, name.relative_to(bench.workspace), path)
    return target


def hidden_folder(root: Path) -> Path | None:
    """saage's own home, if it is inside `root`."""
    home = Path(os.path.realpath(saage_home()))
    return home if _within(home, root) else None


def is_hidden(bench: Workbench, real: str | Path) -> bool:
    return any(_within(real, hidden) for hidden in bench.access.paths("hide"))


def regular_file(real: Path, path: str) -> os.stat_result:
    """Checked before any open, since opening a FIFO or a device can block."""
    try:
        status = real.stat()
    except FileNotFoundError:
        raise missing(real, path) from None
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f"{path} is a folder; use list_files to see what is in it")
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{path} is not a regular file")
    return status


def missing(real: Path, path: str) -> ToolError:
    names = os.listdir(real.parent)[:_MOST_NEIGHBOURS] if real.parent.is_dir() else []
    return ToolError(f"{path} does not exist{did_you_mean(real.name, names)}")


@contextmanager
def reporting_errors(path: str) -> Iterator[None]:
    """Report OS errors with the path that the model gave, not a real or temporary one."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror or error}") from None


def _valid(path: str) -> str:
    try:
        if b"\0" not in os.fsencode(path):
            return path
    except UnicodeError:
        pass
    raise ToolError(f"{path!r} is not a valid path")


def _real(bench: Workbench, path: str) -> Path:
    if path == "~" or path.startswith("~/"):
        path = os.path.expanduser(_valid(path))
    real = os.path.realpath(bench.workspace / _valid(path))
    # After a loop of links, realpath drops `..` unresolved, and can return a path through a link.
    if os.path.realpath(real) != real:
        raise ToolError(f"{path} leads through a loop of links")
    if is_hidden(bench, real):
        raise ToolError(f"{path} is hidden: only the climb's holdout may read it")
    return Path(real)


def _confined(real: Path, path: str, roots: tuple[Path, ...]) -> Path:
    inside = [root for root in roots if real.is_relative_to(root)]
    if not inside:
        raise ToolError(f"{path} is outside the workspace, {roots[0]}")
    if all((home := hidden_folder(root)) and _within(real, home) for root in inside):
        raise ToolError(f"{path} belongs to saage itself, and is not part of the workspace")
    return real


def _check_name(bench: Workbench, relative: Path, path: str) -> None:
    # Windows ignores trailing dots and spaces, and has stream names and short names.
    names = {part.casefold().partition(":")[0].rstrip(". ") for part in relative.parts}
    if names & {".git", "git~1"}:
        raise ToolError(f"{path} is under .git, which file tools never change; use the git tools")
    if bench.protect and matches(bench.protect, relative.as_posix()):
        raise ToolError(f"{path} is protected: this step must do its task without changing it")


def _within(path: str | Path, folder: Path) -> bool:
    """For refusals, so it ignores case, as some file systems do."""
    return os.path.join(path, "").casefold().startswith(os.path.join(folder, "").casefold())


def _is_library(bench: Workbench, real: Path) -> bool:
    """Whether it belongs to an installed library. Dot files do not: they may hold secrets."""
    named = _LIBRARY_FOLDER.match(real.as_posix() + "/")
    roots = [Path(named[0])] if named else _library_roots(bench)
    return any(
        real.is_relative_to(root) and not is_dot_path(real.relative_to(root).as_posix())
        for root in roots
    )


def is_dot_path(relative: str) -> bool:
    return relative != "." and "/." in f"/{relative}"


def _library_hint(bench: Workbench) -> str:
    """Where the active environment's packages are, which a model could only guess."""
    variables = {**bench.environment, **bench.variables()}
    top = variables.get("VIRTUAL_ENV") or variables.get("CONDA_PREFIX")
    found = sorted(Path(top).glob("lib/*/site-packages")) if top else []
    return f". Installed libraries can be read, such as {found[-1]}" if found else ""


def _library_roots(bench: Workbench) -> Iterator[Path]:
    variables = bench.environment
    cargo = _folder(variables, "CARGO_HOME", ".cargo")
    yield from (cargo / "registry/src", cargo / "git/checkouts")
    modules = _folder(variables, "GOPATH", "go") / "pkg/mod"
    if variables.get("GOMODCACHE"):
        modules = _folder(variables, "GOMODCACHE", "")
    yield from modules.glob("*.*")  # hosts; `cache` beside them holds git's settings
    if go := shutil.which("go", path=variables.get("PATH", "")):
        source = Path(os.path.realpath(go)).parent.parent / "src"
        yield from [source] if (source / "runtime").is_dir() else []
    yield from _linked_packages(bench.workspace)


def _folder(variables: Mapping[str, str], name: str, usual: str) -> Path:
    first = variables.get(name, "").partition(os.pathsep)[0]
    return Path(os.path.realpath(first or Path.home() / usual))


def _linked_packages(workspace: Path) -> Iterator[Path]:
    """Packages linked into node_modules, as by `npm link` or in a monorepo."""
    home = Path(os.path.realpath(Path.home()))
    for folder in (workspace, *workspace.parents):
        modules = folder / "node_modules"
        for link in filter(Path.is_symlink, (*modules.glob("*"), *modules.glob("@*/*"))):
            package = Path(os.path.realpath(link))
            if (package / "package.json").is_file() and not home.is_relative_to(package):
                yield package
