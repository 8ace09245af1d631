"""The commits of a climb: leaving outputs out of them, merging them, and telling them apart."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence

from saage.engine.search.trial import Trial
from saage.workspace.merge import merge
from saage.workspace.run_repository import Repository


class Versions:
    """Every method runs git, and blocks."""

    def __init__(self, repository: Repository, origin: str, keep: Sequence[str]) -> None:
        self.repository, self.origin, self._keep = repository, origin, keep
        self._rewritten: Collection[str] | None = None  # until the baseline is scored
        self._made: Collection[str] = ()

    def learn_outputs(self, baseline: Trial) -> None:
        self._rewritten = self.repository.git.changes(self.origin, baseline.commit)
        self._made = baseline.dropped

    def clean(self, commit: str) -> str:
        """Without an evaluation's outputs, which git may not ignore, and a trainer may resume."""
        if commit == self.origin or not (self._keep or self._made):
            return commit
        changes = self.repository.git.changes(self.origin, commit)
        # A file that was there from the start may be code, whatever `keep` says.
        outputs = [
            path
            for path in self.repository.matching(changes, self._keep)
            if changes[path].old is None or self._rewritten is None or path in self._rewritten
        ]
        outputs += [path for path in self._made if path in changes and changes[path].old is None]
        entries = {path: changes[path].old for path in outputs}
        return self.repository.edited(commit, entries) if entries else commit

    def merged(self, onto: str, old: str, new: str) -> tuple[str, list[str]]:
        """`onto` with the change from `old` to `new`, or else the paths in conflict."""
        return merge(self.repository, self.clean(old), self.clean(onto), self.clean(new))

    def fingerprint(self, commit: str) -> str:
        tree = self.repository.tree_of(commit)
        text = ascii((tree, sorted(self.repository.modes(commit).items())))
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def diff(self, old: str, new: str) -> str:
        options = ("-c", "core.bigFileThreshold=2m", "diff-tree", "-p")
        return self.repository.git.output(*options, old, new).decode(errors="replace")
