"""`saage report`."""

from __future__ import annotations

import sys
from typing import get_args

import click

from saage import api
from saage.cli import completion
from saage.cli.output import until_pipe_closes
from saage.views.formats import Format, render
from saage.views.report import Report


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False, shell_complete=completion.run_ids)
@click.option(
    "--format",
    "format_",
    type=click.Choice(get_args(Format)),
    default="text",
    help="By default, text.",
)
def report(run_id: str | None, format_: Format) -> None:
    """Print how RUN came out, what each step took, and its trace. By default, the latest run.

    \b
    Example:
      saage report 3fa9 --format html > report.html
    """
    if (folder := api.find_run(run_id)).is_remote:
        from saage.cli.remote import bring_up_to_date

        bring_up_to_date(folder.id)
    pieces = render(Report(folder), format_)
    with until_pipe_closes():
        if format_ == "text":
            sys.stdout.writelines(pieces)
        else:  # these are files, which are UTF-8 whatever the console is
            sys.stdout.buffer.writelines(piece.encode(errors="replace") for piece in pieces)
