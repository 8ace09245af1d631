"""`saage doctor`."""

from __future__ import annotations

import sys

import click

from saage.api.doctor import Finding, examine
from saage.cli.output import styled
from saage.runs.narration import Line, Tone

_MARKS: dict[str, tuple[str, Tone]] = {
    "ok": ("ok     ", "good"),
    "note": ("note   ", "warning"),
    "fault": ("FAULT  ", "bad"),
}


@click.command()
def doctor() -> None:
    """Check this machine's set-up, and say how to mend each fault. It calls no provider.

    \b
    Example:
      saage doctor
    """
    findings: list[Finding] = list(examine())
    for finding in findings:
        mark, tone = _MARKS[finding.level]
        click.echo(f"{styled(Line(tone, mark))}{finding.subject}: {finding.detail}")
    sys.exit(any(finding.level == "fault" for finding in findings))
