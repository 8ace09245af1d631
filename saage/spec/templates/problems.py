"""What can be wrong with a template: it does not compile, it fails, or a name is not set."""

from __future__ import annotations

from saage.errors import StepError

UNSET = "\ue000([^\ue001]*)\ue001"  # Matches an `unset_mark`, with the name as its group.


class TemplateProblem(Exception):
    """A template or an expression does not compile. `line` counts from 1 within its text."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.message = message
        self.line = line


def failure(source: str, reason: object) -> StepError:
    source = " ".join(source[:1000].split())
    quoted = source if len(source) <= 200 else source[:200] + "..."
    return StepError("expression", f"{str(reason) or type(reason).__name__}, in: {quoted}")


def unset_mark(name: str) -> str:
    return f"\ue000{name}\ue001"
