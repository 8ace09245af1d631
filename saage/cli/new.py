"""`saage new`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from saage.errors import UsageError
from saage.scaffold import new_flow
from saage.spec.catalog import flow_file
from saage.spec.script import SCRIPT_FILE


@click.command()
@click.argument("name")
@click.option("--from", "source", metavar="FLOW", help="Copy this flow: a name, folder or file.")
def new(name: str, source: str | None) -> None:
    """Make the folder NAME, with a working flow in it.

    \b
    Example:
      saage new flows/review --from code_review
    """
    if not name.strip():
        raise UsageError("NAME is empty; give the folder to make")
    folder = Path(name).expanduser()
    for problem in new_flow(folder, source):
        click.echo(f"to mend in the copy: {problem}", err=True)
    word = shlex.quote(f"./{folder}" if name.startswith("-") else str(folder))
    commands = {f"saage graph {word}": "see its steps"}
    if (folder / SCRIPT_FILE).exists():
        commands[f"saage test {word}"] = "run it offline, with a scripted model"
    commands[f"saage run {word}"] = "run it with your model"
    click.echo(f"Made {flow_file(folder)}. Next:")
    for command, purpose in commands.items():
        click.echo(f"  {command:<{max(map(len, commands))}}  # {purpose}")
