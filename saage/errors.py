"""Everything that can go wrong, sorted by who may handle it."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from typing_extensions import Self

FailureKind = Literal[
    "exit",
    "timeout",
    "no_match",
    "schema",
    "max_steps",
    "gave_up",
    "truncated",
    "refused",
    "protected",
    "exhausted",
    "job_failed",
    "rejected",
    "conflict",
    "expression",
]
HaltKind = Literal["budget", "provider", "storage", "internal", "cancelled"]

_MORE_FILES = (
    "Raise the hard limit (`ulimit -Hn`), or lower `max_concurrency` and resume with --force."
)
_EXHAUSTED = {
    errno.EMFILE: _MORE_FILES,
    errno.ENFILE: _MORE_FILES,
    errno.EAGAIN: "Raise `ulimit -u`, or lower `max_concurrency` and resume with --force.",
    errno.ENOMEM: "Free some memory.",
    errno.ENOSPC: "Make room on the disk.",
    errno.EDQUOT: "Make room on the disk.",
}


class _Advised(BaseException):
    """An error whose advice depends on where it is read.

    `str()` gives the problem and then `cli`, which may name flags and commands. The attribute `web`
    has the problem and then `web`, for pages and the JSON API.
    """

    def __init__(self, problem: str = "", *, cli: str = "", web: str = "") -> None:
        super().__init__(problem + cli)
        self.web = problem + web


class UsageError(_Advised, Exception):
    """A bad flow, flag or configuration, or a refused request. Exit code 2.

    `field` is the part of a JSON request that would put it right: `force`, or `budget.usd`.
    """

    def __init__(self, problem: str = "", *, cli: str = "", web: str = "", field: str = "") -> None:
        super().__init__(problem, cli=cli, web=web)
        self.fields = {field: self.web} if field else {}

    @classmethod
    def of(cls, *errors: UsageError) -> Self:
        """One error of this class that says what they all do."""
        whole = cls(cli="\n".join(map(str, errors)), web="\n".join(each.web for each in errors))
        whole.fields = {name: why for each in errors for name, why in each.fields.items()}
        return whole


class Problem(NamedTuple):
    file: str
    line: int
    message: str
    warning: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {'warning: ' if self.warning else ''}{self.message}"


class InvalidFile(UsageError):
    """Every problem found in one pass over a flow, script or configuration."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = tuple(problems)


class StepError(Exception):
    """Fails the nearest step, which turns it into a value in the ledger."""

    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.kind: FailureKind = kind


class Halt(_Advised):
    """Stops the run, resumably. Not an `Exception`, so that no step or tool can swallow it."""

    def __init__(
        self, kind: HaltKind, message: str, step: str = "", *, cli: str = "", web: str = ""
    ) -> None:
        super().__init__(message, cli=cli, web=web)
        self.kind: HaltKind = kind
        self.step = step


def is_exhaustion(error: BaseException) -> bool:
    """Whether the machine ran out of something, which is no fault of whatever met it."""
    return isinstance(error, OSError) and error.errno in _EXHAUSTED


def system_message(error: OSError) -> str:
    advice = _EXHAUSTED.get(error.errno or 0)
    return f"the system refused: {error}" + (f". {advice}" if advice else "")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suffix for a message about an unknown `word`; empty if nothing is near."""
    from difflib import get_close_matches

    near = get_close_matches(word, list(known), n=1)
    return f"; did you mean '{near[0]}'?" if near else ""
