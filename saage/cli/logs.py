"""`saage logs`."""

from __future__ import annotations

import select
import sys
from contextlib import suppress

import click

from saage import api
from saage.cli import completion
from saage.cli.output import coloured, until_pipe_closes
from saage.views.log import LogText, RunLog


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False, shell_complete=completion.run_ids)
@click.argument("step", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run and its commands stop.")
def logs(run_id: str | None, step: str | None, follow: bool) -> None:
    """Print what RUN did, with all that its commands printed. By default, the latest run.

    STEP is an id, for all its runs, or a path such as 'climb[7]/train'.

    \b
    Example:
      saage logs 3fa9 train -f
    """
    if (folder := api.find_run(run_id)).is_remote:
        from saage.cli.remote import logs as remote_logs

        click.get_current_context().invoke(remote_logs, run_id=folder.id, step=step, live=follow)
        return
    log, text = RunLog(folder, step), LogText()
    is_terminal = sys.stdout.isatty()
    with until_pipe_closes():
        for batch in log.follow() if follow else [log.read()]:
            for line in text.lines(batch):
                sys.stdout.write(coloured(line.text, line.tone) if is_terminal else line.text)
            sys.stdout.flush()
            if follow and _reader_has_left():
                return
        sys.stdout.write(text.end())
        log.require_step()


def _reader_has_left() -> bool:
    """So that `| head` ends while the run has nothing to say, too."""
    if sys.platform != "win32":
        with suppress(OSError):
            watch = select.poll()
            watch.register(sys.stdout, 0)
            return any(events & (select.POLLERR | select.POLLHUP) for _, events in watch.poll(0))
    return False
