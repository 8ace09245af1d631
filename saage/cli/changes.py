"""The commands for a run's changes to files: diff, undo, compare and apply."""

from __future__ import annotations

import shlex
import sys

import click

from saage import api
from saage.api.runs import remote_progress
from saage.cli.options import (
    complete_run_id,
    json_option,
    optional_run_argument,
    run_argument,
)
from saage.cli.output import print_json, print_patch, say, table, until_pipe_closes
from saage.values import counted, listed, one_line

_CELL_WIDTH = 60
_stat = click.option("--stat", is_flag=True, help="Only count the changed lines of each file.")


@click.command()
@optional_run_argument
@click.argument("step", required=False)
@_stat
def diff(run_id: str | None, step: str | None, stat: bool) -> None:
    """Print what RUN, or its STEP, changed. RUN defaults to the latest run in this folder.

    \b
    Example:
      saage diff 3fa9 'fix[2]/implement' --stat
    """
    remote_progress.set(say)
    found = api.diff_run(run_id, step, stat=stat, binary=not sys.stdout.isatty())
    print_patch(found.patch)
    if not found.patch:
        say(f"{_subject(found.run_id, found.step)} changed no files.")
    for note in found.notes:
        say(note)


@click.command()
@optional_run_argument
@click.argument("step", required=False)
@click.option("--keep", metavar="PATH", multiple=True, help="Leave this workspace path as it is.")
def undo(run_id: str | None, step: str | None, keep: tuple[str, ...]) -> None:
    """Undo what RUN, or its STEP, changed, and keep your later edits.

    Run it again to restore the changes. RUN defaults to the latest run in this folder.

    \b
    Example:
      saage undo 3fa9 implement
    """
    remote_progress.set(say)
    done = api.undo_run(run_id, step, keep=keep)
    subject = _subject(done.run_id, done.step)
    if done.files:
        files = (
            f"{counted(len(done.files), 'file')} in {done.workspace}: {listed(tuple(done.files))}"
        )
        say(f"{'Restored' if done.is_redo else 'Undid'} what {subject} changed, {files}")
        again = shlex.join(filter(None, ["saage", "undo", done.run_id, done.step]))
        say(f"To reverse this: {again}")
    else:
        say(f"Nothing to undo: {done.workspace} has no file that {subject} changed.")
    for note in done.notes:
        say(note)


def _subject(run_id: str, step: str) -> str:
    return f"step {step} of run {run_id}" if step else f"run {run_id}"


@click.command()
@run_argument
@click.argument("other", metavar="RUN", shell_complete=complete_run_id)
@_stat
@json_option("Print it all as one JSON object.")
def compare(run_id: str, other: str, stat: bool, as_json: bool) -> None:
    """Compare two runs' results and files. The diff goes from the first to the second.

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
@run_argument
def apply(run_id: str) -> None:
    """Merge a fork or a --worktree run into your workspace.

    Your edits are kept. If there is a conflict, nothing is changed.

    \b
    Example:
      saage apply c07e
    """
    done = api.apply_run(run_id)
    if done.files:
        files = f"{counted(len(done.files), 'file')} in {done.workspace}"
        say(f"Applied run {done.run_id} to {files}: {listed(tuple(done.files))}")
        say(f"To undo this: saage undo {done.run_id}")
    else:
        say(f"Nothing to apply: run {done.run_id} has no new change for {done.workspace}.")
    for note in done.notes:
        say(note)
