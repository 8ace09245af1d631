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
from saage.remote.connection import BLOCK, Unreachable, Wire
from saage.remote.host.idle import Box
from saage.remote.host.layout import Berth, box_root, locked

_STARTS = (protocol.StartWatchdog, protocol.Push, protocol.Restore, protocol.Order)


class _Terminated(UsageError):
    pass


def serve() -> None:
    if sys.argv[1:] == ["watchdog"]:
        from saage.remote.host.watchdog import watch

        return watch()
    root = Path.home().resolve() / "saage-remote"
    os.environ["SAAGE_HOME"] = str(root / "home")
    os.environ["GIT_CEILING_DIRECTORIES"] = str(root)  # a home folder may be a repository
    wire = Wire(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # a stray print must not garble the wire
    berths: dict[str, Berth] = {}  # a claim lasts from a push to the order that follows it
    with suppress(Unreachable), ExitStack() as held:  # locks last as long as the connection
        while True:
            asked = wire.receive_bytes(skip_stream=True)
            request = msgspec.json.decode(asked, type=protocol.AnyRequest)
            try:
                if isinstance(request, _STARTS):
                    held.enter_context(_starting())
                if isinstance(request, protocol.RunRequest):
                    run_id = request.job.run_id
                    _about_run(wire, berths.setdefault(run_id, Berth(run_id)), request)
                elif isinstance(request, protocol.Discard):
                    _discard(request, berths)
                    wire.send(None)
                elif isinstance(request, protocol.Reserve):
                    held.enter_context(Box().lock(fcntl.LOCK_EX))
                    wire.send(Box().is_due())
                elif isinstance(request, protocol.Terminated):
                    Box().terminated.touch()
                    wire.send(None)
                else:
                    wire.send([berth.standing() for berth in Berth.all()])
            except Unreachable:
                raise
            except (UsageError, OSError) as error:
                said = f"on the box: {error}" if isinstance(error, OSError) else str(error)
                wire.refuse(said, is_missing=isinstance(error, _Terminated))


@contextmanager
def _starting() -> Iterator[None]:
    """A start either keeps the box from ending, or is refused before it has changed anything."""
    box = Box()
    box.mark_active()  # first, so that a watchdog that is still saving the runs gives way
    with box.lock(fcntl.LOCK_SH):
        if box.terminated.exists():
            raise _Terminated("the box has been terminated, and is shutting down")
        try:
            yield
        finally:
            box.mark_active()


def _about_run(wire: Wire, berth: Berth, request: protocol.RunRequest) -> None:
    """Each request loads only what it needs, since `status` must be quick."""
    if isinstance(request, protocol.StartWatchdog):
        from saage.remote.host.watchdog import start_watchdog

        start_watchdog(request)
        return wire.send(None)
    if isinstance(request, (protocol.Push, protocol.Restore)):
        from saage.remote.host import unpack

        if isinstance(request, protocol.Push):
            return unpack.receive_push(wire, berth, request)
        return unpack.receive_checkpoint(wire, berth, request.job)
    if (job := berth.job()) is None or job.stint != request.job.stint:
        return wire.refuse(f"the box no longer has run {berth.run.id}", is_missing=True)
    match request:
        case protocol.Order():
            from saage.remote.host.daemon import carry_out

            carry_out(wire, berth, request)
        case protocol.Look():
            _look(wire, berth, request)
        case protocol.Wait():
            wire.send(_wait(berth, request))
        case protocol.Watch():
            from saage.remote.host.log import tell_log

            tell_log(wire, berth, request)
        case protocol.Fetch():
            _fetch(wire, berth, request)
    return None


def _look(wire: Wire, berth: Berth, look: protocol.Look) -> None:
    standing = berth.standing()
    shutdown = Box().shutdown(may_end_early=look.job.ends_instance is not None)
    wire.send(replace(standing, shutdown=shutdown))
    if standing.info is None:
        return
    with berth.run.ledger.open("rb") as ledger:
        ledger.seek(max(look.size - protocol.TAIL_BYTES, 0))
        tail = ledger.read(min(look.size, protocol.TAIL_BYTES))
        wire.send(ledger.seek(look.size if hashlib.sha256(tail).hexdigest() == look.tail else 0))
        wire.send_all(iter(partial(ledger.read, BLOCK), b""))
    wanted = [] if look.logs is None else list(berth.run.logs.iterdir())
    for log in wanted:
        with suppress(FileNotFoundError, IsADirectoryError), log.open("rb") as file:
            if (look.logs or {}).get(log.name) != log.stat().st_size:
                wire.send(log.name)
                wire.send_all(iter(partial(file.read, BLOCK), b""))
    wire.send("")


def _wait(berth: Berth, wait: protocol.Wait) -> bool:
    give_up = time.monotonic() + 1
    while time.monotonic() < give_up:
        if not berth.has_begun():
            is_over = not (berth.is_claimed() or berth.has_begun())
        elif wait.or_gate:
            is_over = next(_polls(berth)) is not None
        else:
            is_over = not berth.run.is_live()
        if is_over:
            return True
        time.sleep(0.1)
    return False


@cache
def _polls(berth: Berth) -> Iterator[object]:
    """One for the whole connection, so that each poll reads only the ledger's new records."""
    from saage.engine.control import poll_run

    return poll_run(berth.run)


def _fetch(wire: Wire, berth: Berth, fetch: protocol.Fetch) -> None:
    from saage.remote.host.upload import up_to_now

    while (
        berth.mirror().manifest() is None and berth.run.is_live() and not berth.standing().problem
    ):
        time.sleep(0.05)  # the first checkpoint is being taken
    if fetch.environment is not None:
        from saage.remote.host.last_checkpoint import catch_up

        os.environ.update(fetch.environment)
        catch_up(berth, fetch.job)
    with berth.using_mirror() as mirror:
        if (manifest := up_to_now(berth, fetch.job, mirror, whole=fetch.whole)) is None:
            why = berth.standing().problem or "it has not begun"
            raise UsageError(f"run {berth.run.id} has nothing to fetch: {why}")
        wire.send(manifest)
        mirror.serve(wire)
    berth.mark_copied(manifest)
    berth.prune_mirror()
    wire.send(None)


def _discard(request: protocol.Discard, berths: dict[str, Berth]) -> None:
    for berth in Berth.all():
        if berth.run.id in request.run_ids:
            berth = berths.get(berth.run.id, berth)
            berth.claim(wait=False)
            remove(berth.run.path, must=True)
            remove(berth.path, must=True)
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
