"""A handoff: check the flow, pack it, push it and start it."""

from __future__ import annotations

import asyncio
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

from saage.engine.open_run import checked
from saage.engine.options import RunOptions, start_of
from saage.engine.run_context import Hooks, RunContext
from saage.errors import StepError, UsageError
from saage.remote.auto_terminate import (
    describe_shutdown,
    ended_if_refused,
    start_watchdog,
    with_shutdown,
)
from saage.remote.control import engine_request, start_engine
from saage.remote.git_bundle import Dirty
from saage.remote.pack import Pack, placed
from saage.remote.protocol import Connection, Discard, Placement, Push, Say, Unreachable
from saage.remote.remote_run import Handoff, RemoteRun
from saage.remote.s3 import storage_settings
from saage.remote.secrets import Needs, loopback_urls
from saage.remote.ssh import connect
from saage.remote.targets import Target, find_target
from saage.runs.folder import RunFolder
from saage.spec import knobs, steps
from saage.spec.flow import Flow
from saage.spec.loader import Found, load_flow

_PASSED_ON = ("knobs", "venv", "provider", "model", "base_url", "budget", "mode")


@dataclass(frozen=True)
class HandoffFlags:
    target: str
    options: RunOptions = field(default_factory=lambda: RunOptions())
    env: Sequence[str] = ()
    include: Sequence[str] = ()
    ws_setup: str | None = None
    need_gpu: bool = False
    dirty: Dirty = "abort"
    terminate: bool = False
    idle: float | None = None


def hand_off(source: str, flags: HandoffFlags, say: Say) -> RemoteRun:
    """Returns once the box's engine has the run. A refusal leaves nothing behind."""
    target = find_target(flags.target)
    storage_settings()
    placement = Placement("", os.urandom(4).hex(), "", None, hourly_usd=target.hourly_usd)
    placement = with_shutdown(placement, target, flags.terminate, flags.idle, say)
    with ended_if_refused(target, placement, say):
        return _hand_off(source, flags, target, placement, say)


def _hand_off(
    source: str, flags: HandoffFlags, target: Target, placement: Placement, say: Say
) -> RemoteRun:
    run, needs, options = _checked(source, flags, say)
    workspace = Path(run.settings.workspace)
    with tempfile.TemporaryDirectory(prefix="saage-") as scratch, _new_run(flags) as folder:
        pack = Pack(run.flow, workspace, Path(scratch), flags.dirty, say)
        pack.include(flags.include)
        if run.models.script:
            pack.include([run.models.script_file])
        repository = pack.repository
        placement = replace(
            placement,
            run_id=folder.id,
            workspace=placed(workspace),
            repository=placed(repository.top) if repository else None,
            artifacts=_globs(run.flow, "artifacts"),
            keep=_globs(run.flow, "keep"),
            setup=flags.ws_setup,
        )
        handoff = Handoff(placement, target.name, needs, time.time())
        if repository is not None:
            refs = repository.refs | ({"HEAD": repository.head} if repository.head else {})
            top, head = str(repository.top), repository.sent_head
            handoff = replace(handoff, repository=top, refs=refs, sent_head=head)
        remote_run = RemoteRun(folder, handoff)
        request = engine_request(handoff, "run", options)
        with connect(target, say, need_gpu=flags.need_gpu) as connection:
            start_watchdog(connection, target, request)
            _push(connection, remote_run, pack, target, say)
            try:
                shutdown = start_engine(connection, remote_run, request).shutdown
            except Unreachable:
                raise
            except KeyboardInterrupt:
                say(f"the run continues; to stop it: saage remote kill {folder.id}")
                raise
            except UsageError:
                shutil.rmtree(folder.remote)
                with suppress(UsageError):
                    connection.call(Discard((folder.id,)))
                raise
    if shutdown and not placement.ends_instance:
        when = describe_shutdown(shutdown, remote_run.id)
        say(f"{target.name} has a run with --terminate: {when}")
    return remote_run


@contextmanager
def _new_run(flags: HandoffFlags) -> Iterator[RunFolder]:
    """A new run's folder, which is removed again unless the run reached the box."""
    folder = RunFolder.create(flags.options.get("run_id"))
    if folder.is_remote or folder.ledger.exists():
        raise UsageError(f"run {folder.id} exists already; choose another --run-id")
    with folder.owned():
        try:
            yield folder
        finally:
            if not folder.is_remote:
                shutil.rmtree(folder.path, ignore_errors=True)


def _push(
    connection: Connection, remote_run: RemoteRun, pack: Pack, target: Target, say: Say
) -> None:
    connection.call(Push(remote_run.placement, pack.repository.settings if pack.repository else {}))
    size = pack.send(connection)
    remote_run.save(replace(remote_run.handoff, arrived_ns=connection.receive(int)))
    shown = f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.1f} kB"
    say(f"sent {shown} to {target.name}")


def _checked(
    source: str, flags: HandoffFlags, say: Say
) -> tuple[RunContext, Needs, dict[str, Any]]:
    """Run all the checks of `saage run` locally, before connecting to the remote machine."""
    start, needs = start_of(source, flags.options), Needs().with_env(flags.env)
    found: Found = {}
    start = replace(start, sets=list(map(knobs.with_file_read, start.sets)))
    flow = load_flow(source, given=start.names, found=found)
    with _exported(needs.variables):
        run, _, _ = checked(start, flow, Hooks(), elsewhere=True)
    asyncio.run(run.aclose())
    for problem in flow.warnings:
        say(str(problem))
    for address in loopback_urls(run.models.specs):
        say(f"warning: the provider at {address} will be looked for on the remote machine itself")
    agents = [
        s for each in flow.with_subflows() for s in each.steps() if isinstance(s, steps.Agent)
    ]
    needs = replace(
        needs,
        secrets=tuple({*run.environments.secrets, *needs.secrets}),
        mcp_servers=tuple({name for step in agents for name in step.mcp}),
        config=run.settings.config,
    )
    options = {k: v for k, v in flags.options.items() if k in _PASSED_ON and v is not None}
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
    return run, needs.with_providers(run.models.specs).with_prices(run.models.specs), options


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
    from saage.workspace.protect import Globs

    owners: list[object] = []
    for each in flow.with_subflows():
        owners += [each.spec, *each.steps(), *(step.worktree for step in each.steps())]
    globs = tuple(glob for owner in owners for glob in getattr(owner, key, ()))
    try:
        Globs(globs)
    except StepError as error:
        raise UsageError(str(error).replace("a `protect` glob", f"a glob in `{key}`")) from None
    return globs
