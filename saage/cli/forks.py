"""The commands for runs that work apart: compare and apply."""

from __future__ import annotations

import sys

import click

from saage import api
from saage.cli.options import complete_run_id
from saage.cli.output import print_json, print_patch, say, table, until_pipe_closes
from saage.values import counted, listed, one_line

_CELL_WIDTH = 60


@click.command()
@click.argument("run_id", metavar="RUN", shell_complete=complete_run_id)
@click.argument("other", metavar="RUN", shell_complete=complete_run_id)
@click.option("--stat", is_flag=True, help="Only count the changed lines of each file.")
@click.option("--json", "as_json", is_flag=True, help="Print it all as one JSON object.")
def compare(run_id: str, other: str, stat: bool, as_json: bool) -> None:
    """Show two runs side by side, and the diff from the first one's files to the second's.

    \b
    Example:
      saage compare 3fa9 c07e --stat
    """
    found = api.compare_runs(run_id, other, stat=stat, binary=as_json or not sys.stdout.isatty())
    if as_json:
        print_json(found.as_json())
        return
    one, two = found.runs
    facts = one.beside(two).items()
    rows = [[name, *(one_line(fact or "-", _CELL_WIDTH) for fact in pair)] for name, pair in facts]
    with until_pipe_closes():
        click.echo(table(rows) + "\n")
    print_patch(found.patch)
    for note in found.notes or ([] if found.patch else ["Their files are the same."]):
        say(note)


@click.command()
@click.argument("run_id", metavar="RUN", shell_complete=complete_run_id)
def apply(run_id: str) -> None:
    """Merge the changes of RUN, a fork or a --worktree run, into the workspace that it came from.
    Your edits are kept, and on a conflict nothing changes.

    \b
    Example:
      saage apply c07e
    """
    done = api.apply_run(run_id)
    if done.files:
        files = f"{counted(len(done.files), 'file')} in {done.workspace}"
        say(f"Applied run {done.run_id} to {files}: {listed(tuple(done.files))}")
        say(f"To take this back: saage undo {done.run_id}")
    else:
        say(f"Nothing to apply: run {done.run_id} has no new change for {done.workspace}.")
    for note in done.notes:
        say(note)
