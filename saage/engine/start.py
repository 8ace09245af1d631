"""Begins a run."""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from saage import __version__
from saage.config import ProviderSpec, load_config
from saage.engine.recorder_setup import fingerprint, open_run, recording
from saage.engine.run_context import Hooks, RunContext
from saage.errors import UsageError
from saage.masking import MASK, Masker
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.records import FORMAT, Mode, RunCreated, Settings
from saage.spec import catalog, knobs
from saage.spec.flow import Budget, Flow
from saage.spec.loader import Found, load_flow
from saage.values import plain

Source = str | os.PathLike[str] | Mapping[str, Any]
Place = str | os.PathLike[str] | None

DICT_FLOW = "flow.json"  # where a flow that was given as a dict is kept, for its resume


@dataclass(frozen=True)
class Start:
    source: Source | Flow
    knobs: Mapping[str, Any] = field(default_factory=dict)
    sets: Sequence[str] = ()  # `key=value`, as typed
    workspace: Place = None
    venv: Place = None
    provider: ProviderSpec = field(default_factory=ProviderSpec)
    script: Place = None
    config: Place = None
    budget: Budget = field(default_factory=Budget)
    mode: Mode | None = None
    run_id: str | None = None
    runs: Path | None = None  # where the run is kept, if not among the user's own
    found: Found | None = None

    @property
    def names(self) -> list[str]:
        """Those of the knobs that it gives."""
        return [*self.knobs, *knobs.names_in(self.sets)]


@asynccontextmanager
async def started(start: Start, hooks: Hooks) -> AsyncIterator[RunContext]:
    """Check everything, then make the run and own it. A refusal leaves nothing behind."""
    source = os.fspath(start.source) if isinstance(start.source, os.PathLike) else start.source
    found = start.found or {}  # kept, so that a name means the same file when the run is resumed
    load = partial(load_flow, given=start.names, extra_tools=hooks.tool_names, found=found)
    flow = source if isinstance(source, Flow) else load(source)
    run, given, values = checked(start, flow, hooks, found=found or None)
    if isinstance(source, Mapping):
        _check_storable("the flow", source, run.masker)
    make_workspace(run.settings.workspace)
    folder = RunFolder.create(start.run_id, start.runs)
    with folder.owned():
        history = History()
        if any(history.is_started for _ in history.follow(LedgerReader(folder))):
            raise UsageError(
                f"run {folder.id} exists already. "
                f"Continue it with `saage resume {folder.id}`, or choose another --run-id."
            )
        async with recording(run, folder, History(), size=0) as recorder:
            if isinstance(source, Mapping):
                (folder.path / DICT_FLOW).write_text(json.dumps(source, default=plain))
            created = RunCreated(
                format=FORMAT,
                version=__version__,
                run_id=folder.id,
                flow=flow.name,
                flow_path=str(flow.path) if flow.path else None,
                flow_dir=str(flow.folder),
            )
            recorder.append(created)
            open_run(run, fingerprint(flow), given, values, {})
            yield run


def checked(
    start: Start, flow: Flow, hooks: Hooks, *, found: Found | None = None, elsewhere: bool = False
) -> tuple[RunContext, dict[str, Any], dict[str, Any]]:
    """The run's services, the knobs given and the store's first values; or else a refusal."""
    typed = {**start.knobs, **knobs.parse_sets(flow, start.sets)}  # once: `@file` may be a pipe
    settings = replace(
        _settings(start, flow, typed), own_provider=hooks.provider is not None, found=found
    )
    run = RunContext(flow, settings, hooks, elsewhere=elsewhere)
    given = {**(run.models.script.set if run.models.script else {}), **typed}
    values = knobs.first_values(flow, given)
    for name, value in values.items():
        _check_storable(f"the knob '{name}'", value, run.masker)
    return run, given, values


def _check_storable(what: str, value: object, masker: Masker) -> None:
    """The ledger would change anything else, and the run would go on with the changed value."""

    def other(part: object) -> object:
        if isinstance(part, Mapping):
            return dict(part)
        return os.fspath(part)  # type: ignore[call-overload]

    try:
        text = json.dumps(value, default=other, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{what} must be made of text, numbers, lists and dicts") from None
    if found := masker.found_in_json(text.encode(errors="replace")) and MASK.search(
        masker.text(text)
    ):
        raise UsageError(
            f"{what} holds a secret, which would be stored as {found[0]}. "
            "Have the command read it instead: from its .env file, or from its variable, "
            "which you then list under `secrets`."
        )


def make_workspace(workspace: str) -> None:
    try:
        os.makedirs(workspace, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot make the workspace {workspace}: {error.strerror}; pass --workspace DIR"
        ) from None


def absolute(place: Place, base: Path = Path()) -> str | None:
    return None if place is None else str((base / os.path.expanduser(place)).resolve())


def _default_workspace(start: Start, flow: Flow, typed: Mapping[str, Any]) -> Path:
    if catalog.is_built_in(flow.folder) and _plays_own_script(start, flow):
        import tempfile

        # Those replies were written for the flow's example, and must not touch other files.
        return Path(tempfile.gettempdir(), f"saage-demo-{flow.name}-{os.urandom(5).hex()}")
    written, chosen = knobs.workspace(flow, {}), knobs.workspace(flow, typed)
    if chosen != written:
        return Path(chosen)  # a path that the user typed counts from the current folder
    if flow.path is None:
        return flow.folder / written
    if (origin := catalog.origin(flow.folder)) == "project":
        return Path() if flow.is_workflow_md else catalog.project_workspace(flow.folder, written)
    workspace = Path("." if origin == "built-in" else written)
    if workspace.resolve().is_relative_to(flow.folder):
        raise UsageError(
            f"{flow.name} is installed, so it does not work in its own folder, {flow.folder}; "
            "run it from another, or pass --workspace DIR"
        )
    return workspace


def _plays_own_script(start: Start, flow: Flow) -> bool:
    if script := absolute(start.script):
        return Path(script).is_relative_to(flow.folder)
    config = absolute(start.config)
    saved = load_config(Path(config) if config else None).provider
    return (start.provider.type or (saved and saved.type)) == "scripted"


def _settings(start: Start, flow: Flow, typed: Mapping[str, Any]) -> Settings:
    workspace = absolute(start.workspace) or str(_default_workspace(start, flow, typed).resolve())
    venv = os.path.expanduser(start.venv or flow.spec.venv)
    # --venv may be meant from the current folder, as a shell completes it, or from the workspace.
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
