"""Keeps a rented box from billing for nothing: `--terminate`, its watchdog, and reminders."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from saage.errors import UsageError
from saage.remote.protocol import (
    Connection,
    Placement,
    RunState,
    Say,
    Secrets,
    Shutdown,
    StartEngine,
    StartWatchdog,
    Unreachable,
)
from saage.remote.s3 import storage_settings
from saage.remote.ssh import connect
from saage.remote.targets import Target, all_targets
from saage.values import duration


def with_shutdown(
    placement: Placement, target: Target, terminate: bool, idle: float | None, say: Say
) -> Placement:
    """Apply `--terminate`. The Lambda key is tried now, so that a bad one is found at once."""
    if not terminate:
        if idle is not None:
            raise UsageError("--idle goes with --terminate")
        return replace(placement, ends_instance=None)
    from saage.remote.lambda_cloud import Lambda

    if target.instance is None:
        raise UsageError(f"--terminate: {target.name} was not made by `saage remote spawn`")
    Lambda().instances()
    idle = placement.idle_seconds if idle is None else idle
    when = f"the run has completed or failed, or it has been idle for {duration(idle)}"
    if storage_settings():
        say(f"{target.name} terminates itself once {when}; --idle sets that time")
    else:
        say(
            f"warning: with no [storage], {target.name} has the only copy of the run, and cannot "
            f"terminate itself. It bills until the first `saage remote fetch` after {when}"
        )
    return replace(placement, ends_instance=target.instance, idle_seconds=idle)


def start_watchdog(connection: Connection, target: Target, request: StartEngine) -> None:
    """A run without `--terminate` needs one too, since another run's watchdog may end the box."""
    if target.instance is None:
        return
    watchdog = StartWatchdog(request.placement, request.secrets.environment)
    if request.placement.ends_instance and (storage := request.secrets.storage):
        from saage.remote.lambda_cloud import Lambda

        cloud = Lambda()
        watchdog = replace(watchdog, storage=storage, cloud_key=cloud.key, cloud_url=cloud.url)
    connection.call(watchdog)


@contextmanager
def ended_if_refused(target: Target, placement: Placement, say: Say) -> Iterator[None]:
    """Start the watchdog even if the start is refused, or the box would bill for ever."""
    try:
        yield
    except Unreachable:
        raise
    except UsageError:
        try:
            if placement.ends_instance and (storage := storage_settings()):
                placement = replace(placement, placement_id=os.urandom(4).hex())
                with connect(target, say, patience=10) as connection:
                    start_watchdog(
                        connection, target, StartEngine(placement, "run", Secrets(storage=storage))
                    )
        except UsageError as error:
            say(f"warning: {target.name} may not terminate itself: {error}")
        raise


def describe_shutdown(shutdown: Shutdown, run_id: str) -> str:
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


def say_billing(
    target: str, say: Say, state: RunState | None = None, *, may_be_gone: bool = False
) -> None:
    """Remind the user of a rented box that continues billing."""
    if (box := all_targets().get(target)) is None or box.instance is None:
        return
    from saage.remote.instances import forget_if_ended

    if may_be_gone and forget_if_ended(box):
        say(f"{target} is terminated, and no longer bills")
        return
    say(f"{target} still bills ${box.hourly_usd:.2f} an hour: saage remote terminate {target}")
    if state and state.shutdown:
        say(describe_shutdown(state.shutdown, state.run_id))
