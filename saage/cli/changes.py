"""The commands for a run's changes to files: diff and undo."""

from __future__ import annotations

import shlex
import sys

import click

from saage import api
from saage.cli.options import complete_run_id
from saage.cli.output import print_patch, say
from saage.values import counted, listed


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False, shell_complete=complete_run_id)
@click.argument("step", required=False)
@click.option("--stat", is_flag=True, help="Only count the changed lines of each file.")
def diff(run_id: str | None, step: str | None, stat: bool) -> None:
    """Print what RUN, or its STEP, changed. By default, the latest run in this folder.

    \b
    Example:
      saage diff 3fa9 'fix[2]/implement' --stat
    """
    found = api.diff_run(run_id, step, stat=stat, binary=not sys.stdout.isatty())
    print_patch(found.patch)
    if not found.patch:
        say(f"{_subject(found.run_id, found.step)} changed no files.")
    for note in found.notes:
        say(note)


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False, shell_complete=complete_run_id)
@click.argument("step", required=False)
@click.option("--keep", metavar="PATH", multiple=True, help="Leave this workspace path as it is.")
def undo(run_id: str | None, step: str | None, keep: tuple[str, ...]) -> None:
    """Take back what RUN, or its STEP, changed, and keep your later edits. A second undo
    brings the changes back. By default, the latest run in this folder.

    \b
    Example:
      saage undo 3fa9 implement
    """
    done = api.undo_run(run_id, step, keep=keep)
    subject = _subject(done.run_id, done.step)
    if done.files:
        files = (
            f"{counted(len(done.files), 'file')} in {done.workspace}: {listed(tuple(done.files))}"
        )
        say(f"{'Brought' if done.is_redo else 'Took'} back what {subject} changed, {files}")
        again = shlex.join(filter(None, ["saage", "undo", done.run_id, done.step]))
        say(f"To reverse this: {again}")
    else:
        say(f"Nothing to undo: {done.workspace} has no file that {subject} changed.")
    for note in done.notes:
        say(note)


def _subject(run_id: str, step: str) -> str:
    return f"step {step} of run {run_id}" if step else f"run {run_id}"
