"""Packs the files for a Ray job, and unpacks the files that come back in its log."""

from __future__ import annotations

import base64
import io
import json
import os
import re
import stat
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from saage.errors import StepError
from saage.files import write_whole
from saage.shell.base import Job
from saage.shell.clusters import ray_runner
from saage.shell.clusters.ray_runner import MOST_BYTES, Rules
from saage.shell.script import Command, node_shell

RUNNER = "saage_ray_runner"


class Workspace(NamedTuple):
    package: bytes  # a zip that is the same for the same files; empty if there are none
    links: dict[str, str]  # Ray cannot unpack these


def pack_workspace(job: Job, names: Iterable[str]) -> Workspace:
    """Includes the `keep` files of earlier jobs, even if git ignores them."""
    buffer, links = io.BytesIO(), {}
    try:
        with zipfile.ZipFile(buffer, "w") as package:
            for name in sorted({*names, *ray_runner.kept_files(job.cwd, _rules(job))}):
                path = os.path.join(job.cwd, name)
                if os.path.islink(path):
                    links[name] = os.readlink(path)
                elif os.path.isdir(path):
                    _add(package, name, stat.S_IFDIR | 0o755, b"")
                elif os.path.isfile(path):
                    # A parallel step may have deleted the file.
                    with suppress(FileNotFoundError), open(path, "rb") as file:
                        facts = os.fstat(file.fileno())
                        if buffer.tell() + facts.st_size > MOST_BYTES:
                            raise StepError("job_failed", _too_large(job, name))
                        _add(package, name, facts.st_mode, file.read())
    except (OSError, UnicodeError) as error:
        raise StepError("job_failed", f"cannot send the workspace to Ray: {error}") from None
    return Workspace(buffer.getvalue() if package.filelist else b"", links)


def orders_package(name: str, job: Job, command: Command, sent: Workspace | None) -> bytes:
    """The command and its secrets go in here, since anyone who lists jobs sees their variables."""
    variables = {**command.environment, **command.variables, "SAAGE_JOB": name}
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    orders: dict[str, Any] = {
        "script": command.script,
        "shell": node_shell(),
        "variables": variables,
        "cwd": job.cwd,
        "keep": [],
        "may_skip": False,
    }
    if sent is not None:
        copy = {"has_files": bool(sent.package), "links": sent.links}
        orders |= {"cwd": None, "keep": _return_rules(job), "may_skip": not job.keep, **copy}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as package:
        _add(package, f"{RUNNER}.py", 0o644, Path(ray_runner.__file__).read_bytes())
        _add(package, ray_runner.ORDERS, 0o600, json.dumps(orders).encode())
    return buffer.getvalue()


def reported(log: str, kind: str) -> Iterator[Any]:
    return (json.loads(line[1]) for line in re.finditer(rf"^{kind}\| (.*)\n", log, re.MULTILINE))


def write_kept(log: str, job: Job) -> None:
    """Each file is replaced whole, and is on disk before the job's result is."""
    root, rules = Path(job.cwd).resolve(), _return_rules(job)
    chunks: list[str] = []
    for piece in reported(log, "keep"):  # for each file: a header, its chunks, and an empty end
        if isinstance(piece, dict):
            target, mode, chunks = root / piece["name"], piece["mode"] & 0o777, []
            folder = target.parent.resolve()
            is_inside = folder.is_relative_to(root) and ".git" not in folder.relative_to(root).parts
            if not (is_inside and ray_runner.is_kept(piece["name"], rules)) or target.is_dir():
                raise StepError("job_failed", f"sent {piece['name']}, which has no place here")
            folder.mkdir(parents=True, exist_ok=True)
        elif piece:
            chunks.append(piece)
        else:
            write_whole(target, map(base64.b64decode, chunks), mode=mode)


def _return_rules(job: Job) -> Rules:
    """With no `keep`, every file comes back, or a later step would read an outdated one."""
    return _rules(job) if job.keep else [("", True)]


def _rules(job: Job) -> Rules:
    """Gitignore-style globs as regexes, since the node may have no pathspec."""
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    globs = (re.sub(r"^(!?)\./", r"\1/", glob.strip()) for glob in job.keep)
    try:
        rules = [GitIgnoreSpecPattern.pattern_to_regex(glob) for glob in globs]
    except ValueError as error:
        raise StepError("expression", f"a `keep` glob is malformed: {error}") from None
    return [(regex, bool(wanted)) for regex, wanted in rules if isinstance(regex, str)]


def _add(package: zipfile.ZipFile, name: str, mode: int, data: bytes) -> None:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = mode << 16
    package.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)


def _too_large(job: Job, name: str) -> str:
    return (
        f"with {name}, the workspace is over the {MOST_BYTES // 10**6} MB that can go to Ray. "
        f"List large files in .gitignore, or give {job.executor} a shared disk"
    )
