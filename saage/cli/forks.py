"""The commands for runs that work apart: compare and apply."""

from __future__ import annotations

import sys

import click

from saage import api
from saage.api.forks import Side
from saage.cli.options import complete_run_id
from saage.cli.output import print_json, print_patch, say, table, until_pipe_closes
from saage.runs.narration import label, spending
from saage.values import as_text, counted, duration, listed, one_line
from saage.views.transcript import excerpted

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
    left, right = _facts(one, two), _facts(two, one)
    names = [name for name in left if left[name] or right[name]]
    rows = [[n, *(one_line(side[n] or "-", _CELL_WIDTH) for side in (left, right))] for n in names]
    with until_pipe_closes():
        click.echo(table(rows) + "\n")
    print_patch(found.patch)
    for note in found.notes or ([] if found.patch else ["Their files are the same."]):
        say(note)


def _facts(side: Side, other: Side) -> dict[str, str]:
    """Of the knobs, only those that differ."""
    result, error = side.result, side.result.error
    knobs = [k for k in side.knobs | other.knobs if side.knobs.get(k) != other.knobs.get(k)]
    return {
        "run": result.run_id,
        "flow": side.flow,
        "forked from": f"{side.forked_from} at {side.forked_at}" if side.forked_from else "",
        "provider": listed(side.models),
        **{f"knob {name}": _shown(side.knobs, name) for name in knobs},
        "status": label(result.status, len(result.tolerated)),
        "error": f"{error.step} ({error.kind}): {error.message}" if error else "",
        "usage": spending(result.usage) if side.models else "",
        "inherited": spending(side.inherited) if side.inherited.tokens else "",
        "time": duration(side.seconds),
        **{f"output {n}": _shown(result.outputs, n) for n in result.outputs | other.result.outputs},
    }


def _shown(values: dict[str, object], name: str) -> str:
    return as_text(excerpted(values[name])) if name in values else ""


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
