"""Flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from saage.config import ProviderType
from saage.runs.records import Mode

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _budget(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in pairs)


mode_option: Callable[[Any], Any] = click.option(
    "--mode",
    type=click.Choice(get_args(Mode)),
    help="Limit agents' tools. By default full, or plan for a WORKFLOW.md.",
)

model_options: Callable[[Any], Any] = together(
    click.option("--provider", type=click.Choice(get_args(ProviderType)), help="Who answers."),
    click.option("--model", metavar="NAME", help="The provider's model."),
    click.option("--base-url", metavar="URL", help="Where the provider is."),
    click.option("--script", metavar="FILE", help="Replies for the scripted provider."),
    click.option("--config", metavar="FILE", help="An engine.yaml, over your saved settings."),
    click.option(
        "--budget",
        metavar="KEY=N",
        multiple=True,
        callback=_budget,
        help="Halt at usd=5, tokens=2000000 or seconds=8h. Repeatable.",
    ),
)
