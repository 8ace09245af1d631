"""The options for starting, resuming and forking a run, and the settings made from them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from saage.config import ProviderSpec, load_config
from saage.engine.run_context import Hooks, Person
from saage.errors import UsageError
from saage.providers.base import Provider
from saage.runs.budget import overridden, parse_budget
from saage.runs.history import History
from saage.runs.recorder import Listener
from saage.runs.records import Mode, Settings
from saage.spec import catalog, knobs
from saage.spec.flow import Budget, Flow
from saage.spec.loader import Found

Source = str | os.PathLike[str] | Mapping[str, Any]
Place = str | os.PathLike[str] | None


class Options(TypedDict, total=False):
    provider: str | Mapping[str, Any] | Provider | None  # a type, its settings, or your own model
    model: str | None
    base_url: str | None
    script: Place
    config: Place
    budget: Mapping[str, float | str]
    knobs: Mapping[str, Any]
    sets: Sequence[str]
    tools: Sequence[Callable[..., Any]]
    person: Person | None
    on_event: Listener | None
    on_open: Callable[[History], object] | None


class RunOptions(Options, total=False):
    workspace: Place
    venv: Place
    mode: Mode | None  # by default plan for a WORKFLOW.md, and otherwise full
    run_id: str | None
    worktree: bool  # work on a copy of the workspace, until `apply_run`


class ForkOptions(Options, total=False):
    run_id: str | None
    detach: bool


class ResumeOptions(Options, total=False):
    force: bool
    from_step: str | None
    more: int | None  # further rounds for the run's last climb
    keep_files: bool  # with `from_step` or `more`, which otherwise rewind the files too
    detach: bool  # continue in a background process, and return at once


class _Request(Struct, frozen=True, kw_only=True):
    """What a start and a resume have in common."""

    knobs: Mapping[str, Any] = field(default_factory=dict)
    sets: Sequence[str] = ()  # `key=value`, as typed
    provider: ProviderSpec = field(default_factory=ProviderSpec)
    script: Place = None
    config: Place = None
    budget: Budget = field(default_factory=Budget)

    @property
    def names(self) -> dict[str, Any]:
        """The knobs that it sets, with their values as given."""
        return {**self.knobs, **knobs.names_in(self.sets)}


class Start(_Request, frozen=True):
    source: Source | Flow
    workspace: Place = None
    venv: Place = None
    mode: Mode | None = None
    run_id: str | None = None
    runs: Path | None = None  # where the run is kept, if not among the user's own
    found: Found | None = None
    worktree: bool = False


class Resume(_Request, frozen=True):
    force: bool = False
    from_step: str | None = None
    more: int | None = None
    finish: str | None = None  # the loop to finish; "" means the outermost running ones
    keep_files: bool = False
    to_cancel: bool = False  # an edited flow's `finally` runs, but the edit is not accepted
    is_fork: bool = False  # a fork's first opening, which uses the current flow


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
        raise UsageError("on_event is called between effects, so it cannot be async")
    if detached and (hooks.tools or hooks.provider):
        raise UsageError("a detached run cannot use this process's tool functions or provider")
    return Hooks() if detached else hooks


def start_of(flow: Source, options: RunOptions) -> Start:
    own = {k: v for k, v in options.items() if k not in Options.__annotations__}
    return Start(flow, **own, **_shared(options))  # type: ignore[arg-type]


def resume_of(options: ResumeOptions) -> tuple[Resume, Hooks]:
    more, redoes = options.get("more"), options.get("from_step") is not None
    if more is not None and more < 1:
        raise UsageError(f"--more must be 1 or more, not {more}")
    if more and redoes:
        raise UsageError("--more and --from cannot be used together")
    if options.get("keep_files") and not (redoes or more):
        raise UsageError(
            "--keep-files needs --from STEP or --more N; a plain resume does not rewind files"
        )
    own = {k: v for k, v in options.items() if k not in (*Options.__annotations__, "detach")}
    resume = Resume(**own, **_shared(options))  # type: ignore[arg-type]
    return resume, hooks_of(options, options.get("detach"))


def fork_of(options: ForkOptions) -> tuple[Resume, Hooks]:
    return Resume(is_fork=True, **_shared(options)), hooks_of(options, options.get("detach"))


def _shared(options: Options) -> dict[str, Any]:
    """The options that a start and a resume both take."""
    provider, script = options.get("provider"), options.get("script")
    written = dict(provider) if isinstance(provider, Mapping) else {}
    if isinstance(provider, str) or (script and provider is None):
        written["type"] = provider or "scripted"
    if script and written.get("type") != "scripted":
        raise UsageError("--script only works with the scripted provider")
    flags = {"model": options.get("model"), "base_url": options.get("base_url")}
    try:
        spec = msgspec.convert(written | {k: v for k, v in flags.items() if v}, ProviderSpec)
    except msgspec.ValidationError as error:
        raise UsageError(f"provider: {error}") from None
    budget = parse_budget(f"{key}={limit}" for key, limit in options.get("budget", {}).items())
    unchanged = {k: v for k, v in options.items() if k in ("knobs", "sets", "script", "config")}
    return unchanged | {"provider": spec, "budget": budget}


def first_settings(start: Start, flow: Flow, typed: Mapping[str, Any]) -> Settings:
    workspace = absolute(start.workspace) or str(_default_workspace(start, flow, typed).resolve())
    venv = os.path.expanduser(start.venv or flow.spec.venv)
    # --venv may be relative to the current folder, as a shell completes it, or to the workspace.
    is_from_here = start.venv and os.path.isdir(venv) and not Path(workspace, venv).is_dir()
    return Settings(
        workspace=workspace,
        venv=os.path.abspath(venv if is_from_here else os.path.join(workspace, venv)),
        provider=start.provider,
        script=absolute(start.script),
        config=absolute(start.config),
        budget=start.budget,
        mode=start.mode,
    )


def resumed_settings(earlier: Settings, resume: Resume) -> Settings:
    flags = resume.provider
    if flags.type in (None, earlier.provider.type):
        given = {k: v for k, v in msgspec.structs.asdict(flags).items() if v not in (None, (), {})}
        flags = replace(earlier.provider, **given)
    return replace(
        earlier,
        provider=flags,
        own_provider=earlier.own_provider and flags.type is None,
        script=absolute(resume.script) or (earlier.script if flags.type == "scripted" else None),
        config=absolute(resume.config) or earlier.config,
        budget=overridden(earlier.budget, resume.budget),
    )


def absolute(place: Place) -> str | None:
    return None if place is None else str(Path(os.path.expanduser(place)).resolve())


def _default_workspace(start: Start, flow: Flow, typed: Mapping[str, Any]) -> Path:
    if catalog.is_built_in(flow.folder) and _plays_own_script(start, flow):
        import tempfile

        # Those replies were written for the flow's example, and must not touch other files.
        return Path(tempfile.gettempdir(), f"saage-demo-{flow.name}-{os.urandom(5).hex()}")
    written, chosen = knobs.workspace(flow, {}), knobs.workspace(flow, typed)
    if chosen != written:
        return Path(chosen)  # a path that the user typed is relative to the current folder
    if flow.path is None:
        return flow.folder / written
    if (origin := catalog.origin(flow.folder)) == "project":
        return Path() if flow.is_workflow_md else catalog.project_workspace(flow.folder, written)
    workspace = Path("." if origin == "built-in" else written)
    if workspace.resolve().is_relative_to(flow.folder):
        raise UsageError(
            f"{flow.name} is installed, so it cannot run in its own folder, {flow.folder}; ",
            cli="run it from another folder, or pass --workspace DIR",
            web="start the server in another folder",
        )
    return workspace


def _plays_own_script(start: Start, flow: Flow) -> bool:
    if script := absolute(start.script):
        return Path(script).is_relative_to(flow.folder)
    config = absolute(start.config)
    saved = load_config(Path(config) if config else None).provider
    return (start.provider.type or (saved and saved.type)) == "scripted"
