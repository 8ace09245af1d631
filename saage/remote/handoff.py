"""A handoff: check the flow, pack it, push it and start it."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from saage.engine.options import RunOptions, start_of
from saage.engine.run_context import Hooks, RunContext
from saage.engine.start import checked
from saage.errors import UsageError
from saage.remote.bundle import Dirty
from saage.remote.connection import Say, Unreachable, Wire
from saage.remote.control import order_for, send_order
from saage.remote.pack import Parcel, placed
from saage.remote.protocol import Discard, Job, Push
from saage.remote.remote_run import Handoff, RemoteRun
from saage.remote.s3 import storage_settings
from saage.remote.secrets import Needs, loopback_urls
from saage.remote.shutdown import ended_if_refused, outlook, start_watchdog, with_shutdown
from saage.remote.ssh import connect
from saage.remote.targets import Target, find_target
from saage.runs.folder import RunFolder
from saage.spec import knobs, steps
from saage.spec.flow import Flow
from saage.spec.loader import Found, load_flow

_PASSED_ON = ("knobs", "venv", "provider", "model", "base_url", "budget", "mode")


@dataclass(frozen=True)
class Departure:
    target: str
    options: RunOptions = field(default_factory=lambda: RunOptions())
    env: Sequence[str] = ()
    include: Sequence[str] = ()
    ws_setup: str | None = None
    need_gpu: bool = False
    dirty: Dirty = "abort"
    terminate: bool = False
    idle: float | None = None


def hand_off(source: str, departure: Departure, say: Say) -> RemoteRun:
    """Returns once the box's engine has the run. A refusal leaves nothing behind."""
    target = find_target(departure.target)
    storage_settings()
    job = Job("", os.urandom(4).hex(), "", None, hourly_usd=target.hourly_usd)
    job = with_shutdown(job, target, departure.terminate, departure.idle, say)
    with ended_if_refused(target, job, say):
        return _hand_off(source, departure, target, job, say)


def _hand_off(source: str, departure: Departure, target: Target, job: Job, say: Say) -> RemoteRun:
    run, needs, options = _checked(source, departure, say)
    workspace = Path(run.settings.workspace)
    with tempfile.TemporaryDirectory(prefix="saage-") as scratch, _new_run(departure) as folder:
        parcel = Parcel(run.flow, workspace, Path(scratch), departure.dirty, say)
        parcel.include([*departure.include, *([run.models.script_file] * bool(run.models.script))])
        repository = parcel.repository
        job = replace(
            job,
            run_id=folder.id,
            workspace=placed(workspace),
            repository=placed(repository.top) if repository else None,
            artifacts=_globs(run.flow, "artifacts"),
            keep=_globs(run.flow, "keep"),
            setup=departure.ws_setup,
        )
        handoff = Handoff(job, target.name, needs, time.time())
        if repository is not None:
            refs = repository.refs | ({"HEAD": repository.head} if repository.head else {})
            top, head = str(repository.top), repository.sent_head
            handoff = replace(handoff, repository=top, refs=refs, sent_head=head)
        handed = RemoteRun(folder, handoff)
        order = order_for(handoff, "run", options)
        with connect(target, say, need_gpu=departure.need_gpu) as wire:
            start_watchdog(wire, target, order)
            _push(wire, handed, parcel, target, say)
            try:
                shutdown = send_order(wire, handed, order).shutdown
            except Unreachable:
                raise
            except KeyboardInterrupt:
                say(f"the box carries on; to stop it: saage remote kill {folder.id}")
                raise
            except UsageError:
                shutil.rmtree(folder.remote)
                with suppress(UsageError):
                    wire.send(Discard((folder.id,)))
                    wire.receive(object)
                raise
    if shutdown and not job.ends_instance:
        say(f"{target.name} has a run with --terminate: {outlook(shutdown, handed.id)}")
    return handed


@contextmanager
def _new_run(departure: Departure) -> Iterator[RunFolder]:
    """It is kept only once the box may have started it."""
    folder = RunFolder.create(departure.options.get("run_id"))
    taken = f"run {folder.id} exists already; choose another --run-id"
    if folder.is_remote or folder.ledger.exists():
        raise UsageError(taken)
    with folder.owned():
        try:
            yield folder
        finally:
            if not folder.is_remote:
                shutil.rmtree(folder.path, ignore_errors=True)


def _push(wire: Wire, handed: RemoteRun, parcel: Parcel, target: Target, say: Say) -> None:
    wire.send(Push(handed.job, parcel.repository.settings if parcel.repository else {}))
    wire.receive(object)
    size = parcel.send(wire)
    handed.save(replace(handed.handoff, arrived_ns=wire.receive(int)))
    shown = f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.1f} kB"
    say(f"sent {shown} to {target.name}")


def _checked(
    source: str, departure: Departure, say: Say
) -> tuple[RunContext, Needs, dict[str, Any]]:
    """All that `saage run` would refuse is refused here, before the box is touched."""
    start, needs = start_of(source, departure.options), Needs().with_env(departure.env)
    found: Found = {}
    start = dataclasses.replace(start, sets=list(map(knobs.with_file_read, start.sets)))
    flow = load_flow(source, given=start.names, found=found)
    with _exported(needs.variables):
        run, _, _ = checked(start, flow, Hooks(), elsewhere=True)
    asyncio.run(run.aclose())
    for problem in flow.warnings:
        say(str(problem))
    for address in loopback_urls(run.models.specs):
        say(f"warning: on the box, the provider at {address} means the box itself")
    agents = [
        s for each in flow.with_subflows() for s in each.steps() if isinstance(s, steps.Agent)
    ]
    needs = replace(
        needs,
        secrets=tuple({*run.environments.secrets, *needs.secrets}),
        mcp_servers=tuple({name for step in agents for name in step.mcp}),
        config=run.settings.config,
    )
    options = {k: v for k, v in departure.options.items() if k in _PASSED_ON and v is not None}
    options |= {
        "flow": placed(flow.path or ""),
        "sets": start.sets,
        "script": run.settings.script and placed(run.settings.script),
        "found": {
            placed(folder): {name: placed(path) for name, path in named.items()}
            for folder, named in found.items()
        },
    }
    if start.venv and Path(run.settings.venv).is_relative_to(run.settings.workspace):
        options["venv"] = Path(run.settings.venv).relative_to(run.settings.workspace).as_posix()
    return run, needs.with_providers(run.models.specs), options


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    """`--env` may give a secret or a key that the checks look for."""
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _globs(flow: Flow, key: str) -> tuple[str, ...]:
    from saage.errors import StepError
    from saage.workspace.protect.globs import Globs

    owners: list[object] = []
    for each in flow.with_subflows():
        owners += [each.spec, *each.steps(), *(step.worktree for step in each.steps())]
    globs = tuple(glob for owner in owners for glob in getattr(owner, key, ()))
    try:
        Globs(globs)
    except StepError as error:
        raise UsageError(str(error).replace("a `protect` glob", f"a glob in `{key}`")) from None
    return globs
