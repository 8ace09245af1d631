"""The part of Home that starts a flow."""

from __future__ import annotations

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from saage.engine.options import Start, first_settings
from saage.errors import UsageError
from saage.masking import MASK
from saage.runs.records import Settings
from saage.server.flow_list import Listed
from saage.server.knob_fields import KnobField, fields_of
from saage.server.state import ServerState
from saage.spec.catalog import origin
from saage.values import as_json, listed


class Form(Struct):
    listed: Listed
    fields: list[KnobField]
    provider: str | None = None
    model: str | None = None
    budget: dict[str, str] = {}
    again: str = ""  # the run that it was filled from
    notes: list[str] = []

    @property
    def script_texts(self) -> dict[str, str]:
        """By the name of a field, what the flow's script would put there."""
        sets = self.listed.script_sets or {}
        return {
            f"overrides.{f.name}": f.text_of(sets[f.name]) for f in self.fields if f.name in sets
        }


def flows_part(state: ServerState, have: str, again: str) -> dict[str, Any]:
    """The values for flows.html. A page that has the flows gets only their version."""
    is_poll = "flows" in have.split()
    flows = state.flows.all(is_poll=is_poll)
    part: dict[str, Any] = {"flows_version": zlib.crc32(str([f.version for f in flows]).encode())}
    if is_poll:
        return part
    forms = {each.info.name: Form(each, fields_of(each.flow)) for each in flows}
    trouble = _fill_from_run(state, again, forms) if again else ""
    others = [each.info for each in flows if not each.is_chat]
    return part | {
        "has_flows": bool(others),
        "forms": list(forms.values()),
        "again_trouble": trouble,
        "has_built_in": any(origin(Path(info.path).parent) == "built-in" for info in others),
        "here_path": Path.cwd(),
        "flow_paths": state.settings.flow_paths,
    }


def _fill_from_run(state: ServerState, run_id: str, forms: dict[str, Form]) -> str:
    """Fill in the form of the run's flow with the run's values. Returns a message if it cannot."""
    try:
        with state.runs.get(run_id).view() as run:
            created, opened = run.report.history.created, run.report.history.opened
            values = dict(opened.knobs)
    except (UsageError, FileNotFoundError):
        return f"Run {run_id[:100]} cannot be run again, since it is gone or cannot be read."
    file = created.flow_path and Path(created.flow_path).resolve()
    same = [form for form in forms.values() if Path(form.listed.info.path).resolve() == file]
    form = same[0] if same else forms.get(created.flow)
    cannot = f"Run {run_id} cannot be run again, since its flow {created.flow}"
    if form is None:
        return f"{cannot} is gone, or is not among those that this server lists."
    if form.listed.is_chat:
        return f"Run {run_id} is a chat. Start another from the list below."
    if (flow := form.listed.flow) is None:
        return f"{cannot} has errors."
    gone = tuple(name for name in values if name not in flow.mentions)
    masked = [name for name, value in values.items() if MASK.search(as_json(value))]
    form.fields = fields_of(flow, {k: v for k, v in values.items() if k not in (*gone, *masked)})
    for field in form.fields:
        if field.name in masked:
            field.doubt = "That run's value contained a masked secret, so it is not filled in."
    settings, form.again = opened.settings, run_id
    form.provider, form.model = settings.provider.type, settings.provider.model
    limits = msgspec.to_builtins(settings.budget)
    form.budget = {key: str(limit).removesuffix(".0") for key, limit in limits.items()}
    notes = {
        f"It used another flow with this name, {created.flow_path or 'given in Python'}.": not same,
        f"The flow no longer has {listed(gone)}.": gone,
        f"This form cannot set its {listed(lost := _not_in_forms(settings))}.": lost,
    }
    form.notes = [note for note, applies in notes.items() if applies]
    if not (form.listed.is_built_in and form.provider == "scripted"):  # a demo gets a new folder
        with suppress(UsageError):
            here = first_settings(Start(flow), flow, values).workspace
            if here != (there := (settings.origin or settings).workspace):
                form.notes.append(f"It worked in {there}, but this one will work in {here}.")
    return ""


def _not_in_forms(settings: Settings) -> tuple[str, ...]:
    had = {
        "base URL": settings.provider.base_url,
        "script": settings.script,
        "settings file": settings.config,
        f"{settings.mode} mode": settings.mode,
        "worktree, so the new run changes the files themselves": settings.origin,
    }
    return tuple(name for name, value in had.items() if value)
