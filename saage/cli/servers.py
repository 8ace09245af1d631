"""`saage serve` and `saage mcp`: the servers for browsers and for coding agents."""

from __future__ import annotations

import signal
import sys
from importlib.util import find_spec

import click

from saage.errors import UsageError


@click.command()
@click.option(
    "--flow-path",
    "flow_paths",
    metavar="DIR",
    multiple=True,
    help="A folder of flows, beside ./flows. May be repeated.",
)
@click.option("--host", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8321. 0 picks a free one.")
def serve(flow_paths: tuple[str, ...], host: str | None, port: int | None) -> None:
    """Launch, watch and approve runs in the browser, or through a JSON API.

    The flags add to, or override, ~/.saage/server.yaml. Runs go on when the server stops.

    \b
    Example:
      saage serve --flow-path ~/work/flows
    """
    if not all(map(find_spec, ("fastapi", "sse_starlette", "uvicorn"))):
        raise UsageError(
            'saage serve needs the server extra. In the checkout, run: pip install ".[server]"'
        )
    from saage.server import app
    from saage.server.settings import load_settings

    app.serve(load_settings(flow_paths, host, port), click.echo)


@click.command()
def mcp() -> None:
    """Serve flows to a coding agent, as MCP tools on stdin and stdout.

    The agent starts this itself once it is wired up. Jobs go on when the server stops.

    \b
    Example:
      saage setup --wire claude
    """
    from saage.api.doctor import missing_extra

    if advice := missing_extra("mcp"):
        raise UsageError(advice)
    if sys.stdin.isatty():
        click.echo("Waiting for an MCP client on stdin; see `saage mcp -h`.", err=True)
    from saage.mcp import build_server

    # As an exception, Ctrl-C would wait for the thread that is reading stdin.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    build_server().run()
