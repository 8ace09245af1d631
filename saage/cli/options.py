"""Flags that several commands share, and what the shell offers for their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click
from click.shell_completion import CompletionItem

from saage.config.provider import ProviderType, provider_types, type_problem
from saage.runs.folder import RunFolder
from saage.runs.records import Mode
from saage.spec import catalog

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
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


mode_option: Callable[[Any], Any] = click.option(
    "--mode",
    type=click.Choice(get_args(Mode)),
    help="Limit agents' tools. By default full, or plan for a WORKFLOW.md.",
)

provider_options: Callable[[Any], Any] = together(
    click.option(
        "--provider",
        metavar="TYPE",
        callback=_provider,
        shell_complete=_complete_provider,
        help=f"Who answers: {', '.join(get_args(ProviderType))}, or a plug-in.",
    ),
    click.option("--model", metavar="NAME", help="The provider's model."),
    click.option("--base-url", metavar="URL", help="Where the provider is."),
    click.option("--config", metavar="FILE", help="An engine.yaml, over your saved settings."),
)

model_options: Callable[[Any], Any] = together(
    provider_options,
    click.option("--script", metavar="FILE", help="Replies for the scripted provider."),
    click.option(
        "--budget",
        metavar="KEY=N",
        multiple=True,
        callback=_budget,
        help="Halt at usd=5, tokens=2000000 or seconds=8h. Repeatable.",
    ),
)


def complete_run_id(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return sorted(folder.id for folder in RunFolder.all() if folder.id.startswith(typed))


def complete_flow(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """Names; or paths, once no name fits."""
    names = [CompletionItem(name) for name in catalog.names() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]
