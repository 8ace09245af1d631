"""The options of a start or a resume as callers write them, and as the engine takes them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from saage.config import ProviderSpec
from saage.engine.resume import Resume
from saage.engine.run_context import Hooks, Person
from saage.engine.start import Place, Source, Start
from saage.errors import UsageError
from saage.providers.base import Provider
from saage.runs.budget import parse_budget
from saage.runs.history import History
from saage.runs.recorder import Listener
from saage.runs.records import Mode


class Options(TypedDict, total=False):
    provider: str | Mapping[str, Any] | Provider | None  # a type, its settings, or your own model
    model: str | None
    base_url: str | None
    script: Place
    config: Place
    budget: Mapping[str, float | str]
    tools: Sequence[Callable[..., Any]]
    person: Person | None
    on_event: Listener | None
    on_open: Callable[[History], object] | None


class RunOptions(Options, total=False):
    knobs: Mapping[str, Any]
    sets: Sequence[str]
    workspace: Place
    venv: Place
    mode: Mode | None  # by default plan for a WORKFLOW.md, and otherwise full
    run_id: str | None


class ResumeOptions(Options, total=False):
    force: bool
    from_step: str | None
    detach: bool  # go on in a process that outlives this one, and return at once


def hooks_of(options: Options, detached: bool | None = False) -> Hooks:
    provider = options.get("provider")
    hooks = Hooks(
        on_open=options.get("on_open"),
        on_event=options.get("on_event"),
        tools=options.get("tools", ()),
        provider=None if isinstance(provider, (str, Mapping)) else provider,
        person=options.get("person"),
    )
    if inspect.iscoroutinefunction(hooks.on_event):
        raise UsageError("on_event is called between effects, so it must be a plain function")
    if detached and (hooks.tools or hooks.provider):
        raise UsageError("a detached run cannot use this process's tool functions or provider")
    return Hooks() if detached else hooks


def start_of(flow: Source, options: RunOptions) -> Start:
    own = {k: v for k, v in options.items() if k not in Options.__annotations__}
    return Start(flow, **own, **_shared(options))  # type: ignore[arg-type]


def resume_of(options: ResumeOptions) -> tuple[Resume, Hooks]:
    resume = Resume(options.get("force", False), options.get("from_step"), **_shared(options))
    return resume, hooks_of(options, options.get("detach"))


def _shared(options: Options) -> dict[str, Any]:
    """The options that a start and a resume both take."""
    provider, script = options.get("provider"), options.get("script")
    written = dict(provider) if isinstance(provider, Mapping) else {}
    if isinstance(provider, str) or (script and provider is None):
        written["type"] = provider or "scripted"
    if script and written.get("type") != "scripted":
        raise UsageError("--script goes with the scripted provider, and no other")
    flags = {"model": options.get("model"), "base_url": options.get("base_url")}
    try:
        spec = msgspec.convert(written | {k: v for k, v in flags.items() if v}, ProviderSpec)
    except msgspec.ValidationError as error:
        raise UsageError(f"provider: {error}") from None
    budget = parse_budget(f"{key}={limit}" for key, limit in options.get("budget", {}).items())
    return {"provider": spec, "script": script, "config": options.get("config"), "budget": budget}
