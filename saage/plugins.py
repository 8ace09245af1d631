"""Providers, tools and executors that installed packages add through entry points.

Reading entry points is slow, so callers come here only for a name that is not built in.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Literal

from saage.errors import UsageError, did_you_mean

Kind = Literal["provider", "tool", "executor"]


def installed(kind: Kind) -> list[str]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group=f"saage.{kind}s").names)


def name_problem(name: str, known: Collection[str]) -> str | None:
    """What is wrong with `name` as the type of a provider or an executor, if anything."""
    if name in known:
        return None
    hint = did_you_mean(name[:100].lower(), known) or "; if it is a plug-in, install its package"
    return f"must be one of {', '.join(known)}, not {name[:100]!r}{hint}"


def load(kind: Kind, name: str) -> Any:
    from importlib.metadata import entry_points

    found = {entry.value: entry for entry in entry_points(group=f"saage.{kind}s", name=name)}
    if not found:
        raise UsageError(f"the {kind} plug-in '{name}' is not installed; install its package")
    if len(found) > 1:
        raise UsageError(
            f"several packages add the {kind} '{name}' ({', '.join(sorted(found))}); "
            "uninstall all but one"
        )
    (entry,) = found.values()
    try:
        return entry.load()
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"the {kind} plug-in '{name}' ({entry.value}) failed to load: {error!r}"
        ) from None


def create(kind: Kind, name: str, *arguments: object) -> Any:
    """Call a plug-in's class or function, which refuses bad settings by raising."""
    factory = load(kind, name)
    try:
        return factory(*arguments)
    except Exception as error:
        raise UsageError(f"the {kind} plug-in '{name}' cannot be set up: {error!r}") from None
