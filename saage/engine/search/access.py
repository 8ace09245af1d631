"""The files that experiments can access: links are read-only, and `hide` paths are hidden."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from saage.engine.scope import Scope
from saage.engine.worktrees.merge_target import (
    MergeTarget,
    in_thread,
    once,
    outermost,
    worktree_name,
)
from saage.errors import StepError
from saage.files import write_whole
from saage.harness import writable_paths
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.shell.access import NO_JOBS, Access, Plan, enforced
from saage.spec import steps, templates
from saage.spec.flow import Flow
from saage.values import listed
from saage.workspace.walk import CACHES, is_venv, walk_all
from saage.workspace.worktree import Worktree

_MOST_ENTRIES, _MOST_LINKS = 10_000, 200  # of a linked folder, when looking for links in it

_OBJECTION = Kind("links", str)
_Stamps = dict[str, dict[str, list[int]]]  # by read-only path: each file's size and time


class FileAccess:
    """One for each climb. Its worktrees get `links`, and run in a scope from `limited`."""

    def __init__(self, scope: Scope, step: steps.HillClimb, target: MergeTarget) -> None:
        self._scope, self._step, self._repository = scope, step, target.repository
        self._top = target.top
        self._shared = target.links(scope, step.link)
        self._hidden = [self._to_hide(written) for written in scope.texts(step.hide)]
        # As a link to nothing, a hidden path stays out of commits, worktrees and diffs.
        self.links = outermost(self._shared | dict.fromkeys(self._in_repository(), ""))
        self._access = scope.isolation.access
        self._stamps: _Stamps = {}  # used to detect changes if read-only cannot be enforced
        self.changed = ""  # the linked files that were found changed

    async def open(self) -> None:
        scope, step = self._scope, self._step
        plan = await in_thread(scope.effects, self._plan)
        self._access = await in_thread(scope.effects, enforced, plan, scope.workspace)
        inside = (*step.propose, *step.evaluate, *step.verify)
        executors = [] if scope.run.hooks.is_test else list(_executors(inside, scope.flow))
        if self._hidden and not all(map(templates.is_template, executors)):
            raise StepError("expression", NO_JOBS)
        if self._hidden and not self._access.mechanism:
            raise StepError(
                "expression",
                "`hide` cannot be enforced here: it needs macOS, or Linux with user namespaces or"
                " Landlock (WSL 2 works). Remove `hide`, and keep those files on another"
                " machine until the climb has ended",
            )
        await in_thread(scope.effects, self._warn_if_in_history)
        if self._access.mechanism == "landlock":
            _make_caches(scope)
        if self._access.paths("read") and (executors or not self._access.mechanism):
            await in_thread(scope.effects, self._watch)

    def limited(self, scope: Scope) -> Scope:
        return replace(scope, isolation=replace(scope.isolation, access=self._access))

    async def objection(self, effects: Effects, worktree: Worktree) -> str:
        """Why the stage that just ended in this worktree cannot be trusted. Empty if it can."""

        def look() -> str:
            if self._stamps and (changed := self._changed()):
                self.changed = changed
                return f"linked files changed, and `writable` does not list them: {changed}"
            if names := listed(self._replaced(worktree)):
                return f"it removed or replaced links, or wrote to a hidden path: {names}"
            return ""

        return await once(effects.at("links"), _OBJECTION, look) if self._access.plan else ""

    def error(self) -> StepError:
        """For a climb that has stopped because its links have `changed`."""
        return StepError(
            "protected",
            f"linked files have changed since the baseline, so scores cannot be compared:"
            f" {self.changed}\nRestore them and their timestamps, then resume. If they"
            " do not affect the score, list them under `writable` and resume with --force. To"
            f" start over on the current files, resume with --from {self._scope.path}",
        )

    def _replaced(self, worktree: Worktree) -> Iterator[str]:
        """`sed -i` on a linked file, for one, swaps the link for an edited copy."""
        for name, to in worktree.state.links.items():
            link, target = worktree.top / name, os.path.realpath(to)
            if not to:
                if os.path.lexists(link):
                    yield name
            elif self._access.level(Path(target)) != "write" and os.path.realpath(link) != target:
                yield name

    def _changed(self) -> str:
        names = []
        for top, now in self._scan().items():
            then = self._stamps.get(top, now)
            names += [name for name in then | now if then.get(name) != now.get(name)]
        return listed(sorted(n for n in names if self._access.level(Path(n)) == "read"))

    def _to_hide(self, written: str) -> Path:
        scope = self._scope
        path = self._absolute(written)
        if not any(map(os.path.exists, self._copies(path))):
            raise StepError("expression", f"`hide`: there is no {path}; name a file or a folder")
        needed = (scope.workspace, self._repository.run_folder)
        if any(folder.is_relative_to(os.path.realpath(path)) for folder in needed):
            message = f"`hide`: the experiments run inside {path}; name the files in it to hide"
            raise StepError("expression", message)
        return path

    def _absolute(self, written: str) -> Path:
        return Path(os.path.abspath(self._scope.workspace / os.path.expanduser(written)))

    def _copies(self, path: Path) -> set[Path]:
        """A path in a worktree, and the same path in each folder that it was copied from."""
        origin = self._scope.run.settings.origin
        tops = [*(each.top for each in self._scope.isolation.worktrees), self._repository.top]
        tops += [Path(origin.top)] if origin else []
        own = next((top for top in tops if path.is_relative_to(top)), None)
        copies = [top / path.relative_to(own) for top in tops] if own else [path]
        return {Path(os.path.realpath(copy)) for copy in copies}

    def _in_repository(self) -> list[str]:
        """The hidden paths that a snapshot could include, relative to the repository's root."""
        copies = {copy for path in self._hidden for copy in self._copies(path)}
        inside = (path for path in copies if path.is_relative_to(self._top) and path.exists())
        names = (path.relative_to(self._top).as_posix() for path in inside)
        return sorted(name for name in names if name.split("/")[0] != ".git")

    def _plan(self) -> Plan:
        scope, folder = self._scope, self._repository.run_folder
        outer = scope.isolation.access  # a climb inside another cannot loosen that one's limits
        linked = {
            *scope.isolation.linked,
            *(Path(to).resolve() for to in self._shared.values() if to),
        }
        linked |= {end for path in linked for end in islice(_links_in(path), _MOST_LINKS)}
        writable = [path for path in self._writable(linked) if outer.level(path) == "write"]
        plan: Plan = dict.fromkeys(outer.paths("read"), "read")
        plan |= {path: "read" for path in linked if not any(map(path.is_relative_to, writable))}
        if Access(plan).level(folder) == "read":
            writable.append(folder)
        plan |= {path: "write" for path in writable if Access(plan).level(path) == "read"}
        hidden = {*outer.paths("hide"), *(c for path in self._hidden for c in self._copies(path))}
        if self._in_repository():  # the run may have made copies
            run = scope.effects.recorder.folder
            hidden |= {run.snapshots.resolve(), run.protected.resolve()}
        plan |= dict.fromkeys(hidden, "hide")
        return {path: level for path, level in plan.items() if hidden.isdisjoint(path.parents)}

    def _writable(self, linked: set[Path]) -> Iterator[Path]:
        scope = self._scope
        for written in scope.texts(self._step.writable):
            copies = self._copies(self._absolute(written))
            found = [
                p for p in copies if any(p.is_relative_to(q) or q.is_relative_to(p) for q in linked)
            ]
            if not found and Path(scope.run.settings.venv).resolve() not in copies:
                scope.warn(f"`writable`: {written} is not linked, so this has no effect")
            for path in found:
                if not (path.exists() or path in linked or written.endswith("/")):
                    raise StepError(
                        "expression",
                        f"`writable`: there is no {written}. Create it, or write"
                        f" {written}/ to create it as a folder",
                    )
                if not path.exists():
                    path.mkdir(parents=True)
                yield path

    def _warn_if_in_history(self) -> None:
        around = [worktree.state.base for worktree in self._scope.isolation.worktrees]
        for name in self._in_repository():
            if self._repository.git.maybe("rev-list", "-1", "--all", *around, "--", name):
                self._scope.warn(
                    f"`hide`: git's history contains {name}, and an experiment can read it there."
                    " For a true holdout, use ignored files that were never committed"
                )

    def _watch(self) -> None:
        scope = self._scope
        file = self._repository.folder / f"linked-{worktree_name(scope.path, scope.start_line)}"
        if scope.finished(f"{scope.prefix}[0]") and file.exists():
            self._stamps = json.loads(file.read_bytes())
            self.changed = self._changed()
        else:  # until the baseline is scored, the user may still fix the files
            self._stamps = self._scan()
            write_whole(file, json.dumps(self._stamps).encode())

    def _scan(self) -> _Stamps:
        return {str(top): dict(_stamps_under(top)) for top in self._access.paths("read")}


def _stamps_under(top: Path) -> Iterator[tuple[str, list[int]]]:
    entries = (e for _, e in walk_all(top, CACHES) if not e.is_dir(follow_symlinks=False))
    for path in map(os.fspath, entries) if top.is_dir() else [str(top)]:
        with suppress(OSError):
            status = os.lstat(path)
            yield path, [status.st_size, status.st_mtime_ns]


def _links_in(folder: Path) -> Iterator[Path]:
    """Where a linked folder's own links lead, since a data set is often on another disk."""
    if not is_venv(str(folder)):
        for _, entry in islice(walk_all(folder), _MOST_ENTRIES):
            leads_on = entry.is_symlink() and (os.path.isdir(entry) or os.path.isfile(entry))
            if leads_on and not (end := Path(entry).resolve()).is_relative_to(folder):
                yield end


def _executors(inside: Sequence[steps.Step], flow: Flow) -> Iterator[str]:
    for step in steps.walk(inside):
        if isinstance(step, steps.Command) and step.runs_on:
            yield step.runs_on
        elif isinstance(step, steps.SubFlow):
            inner = (s for each in flow.subflows[step.flow].with_subflows() for s in each.steps())
            yield from (s.runs_on for s in inner if isinstance(s, steps.Command) and s.runs_on)


def _make_caches(scope: Scope) -> None:
    """Under Landlock, a command cannot add to a home folder that has a link's target in it."""
    for path in writable_paths.needed(scope.environments.for_step):
        with suppress(OSError):
            path.mkdir(parents=True)
