"""`saage serve` and `saage mcp`: the servers for browsers and for coding agents."""

from __future__ import annotations

import signal
import sys

import click

from saage import extras
from saage.errors import UsageError


@click.command()
@click.option(
    "--flow-path",
    "flow_paths",
    metavar="DIR",
    multiple=True,
    help="A folder of flows, in addition to ./flows. Repeatable.",
)
@click.option("--host", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8321. 0 picks a free one.")
def serve(flow_paths: tuple[str, ...], host: str | None, port: int | None) -> None:
    """Serve web pages and a JSON API to launch and watch runs.

    The flags add to, or override, ~/.saage/server.yaml. Runs continue when the server stops.

    \b
    Example:
      saage serve --flow-path ~/work/flows
    """
    if needed := extras.missing("server"):
        raise UsageError(f"saage serve needs {needed}")
    from saage.server import app
    from saage.server.settings import load_settings

    app.serve(load_settings(flow_paths, host, port), click.echo)


@click.command()
def mcp() -> None:
    """Serve flows to a coding agent, as MCP tools on stdin and stdout.

    The agent starts this itself once it is connected. Jobs continue when the server stops.

    \b
    Example:
      saage setup --wire claude
    """
    if needed := extras.missing("mcp"):
        raise UsageError(f"saage mcp needs {needed}")
    if sys.stdin.isatty():
        click.echo("Waiting for an MCP client on stdin; see `saage mcp -h`.", err=True)
    from saage.mcp import build_server

    # As an exception, Ctrl-C would wait for the thread that is reading stdin.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    build_server().run()
