"""Which files outside the workspace belong to installed libraries, and so may be read.

Each test is of the real path, so no link that an agent makes can open another folder. Hidden files
are left out, since that is where a package's folder would hold credentials.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from saage.harness.tools.base import Workbench

# Python's packages and standard library, Node's packages, and Rust's standard library.
_BY_NAME = re.compile(
    r".*/(site-packages|dist-packages|lib(64)?/(python|pypy)3(\.\d+t?)?|Python3\d+/Lib"
    r"|node_modules|lib/rustlib/src)/",
    re.DOTALL,
)


def is_library(bench: Workbench, real: Path) -> bool:
    named = _BY_NAME.match(real.as_posix() + "/")
    roots = [Path(named[0])] if named else _other_roots(bench)
    return any(
        real.is_relative_to(root) and not is_hidden(real.relative_to(root).as_posix())
        for root in roots
    )


def is_hidden(relative: str) -> bool:
    return relative != "." and "/." in f"/{relative}"


def hint(bench: Workbench) -> str:
    """Where the active environment's packages are, which a model could only guess."""
    variables = {**bench.environment, **bench.variables()}
    top = variables.get("VIRTUAL_ENV") or variables.get("CONDA_PREFIX")
    found = sorted(Path(top).glob("lib/*/site-packages")) if top else []
    return f". Installed libraries can be read, such as {found[-1]}" if found else ""


def _other_roots(bench: Workbench) -> Iterator[Path]:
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
    """As `npm link` and monorepos make them."""
    home = Path(os.path.realpath(Path.home()))
    for folder in (workspace, *workspace.parents):
        modules = folder / "node_modules"
        for link in filter(Path.is_symlink, (*modules.glob("*"), *modules.glob("@*/*"))):
            package = Path(os.path.realpath(link))
            if (package / "package.json").is_file() and not home.is_relative_to(package):
                yield package
