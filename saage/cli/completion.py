"""What the shell offers for an argument."""

from __future__ import annotations

import click
from click.shell_completion import CompletionItem

from saage.runs.folder import RunFolder
from saage.spec import catalog


def run_ids(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return sorted(folder.id for folder in RunFolder.all() if folder.id.startswith(typed))


def flows(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """Names; or paths, once no name fits."""
    names = [CompletionItem(name) for name in catalog.names() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]
