"""The commits of a climb: removing evaluation outputs from them, and comparing them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence

from saage.engine.search.trial import Trial
from saage.workspace.run_repository import Repository


class Versions:
    """Every method runs git, and blocks."""

    def __init__(
        self, repository: Repository, origin: str, keep: Sequence[str], evaluation_edits: bool
    ) -> None:
        self.repository, self.origin, self._keep = repository, origin, keep
        self.evaluation_edits = evaluation_edits  # so what it writes is part of the change
        self._rewritten: Collection[str] | None = None  # until the baseline is scored
        self._made: Collection[str] = ()

    def learn_outputs(self, baseline: Trial, has_trial_runs: bool) -> list[str]:
        """Returns the files that the baseline's evaluation rewrote and `keep` does not match.

        A proposer that is an agent may run the evaluation itself, so new files that the baseline's
        evaluation made count as outputs. Whatever a command proposer writes is part of its change.
        """
        self._rewritten = self.repository.git.changes(self.origin, baseline.commit)
        self._made = baseline.dropped if has_trial_runs else ()
        kept = self.repository.matching(self._rewritten, self._keep)
        return [] if self.evaluation_edits else sorted(set(self._rewritten).difference(kept))

    def inputs(self, trial: Trial) -> str:
        """The commit that its next evaluation starts from, as does an experiment built on it."""
        if trial.proposal and not self.evaluation_edits:
            return trial.proposal
        return self.clean(trial.commit)

    def clean(self, commit: str) -> str:
        """The commit without an evaluation's outputs, such as checkpoints that are not ignored."""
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

    def fingerprint(self, commit: str) -> str:
        tree = self.repository.tree_of(commit)
        text = ascii((tree, sorted(self.repository.modes(commit).items())))
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def diff(self, old: str, new: str) -> str:
        options = ("-c", "core.bigFileThreshold=2m", "diff-tree", "-p")
        return self.repository.git.output(*options, old, new).decode(errors="replace")
