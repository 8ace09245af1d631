"""Flags that several commands share, and what the shell offers for their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_args

import click
from click.shell_completion import CompletionItem

from saage.config.provider import ProviderType, provider_types, type_problem
from saage.runs.folder import RunFolder
from saage.runs.records import Mode
from saage.spec import catalog

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _budget(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in pairs)


def _provider(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is not None and (problem := type_problem(name)):
        raise click.BadParameter(problem)
    return name


def _complete_provider(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return [name for name in provider_types() if name.startswith(typed)]


def complete_run_id(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return sorted(folder.id for folder in RunFolder.all() if folder.id.startswith(typed))


def complete_flow(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """Names; or paths, once no name fits."""
    names = [CompletionItem(name) for name in catalog.names() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


def set_option(help: str) -> Decorator:
    return click.option("--set", "sets", metavar="KEY=VALUE", multiple=True, help=help)


def json_option(help: str) -> Decorator:
    return click.option("--json", "as_json", is_flag=True, help=help)


run_argument = click.argument("run_id", metavar="RUN", shell_complete=complete_run_id)
optional_run_argument = click.argument(
    "run_id", metavar="[RUN]", required=False, shell_complete=complete_run_id
)
force_option = click.option("--force", is_flag=True, help="Continue even if the flow has changed.")
start_knobs = set_option("Set a knob (a parameter of the flow). @FILE reads the value from a file.")
new_knobs = set_option("Change a knob for the rest of the run.")
resume_options = together(
    force_option,
    click.option("--from", "from_step", metavar="STEP", help="Redo this step and all after it."),
    click.option(
        "--more", type=int, metavar="N", help="Continue the last climb for N more rounds."
    ),
    click.option(
        "--keep-files", is_flag=True, help="With --from or --more, leave files as they are."
    ),
    new_knobs,
)

mode_option = click.option(
    "--mode",
    type=click.Choice(get_args(Mode)),
    help="Limit agents' tools. By default full, or plan for a WORKFLOW.md.",
)

provider_options = together(
    click.option(
        "--provider",
        metavar="TYPE",
        callback=_provider,
        shell_complete=_complete_provider,
        help=f"The model provider: {', '.join(get_args(ProviderType))}, or a plug-in.",
    ),
    click.option("--model", metavar="NAME", help="The provider's model."),
    click.option("--base-url", metavar="URL", help="The provider's address."),
    click.option("--config", metavar="FILE", help="A config file to override your settings."),
)

model_options = together(
    provider_options,
    click.option("--script", metavar="FILE", help="Replies for the scripted provider."),
    click.option(
        "--budget",
        metavar="KEY=N",
        multiple=True,
        callback=_budget,
        help="Stop at usd=5, tokens=2000000 or seconds=8h. Repeatable.",
    ),
)
