"""Where an agent's commands may write under `sandbox: {mode: writes}`."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from saage.workspace.walk import is_venv, repository_top

# CUDA does not start unless it can name its threads, under /proc. /var/folders is macOS's temp.
_SYSTEM = ("/dev", "/dev/shm", "/proc", "/tmp", "/var/tmp", "/var/folders", "/run/lock")
_PLACE_VARIABLES = "TMPDIR TMP TEMP XDG_RUNTIME_DIR VIRTUAL_ENV CONDA_PREFIX"
_CACHE_VARIABLES = re.compile(
    r"\w*CACHE(_?DIR|_HOME|_PATH|_FOLDER)?"
    r"|(CARGO|RUSTUP|GRADLE_USER|PNPM|HF|TORCH|TRITON|KERAS)_HOME|SCIKIT_LEARN_DATA|NUGET_PACKAGES"
    r"|(CARGO_TARGET|TORCH_EXTENSIONS|UV_PYTHON_INSTALL|TFDS_DATA|WANDB|WANDB_DATA|DENO)_DIR"
    r"|MPLCONFIGDIR|UV_PROJECT_ENVIRONMENT",
    re.IGNORECASE,
)
# These may hold a list. The cache is at this path under the first entry.
_LIST_VARIABLES = {"GOPATH": "pkg", "NLTK_DATA": "", "CONDA_PKGS_DIRS": ""}
# Caches in the home folder, by the program that uses them.
_CACHES = {
    "npm": ".npm",
    "yarn": ".yarn",
    "pnpm": ".local/share/pnpm .local/state/pnpm",
    "bun": ".bun/install",
    "cargo": ".cargo",
    "rustup": ".rustup",
    "go": "go/pkg",
    "gradle": ".gradle",
    "mvn": ".m2",
    "sbt": ".sbt .ivy2",
    "dotnet": ".dotnet .nuget .local/share/NuGet",
    "bundle": ".bundle/cache",
    "mix": ".hex .mix",
    "cabal": ".cabal",
    "stack": ".stack",
    "dart": ".pub-cache",
    "julia": ".julia",
    "docker": ".docker/buildx",
    "uv": ".local/share/uv/python",
    "pipenv": ".local/share/virtualenvs",
    "hatch": ".local/share/hatch",
    "conda": ".conda/pkgs",
    "nvidia-smi": ".nv .triton",
    "wandb": ".local/share/wandb",
    "jupyter": ".ipython .local/share/jupyter/runtime",
}
_OTHER_CACHES = (
    ".ccache .cupy .keras .matplotlib .config/matplotlib nltk_data scikit_learn_data"
    " tensorflow_datasets Library/Caches Library/pnpm Library/Developer/Xcode/DerivedData"
)


def needed(environment: Mapping[str, str]) -> Iterator[Path]:
    """The caches that this machine's programs will use, whether or not they exist yet."""
    home = Path.home()
    yield home / ".cache"
    yield from (path for path in _moved_caches(environment) if not path.suffix)  # not a file
    for program, folders in _CACHES.items():
        if shutil.which(program, path=environment.get("PATH", "")):
            yield from (home / folder for folder in folders.split())


def possible(workspace: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """The paths that are writable if they exist."""
    home = Path.home()
    yield from (workspace, *_git_folders(workspace), *map(Path, _SYSTEM))
    yield from _full_paths(environment.get(name, "") for name in _PLACE_VARIABLES.split())
    yield from _moved_caches(environment)
    yield from (home / name for name in " ".join((*_CACHES.values(), _OTHER_CACHES)).split())
    for name, way in (("CONDA_EXE", "../../pkgs"), ("MAMBA_ROOT_PREFIX", "pkgs")):
        if value := environment.get(name):
            yield Path(os.path.normpath(Path(value, way)))
    # A container's environment is often on PATH without having been activated.
    python = shutil.which("python", path=environment.get("PATH", ""))
    if python and is_venv(top := os.path.dirname(os.path.dirname(python))):
        yield Path(top)
    with suppress(OSError):  # a large cache is often a link to another disk
        caches = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
        yield from (link for link in caches.iterdir() if link.is_symlink() and link.is_dir())


def _moved_caches(environment: Mapping[str, str]) -> Iterator[Path]:
    for name, value in environment.items():
        if name in _LIST_VARIABLES:
            firsts = _full_paths(re.split("[:,]", value)[:1])
            yield from (first / _LIST_VARIABLES[name] for first in firsts)
        elif _CACHE_VARIABLES.fullmatch(name):
            yield from _full_paths([value])


def _full_paths(values: Iterable[str]) -> Iterator[Path]:
    return map(Path, filter(os.path.isabs, map(os.path.expanduser, values)))


def _git_folders(workspace: Path) -> Iterator[Path]:
    """The repository's own folder, and the one that a linked worktree shares with the others."""
    own = (repository_top(workspace) or workspace) / ".git"
    with suppress(OSError):
        if own.is_file():
            own = own.parent / os.fsdecode(own.read_bytes()).removeprefix("gitdir:").strip()
        if (own / "HEAD").exists():
            yield own
            yield own / os.fsdecode((own / "commondir").read_bytes()).strip()
