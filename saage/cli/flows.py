"""`saage flows`: list, view, add and remove the flows that run by name."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import msgspec

from saage.api import install
from saage.api.flow_permissions import asks, visible
from saage.api.flows import list_flows
from saage.cli.options import (
    complete_flow,
    json_option,
)
from saage.cli.output import print_json, table, until_pipe_closes
from saage.errors import UsageError
from saage.spec import catalog
from saage.spec.flow import Flow
from saage.spec.loader import load_flow

_MOST_FILES = 40


@click.group()
def flows() -> None:
    """List, view, install and remove the flows that run by name.

    \b
    Example:
      saage flows add gh:USER/REPO
    """


@flows.command("list")
@json_option("Print a JSON list, with each flow's knobs.")
def list_(as_json: bool) -> None:
    """List the project, installed and built-in flows.

    \b
    Example:
      saage flows list
    """
    found = [(flow, catalog.origin(Path(flow.path).parent)) for flow in list_flows()]
    with until_pipe_closes():
        if as_json:
            print_json([msgspec.to_builtins(flow) | {"origin": origin} for flow, origin in found])
            return
        rows = [("NAME", "ORIGIN", "DESCRIPTION")]
        for flow, origin in found:
            about = f"invalid: {flow.errors[0]}" if flow.errors else flow.description
            rows.append((visible(flow.name), origin, visible(about.partition("\n")[0])))
        click.echo(table(rows))


@flows.command()
@click.argument("flow", shell_complete=complete_flow)
def view(flow: str) -> None:
    """Show FLOW's path, knobs, commands, tools and secrets.

    \b
    Example:
      saage flows view code_review
    """
    loaded = load_flow(flow)
    with until_pipe_closes():
        click.echo("\n".join(_review(loaded, {catalog.origin(loaded.folder): loaded.path})))


@flows.command()
@click.argument("source")
@click.option("--name", metavar="NAME", help="Install it under this name.")
@click.option("--folder", metavar="PATH", help="Where the flow is in SOURCE.")
@click.option("--ref", metavar="REF", help="A branch, a tag or a full commit id.")
@click.option("--force", is_flag=True, help="Replace an installed flow of that name.")
@click.option("-y", "--yes", is_flag=True, help="Install without asking.")
def add(source: str, yes: bool, **options: Any) -> None:
    """Check a flow, show what it asks for, and install it.

    SOURCE is a path, a git URL or gh:USER/REPO[/FOLDER][@REF].

    \b
    Example:
      saage flows add ../my-flows --folder release_notes
    """

    def confirm(offer: install.Offer) -> bool:
        facts = {"from": offer.source, "replaces" if offer.replaces else "to": offer.target}
        click.echo("\n".join((*_review(offer.flow, facts), *_files(offer.files), "")))
        if not (yes or sys.stdin.isatty()):
            raise UsageError("nothing was installed; there is no terminal to ask on, so add --yes")
        return yes or click.confirm("Install it? Its commands will run with your permissions.")

    folder = install.add_flow(source, confirm, **options)
    if folder is None:
        click.echo("Nothing was installed.", err=True)
        sys.exit(1)
    file = catalog.flow_file(folder)
    task = ' "TASK"' if file and file.name == catalog.WORKFLOW_FILE else ""
    click.echo(f"Installed. Run it in the folder to work in: saage run {folder.name}{task}")
    if (first := catalog.locate(folder.name)).resolve() != (file and file.resolve()):
        click.echo(f"warning: in this folder that name means {first}", err=True)


@flows.command()
@click.argument("name")
@click.option("-y", "--yes", is_flag=True, help="Remove without asking.")
def remove(name: str, yes: bool) -> None:
    """Uninstall the flow NAME.

    \b
    Example:
      saage flows remove release_notes
    """
    entry = install.installed_entry(name)
    if not yes and sys.stdin.isatty():
        click.confirm(visible(f"Delete {entry}?"), abort=True)
    click.echo(visible(f"Removed {install.remove_flow(name)}"))


def _review(flow: Flow, facts: Mapping[str, object]) -> Iterator[str]:
    yield visible(f"{flow.name}: {flow.spec.description}".removesuffix(": "))
    if flow.spec.workspace and not catalog.is_built_in(flow.folder):
        facts = {**facts, "workspace": flow.spec.workspace}
    if flow.spec.venv != ".venv":
        facts = {**facts, "venv": flow.spec.venv}
    yield from (visible(f"  {title}: {fact}") for title, fact in facts.items())
    warnings = [str(each).replace(str(flow.folder), flow.name) for each in flow.warnings]
    sections = asks(flow) | ({"Warnings": list(map(visible, warnings))} if warnings else {})
    for heading, lines in sections.items():
        yield f"{heading}:" if lines else f"{heading}: none"
        yield from (f"  {line}" for line in lines)


def _files(names: list[str]) -> Iterator[str]:
    yield "Files, which its commands can run:"
    yield from (f"  {visible(name)}" for name in names[:_MOST_FILES])
    if len(names) > _MOST_FILES:
        yield f"  and {len(names) - _MOST_FILES} more"
