"""What is known of one version of the files: where it is, and how it scored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any

from msgspec import Struct, structs


class Trial(Struct, frozen=True):
    worktree: str
    commit: str  # the files as its latest evaluation left them
    start: str = ""  # the commit that its proposer began with; empty if it had none
    proposal: str = ""  # the files before any evaluation
    parents: Sequence[int] = ()  # the best that it builds on, and then any near misses
    summary: str = ""
    scores: Sequence[float] = ()
    metrics: Mapping[str, list[Any]] = {}  # what else each repeat captured
    evaluated: Sequence[str] = ()  # the paths of its latest evaluation's steps
    output: str = ""  # the end of what they printed
    reason: str = ""  # why it was discarded; empty if it was not
    crashed: bool = False
    twin: int | None = None  # the experiment that had the same files first
    verified: bool = False
    kept: Sequence[str] = ()  # the files that `keep` names
    dropped: Sequence[str] = ()
    writes: Mapping[str, Any] = {}
    inner: Mapping[str, str] = {}  # step id: path

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Trial:
        return cls(**{name: stored[name] for name in cls.__struct_fields__ if name in stored})

    def stored(self) -> dict[str, Any]:
        """A dict, since `writes` holds store values."""
        return {name: value for name, value in structs.asdict(self).items() if value != ()}

    def score(self, repeats: int) -> float | None:
        """The mean of the first `repeats` scores, so that all trials are comparable."""
        if not (scores := self.scores[:repeats]):
            return None
        return scores[0] if len(set(scores)) == 1 else mean(map(float, scores))  # 3 stays 3
