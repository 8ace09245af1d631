"""`--terminate`: tells a rented box when to end, and the user when it will."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from saage.errors import UsageError
from saage.remote.connection import Say, Unreachable, Wire
from saage.remote.protocol import Job, Order, Secrets, Shutdown, StartWatchdog
from saage.remote.s3 import storage_settings
from saage.remote.ssh import connect
from saage.remote.targets import Target
from saage.runs.narration import duration


def with_shutdown(job: Job, target: Target, terminate: bool, idle: float | None, say: Say) -> Job:
    """The key is tried now, and not at the end of the night."""
    if not terminate:
        if idle is not None:
            raise UsageError("--idle goes with --terminate")
        return replace(job, ends_instance=None)
    from saage.remote.lambda_cloud import Lambda

    if target.instance is None:
        raise UsageError(f"--terminate: {target.name} was not made by `saage remote spawn`")
    Lambda().instances()
    idle = job.idle_seconds if idle is None else idle
    when = f"the run has completed or failed, or the box has been idle for {duration(idle)}"
    if storage_settings():
        say(f"{target.name} terminates itself once {when}; --idle sets that time")
    else:
        say(
            f"warning: with no [storage], {target.name} holds the only copy of the run, and cannot "
            f"terminate itself. It bills until the first `saage remote fetch` after {when}"
        )
    return replace(job, ends_instance=target.instance, idle_seconds=idle)


def start_watchdog(wire: Wire, target: Target, order: Order) -> None:
    """Also for a run without `--terminate`, since another run's may end the box."""
    if target.instance is None:
        return
    request = StartWatchdog(order.job, order.secrets.environment)
    if order.job.ends_instance and (storage := order.secrets.storage):
        from saage.remote.lambda_cloud import Lambda

        cloud = Lambda()
        request = replace(request, storage=storage, cloud_key=cloud.key, cloud_url=cloud.url)
    wire.send(request)
    wire.receive(object)


@contextmanager
def ended_if_refused(target: Target, job: Job, say: Say) -> Iterator[None]:
    """A refusal can come before the box has heard of `--terminate`."""
    try:
        yield
    except Unreachable:
        raise
    except UsageError:
        try:
            if job.ends_instance and (storage := storage_settings()):
                job = replace(job, stint=os.urandom(4).hex())
                with connect(target, say, patience=10) as wire:
                    start_watchdog(wire, target, Order(job, "run", Secrets(storage=storage)))
        except UsageError as error:
            say(f"warning: {target.name} may not terminate itself: {error}")
        raise


def outlook(shutdown: Shutdown, run_id: str) -> str:
    """When the box ends, in words."""
    idle = duration(shutdown.idle_seconds)
    if shutdown.seconds_left is None:
        when = f"once it has been idle for {idle}"
    elif shutdown.is_due:
        when = "now"
    else:
        when = f"in {duration(shutdown.seconds_left)}, when it has been idle for {idle}"
    if shutdown.is_automatic:
        return f"it terminates itself {when}"
    return f"it cannot terminate itself; `saage remote fetch {run_id}` does that {when}"
