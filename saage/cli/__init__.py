"""The command line, a thin layer over saage.api."""

from __future__ import annotations

import atexit
import gc
import io
import json
import sys
from importlib import import_module
from itertools import takewhile
from typing import Any

import click
import msgspec

from saage import __version__
from saage.errors import InvalidFile, UsageError, is_exhaustion, system_message

# A command's module loads only when the command is used.
_COMMANDS = {
    "run": ("run", "resume", "finish", "approve", "reject", "say", "fork"),
    "changes": ("diff", "undo", "compare", "apply"),
    "runs": ("cancel", "runs", "prune", "logs", "report"),
    "flow_development": ("validate", "graph", "schema", "new", "test"),
    "flows": ("flows",),
    "setup": ("setup", "doctor"),
    "remote": ("remote",),
    "servers": ("serve", "mcp"),
}
_MODULES = {command: module for module, commands in _COMMANDS.items() for command in commands}

_WANTS_JSON = "saage.json"


def _print_json_error(ctx: click.Context, message: str) -> None:
    if ctx.meta[_WANTS_JSON]:
        click.echo(json.dumps({"error": {"kind": "usage", "step": "", "message": message}}))


class _Saage(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"saage.cli.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Look at the raw arguments, since an error may come before the flag has been parsed.
        ctx.meta[_WANTS_JSON] = "--json" in takewhile(lambda word: word != "--", args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _print_json_error(ctx, error.format_message())
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _print_json_error(ctx, error.format_message())
            raise
        except UsageError as error:
            click.echo(error if isinstance(error, InvalidFile) else f"error: {error}", err=True)
            _print_json_error(ctx, str(error))
            ctx.exit(2)
        except msgspec.DecodeError as error:  # an effect's value is decoded only when it is needed
            message = f"the run's ledger is damaged ({error})"
            click.echo(f"error: {message}", err=True)
            _print_json_error(ctx, message)
            ctx.exit(2)
        except OSError as error:
            if not is_exhaustion(error):
                raise
            click.echo(f"error: {system_message(error)}", err=True)
            ctx.exit(1)
        except KeyboardInterrupt as interrupt:
            ctx.exit(128 + getattr(interrupt, "signal_number", 2))


@click.group(cls=_Saage, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="saage")
def cli() -> None:
    """Run workflows of LLM agents and commands, and resume them after a crash.

    \b
    Example:
      saage run fix_failing_test --provider scripted
    """


def main() -> None:
    # Imports and replay create many long-lived objects. Skip collecting them, now and at exit.
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a legacy console lacks most characters
    cli(prog_name="saage")
