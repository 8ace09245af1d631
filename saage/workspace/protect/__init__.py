"""`protect`: remember the matching files before a step, and put them back after it.

A snapshot maps each path to its state: the matching files and folders, the folders above them, and
what a protected symlink points at (by its absolute path if that is outside the workspace).
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from saage.errors import StepError, is_exhaustion
from saage.runs.folder import sync_folder
from saage.values import head_and_tail
from saage.workspace.protect import files
from saage.workspace.protect.globs import Globs
from saage.workspace.protect.restore_files import Restorer
from saage.workspace.protect.scan import folders_above, target_of, walk


def matches(globs: Sequence[str], relative_path: str | os.PathLike[str]) -> bool:
    path, spec = posixpath.normpath(Path(relative_path).as_posix()), Globs(globs)
    return spec.match(path) and not any(map(spec.skips, folders_above(path)))


def snapshot(workspace: Path, globs: Sequence[str], keep: Path) -> dict[str, str]:
    """The state of the protected paths. Their contents are durable under `keep` on return."""
    workspace = workspace.resolve()
    for glob in globs:
        if glob.startswith(f"{workspace}/") and not (workspace / glob.split("/")[1]).exists():
            raise StepError(
                "protected", f"write the `protect` glob {glob} relative to the workspace"
            )
    with _failing_the_step("copied"):
        before = _states(workspace, Globs(globs), keep)
        _save_contents(workspace, before, keep)
    return dict(sorted(before.items()))


def _states(workspace: Path, globs: Globs, keep: Path) -> dict[str, str]:
    before: dict[str, str] = {}
    waiting = list(walk(workspace, globs, lambda link: True, [keep]))
    while waiting:
        path = waiting.pop()
        if path in before or not (state := files.state(workspace / path)):
            continue
        before[path] = state
        waiting += folders_above(path)[-1:]
        if state.startswith("link:") and os.path.exists(workspace / path):
            waiting += filter(None, [target_of(workspace, path)])
    return before


def _save_contents(workspace: Path, before: Mapping[str, str], keep: Path) -> None:
    from concurrent.futures import ThreadPoolExecutor

    sources = {
        state.rpartition(":")[2]: workspace / path
        for path, state in before.items()
        if state.startswith("file:") and not state.endswith("unreadable")
    }
    keep.mkdir(parents=True, exist_ok=True)
    missing = [path for digest, path in sources.items() if not (keep / digest).exists()]
    with ThreadPoolExecutor(16) as pool:  # syncs made together share the disk's wait
        list(pool.map(lambda path: files.save(path, keep), missing))
    sync_folder(keep)
    sync_folder(keep.parent)


def restore(
    workspace: Path, globs: Sequence[str], before: Mapping[str, str], keep: Path, replaced: Path
) -> list[str]:
    """Undo every change since `snapshot`, and return the changed paths.

    `replaced` must be this snapshot's own folder: it also remembers what was changed, so that a
    second call after a crash reports the same. Raises `StepError` if a file cannot be put back.
    """
    restorer = Restorer(workspace.resolve(), before, keep, replaced)
    with _failing_the_step("checked and restored"):
        restorer.mend_known()
        restorer.remove_new(Globs(globs))
    if restorer.lost:
        lost = ", ".join(sorted(restorer.lost))
        raise StepError("protected", f"protected files changed and cannot be restored: {lost}")
    return restorer.changed()


@contextmanager
def _failing_the_step(done: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_exhaustion(error):
            raise
        why = head_and_tail(str(error), 500)
        raise StepError("protected", f"the protected files cannot be {done}: {why}") from None
