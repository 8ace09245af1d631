"""Answers requests over ssh's stdin and stdout, until the other end leaves."""

from __future__ import annotations

import fcntl
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from saage.errors import UsageError
from saage.files import remove
from saage.remote import protocol
from saage.remote.checkpoint_mirror import LOGS, SNAPSHOT_LOG
from saage.remote.host.layout import HostedRun, box_root, locked
from saage.remote.host.watchdog import Box
from saage.remote.protocol import BLOCK, Connection, Unreachable

_STARTS = (
    protocol.StartWatchdog,
    protocol.Push,
    protocol.Restore,
    protocol.StartEngine,
    protocol.UndoChanges,
)


class _Terminated(UsageError):
    pass


def serve() -> None:
    if sys.argv[1:] == ["watchdog"]:
        from saage.remote.host.watchdog import watch

        return watch()
    root = Path.home().resolve() / "saage-remote"
    os.environ["SAAGE_HOME"] = str(root / "home")
    os.environ["SAAGE_ON_BOX"] = "1"  # snapshots then leave out files that hold a secret
    os.environ["GIT_CEILING_DIRECTORIES"] = str(root)  # a home folder may be a repository
    connection = Connection(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # a stray print must not garble the replies
    hosted_runs: dict[str, HostedRun] = {}  # a claim lasts from a push to the start that follows it
    with suppress(Unreachable), ExitStack() as held:  # locks last as long as the connection
        while True:
            asked = connection.receive_bytes(skip_stream=True)
            request = msgspec.json.decode(asked, type=protocol.AnyRequest)
            try:
                if isinstance(request, _STARTS):
                    held.enter_context(_starting())
                if isinstance(request, protocol.RunRequest):
                    run_id = request.placement.run_id
                    hosted = hosted_runs.setdefault(run_id, HostedRun(run_id))
                    _handle_run_request(connection, hosted, request)
                elif isinstance(request, protocol.Discard):
                    _discard(request, hosted_runs)
                    connection.send(None)
                elif isinstance(request, protocol.Reserve):
                    held.enter_context(Box().lock(fcntl.LOCK_EX))
                    connection.send(Box().is_due())
                elif isinstance(request, protocol.Terminated):
                    Box().terminated.touch()
                    connection.send(None)
                else:
                    connection.send([hosted.state() for hosted in HostedRun.all()])
            except Unreachable:
                raise
            except (UsageError, OSError) as error:
                said = (
                    UsageError(f"on the remote: {error}") if isinstance(error, OSError) else error
                )
                connection.refuse(said, is_missing=isinstance(error, _Terminated))


@contextmanager
def _starting() -> Iterator[None]:
    """Keep the machine from terminating during a start, or refuse if it has terminated already."""
    box = Box()
    box.mark_active()  # first, so that a watchdog that is still saving the runs gives way
    with box.lock(fcntl.LOCK_SH):
        if box.terminated.exists():
            raise _Terminated("the machine has been terminated, and is shutting down")
        try:
            yield
        finally:
            box.mark_active()


def _handle_run_request(
    connection: Connection, hosted: HostedRun, request: protocol.RunRequest
) -> None:
    """Each request loads only what it needs, since `status` must be quick."""
    if isinstance(request, protocol.StartWatchdog):
        from saage.remote.host.watchdog import start_watchdog

        start_watchdog(request)
        return connection.send(None)
    if isinstance(request, (protocol.Push, protocol.Restore)):
        from saage.remote.host import unpack

        if isinstance(request, protocol.Push):
            return unpack.receive_push(connection, hosted, request)
        return unpack.receive_checkpoint(connection, hosted, request)
    placement = hosted.placement()
    if placement is None or placement.placement_id != request.placement.placement_id:
        gone = UsageError(f"the machine no longer has run {hosted.run.id}")
        return connection.refuse(gone, is_missing=True)
    match request:
        case protocol.StartEngine():
            from saage.remote.host.daemon import start_daemon

            start_daemon(connection, hosted, request)
        case protocol.Sync():
            _sync(connection, hosted, request)
        case protocol.Wait():
            connection.send(_wait(hosted, request))
        case protocol.Watch():
            from saage.remote.host.run_log import send_log

            send_log(connection, hosted, request)
        case protocol.Fetch():
            _fetch(connection, hosted, request)
        case protocol.ShowChanges() | protocol.UndoChanges():
            from saage.remote.host.changes import answer_about_changes

            answer_about_changes(connection, hosted, request)
    return None


def _sync(connection: Connection, hosted: HostedRun, sync: protocol.Sync) -> None:
    state = hosted.state()
    shutdown = Box().shutdown(may_end_early=sync.placement.ends_instance is not None)
    connection.send(replace(state, shutdown=shutdown))
    if state.info is None:
        return
    with hosted.run.ledger.open("rb") as ledger:
        ledger.seek(max(sync.size - protocol.TAIL_BYTES, 0))
        tail = ledger.read(min(sync.size, protocol.TAIL_BYTES))
        is_prefix = hashlib.sha256(tail).hexdigest() == sync.tail
        connection.send(ledger.seek(sync.size if is_prefix else 0))
        connection.send_stream(iter(partial(ledger.read, BLOCK), b""))
    if sync.logs is not None:
        for name in (SNAPSHOT_LOG, *(LOGS + name for name in os.listdir(hosted.run.logs))):
            log = hosted.path_of(name)
            with suppress(FileNotFoundError, IsADirectoryError), log.open("rb") as file:
                if sync.logs.get(name) != log.stat().st_size:
                    connection.send(name)
                    connection.send_stream(iter(partial(file.read, BLOCK), b""))
    connection.send("")


def _wait(hosted: HostedRun, wait: protocol.Wait) -> bool:
    give_up = time.monotonic() + 1
    while time.monotonic() < give_up:
        status = hosted.state().status
        if status not in ("running", "preparing"):
            return True
        if status == "running" and wait.or_gate and next(_polls(hosted)) is not None:
            return True
        time.sleep(0.2)
    return False


@cache
def _polls(hosted: HostedRun) -> Iterator[object]:
    """One for the whole connection, so that each poll reads only the ledger's new records."""
    from saage.engine.local_runs import poll_run

    return poll_run(hosted.run)


def _fetch(connection: Connection, hosted: HostedRun, fetch: protocol.Fetch) -> None:
    from saage.remote.host.upload import current_manifest

    while (
        hosted.mirror().manifest() is None and hosted.run.is_live() and not hosted.state().problem
    ):
        time.sleep(0.05)  # the first checkpoint is being taken
    os.environ.update(fetch.environment)
    if fetch.catch_up:
        from saage.remote.host.checkpoints import catch_up

        catch_up(hosted, fetch.placement)
    else:
        hosted.record_last_changes()
    with hosted.using_mirror() as mirror:
        manifest = current_manifest(hosted, fetch.placement, mirror, whole=fetch.whole)
        if manifest is None:
            why = hosted.state().problem or "it has not begun"
            raise UsageError(f"run {hosted.run.id} has nothing to fetch: {why}")
        connection.send(manifest)
        mirror.serve(connection)
    hosted.mark_copied(manifest)
    hosted.prune_mirror()
    connection.send(None)


def _discard(request: protocol.Discard, hosted_runs: dict[str, HostedRun]) -> None:
    for hosted in HostedRun.all():
        if hosted.run.id in request.run_ids:
            hosted = hosted_runs.get(hosted.run.id, hosted)
            hosted.claim(wait=False)
            remove(hosted.run.path, must=True)
            remove(hosted.path, must=True)
    with suppress(FileNotFoundError), locked(box_root() / "install.lock", fcntl.LOCK_EX) as is_free:
        if request.installs and is_free:
            _discard_installs()


def _discard_installs() -> None:
    for requirements in box_root().glob("code/*/requirements.txt"):
        with locked(requirements, fcntl.LOCK_EX) as is_unused:
            if is_unused:
                remove(requirements.parent, must=True)
    used = {link.resolve() for link in box_root().glob("code/*/env")}
    for venv in box_root().glob("envs/*"):
        if venv.resolve() not in used:
            remove(venv, must=True)
