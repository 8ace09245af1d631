"""`saage mcp`."""

from __future__ import annotations

import signal
import sys

import click

from saage.api.doctor import missing_extra
from saage.errors import UsageError


@click.command()
def mcp() -> None:
    """Serve flows to a coding agent, as MCP tools on stdin and stdout.

    The agent starts this itself once it is wired up. Jobs go on when the server stops.

    \b
    Example:
      saage setup --wire claude
    """
    if advice := missing_extra("mcp"):
        raise UsageError(advice)
    if sys.stdin.isatty():
        click.echo("Waiting for an MCP client on stdin; see `saage mcp -h`.", err=True)
    from saage.mcp import build_server

    # As an exception, Ctrl-C would wait for the thread that is reading stdin.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    build_server().run()
