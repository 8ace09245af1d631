"""Rents a Lambda Cloud machine as a target, and terminates it."""

from __future__ import annotations

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from saage.errors import UsageError, did_you_mean
from saage.remote.fetch import pull
from saage.remote.lambda_cloud import (
    KEY_VARIABLE,
    Instance,
    Lambda,
    Offer,
    Refused,
    Throttled,
    Unanswered,
)
from saage.remote.protocol import (
    Connection,
    Reserve,
    Say,
    Terminated,
    Unreachable,
)
from saage.remote.remote_run import RemoteRun
from saage.remote.ssh import connect, own_key, probe
from saage.remote.targets import Target, all_targets, check_name

NAME_PREFIX = "saage-"
_NO_CAPACITY = "instance-operations/launch/insufficient-capacity"
_SEARCH_SECONDS = 30  # for a machine whose launch went unanswered to show in the list


def spawn(name: str | None, gpu: str | None, region: str | None, wait: float, say: Say) -> Target:
    """If this fails or is interrupted after the launch, the machine is terminated."""
    name = name or f"lambda-{os.urandom(2).hex()}"
    check_name(name)
    if name in all_targets():
        raise UsageError(f"there is a target '{name}' already; choose another --name")
    cloud, key = Lambda(), own_key()
    offer, regions = _choose(cloud.offers(), gpu, region)
    kind = offer.instance_type
    say(f"renting {kind.name} ({kind.description}) at ${kind.hourly_usd:.2f} an hour")
    public = key.with_suffix(".pub").read_text().strip()
    key_name = cloud.key_name(public, f"{NAME_PREFIX}{os.urandom(4).hex()}")
    label = f"{NAME_PREFIX}{name}-{os.urandom(3).hex()}"  # finds it if the launch goes unanswered
    instance = None
    with _on_signals(signal.default_int_handler):
        try:
            instance = _launch(cloud, kind.name, regions, key_name, label)
            say(f"instance {instance} is booting, which takes some minutes")
            give_up = time.monotonic() + wait
            host = _address(cloud, instance, give_up)
            target = Target(name, host, "ubuntu", None, str(key), kind.hourly_usd, instance)
            _await_ssh(target, give_up)
            target.save()
            return target
        except BaseException as error:
            if instance or not isinstance(error, (Refused, Throttled)):
                with _on_signals(signal.SIG_IGN):  # a closed terminal hangs up twice
                    _terminate_unready(cloud, instance, label, say)
            raise


def _choose(offers: list[Offer], gpu: str | None, region: str | None) -> tuple[Offer, list[str]]:
    """The cheapest with capacity. A bare GPU name never rents more GPUs than its smallest type."""
    names = [offer.instance_type.name for offer in offers]
    word = re.sub(r"[\s-]+", "_", (gpu or "").strip().lower())
    fitting = [name for name in names if name == word]
    if not fitting:
        fitting = [
            n for n in names if n.startswith("gpu_") and (not word or f"_{word}_" in f"{n}_")
        ]
        fewest = min(map(_gpu_count, fitting), default=0)
        fitting = [name for name in fitting if _gpu_count(name) == fewest]
    free = []
    for offer in offers:
        kind = offer.instance_type
        regions = [
            r.name for r in offer.regions_with_capacity_available if region in (None, r.name)
        ]
        if regions and kind.name in fitting:
            return offer, regions
        if regions:
            free.append(f"\n  {kind.name}  ${kind.hourly_usd:.2f} an hour  {', '.join(regions)}")
    problem = f"has no capacity for {', '.join(fitting)}" + (f" in {region}" if region else "")
    if not fitting:
        problem = f"has no GPU type '{gpu}'{did_you_mean(word, names)}"
    raise UsageError(f"Lambda Cloud {problem}\nAvailable now:{''.join(free) or ' nothing'}")


def _gpu_count(name: str) -> int:
    found = re.match(r"gpu_(\d+)x", name)
    return int(found[1]) if found else 1


def _launch(cloud: Lambda, kind: str, regions: list[str], key_name: str, label: str) -> str:
    for region in regions[:-1]:
        try:
            return cloud.launch(kind, region, key_name, label)[0]
        except Refused as refusal:
            if refusal.code != _NO_CAPACITY:
                raise
    return cloud.launch(kind, regions[-1], key_name, label)[0]


def _polling(give_up: float) -> Iterator[None]:
    pause = 0.1
    yield
    while time.monotonic() < give_up:
        time.sleep(pause)
        pause = min(2 * pause, 5)
        yield


def _address(cloud: Lambda, instance: str, give_up: float) -> str:
    for _ in _polling(give_up):
        for found in (one for one in cloud.instances() if one.id == instance):
            if found.status == "active" and found.ip:
                return found.ip
            if found.is_gone or found.status == "unhealthy":
                raise UsageError(f"the machine did not boot: Lambda says that it is {found.status}")
    raise UsageError("the machine did not boot in time; --wait allows longer")


def _await_ssh(target: Target, give_up: float) -> None:
    for _ in _polling(give_up):
        with suppress(Unreachable):
            probe(target, patience=10)
            return
    probe(target, patience=10)


def _terminate_unready(cloud: Lambda, instance: str | None, label: str, say: Say) -> None:
    instances = [instance] if instance else []
    try:
        for _ in _polling(time.monotonic() + _SEARCH_SECONDS):
            if instances := instances or [i.id for i in cloud.instances() if i.name == label]:
                break
        for each in instances:
            cloud.terminate(each)
        outcome = "it is terminated, and bills no more"
        if not instances:
            outcome = (
                f"Lambda lists no machine {label}; `saage remote ps` shows one that comes late"
            )
    except (Refused, Throttled, Unanswered) as error:
        outcome = f"IT MAY STILL BE BILLING ({error}). Run: saage remote terminate {label}"
    with suppress(OSError):  # the terminal may be what went away
        say(outcome)


@contextmanager
def _on_signals(action: Any) -> Iterator[None]:
    """A closed terminal or a `kill` must not leave a machine billing. `nohup` is respected."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in signal.Signals if is_main and n.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    earlier = {
        n: signal.signal(n, action) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


def terminate(name: str, force: bool, say: Say, *, if_due: bool = False) -> str:
    """`name` is a target's, or a stray instance's name or id. Returns the instance's id."""
    targets = all_targets()
    target = targets.get(name) or next((t for t in targets.values() if t.instance == name), None)
    if target is not None and target.instance is None:
        raise UsageError(
            f"{name} was not made by `saage remote spawn`, so saage cannot terminate it"
        )
    cloud = Lambda()
    if target is None or target.instance is None:
        found = [one.id for one in cloud.instances() if name in (one.id, one.name)]
        if len(found) != 1:
            raise UsageError(f"no one target or instance is '{name}'{did_you_mean(name, targets)}")
        if any(each.instance == found[0] for each in targets.values()):
            return terminate(found[0], force, say)
        cloud.terminate(found[0])
        return found[0]
    if force or has_ended(target, cloud.instances()):
        cloud.terminate(target.instance)
    else:
        _save_and_end(target, partial(cloud.terminate, target.instance), say, if_due)
    _forget(target)
    return target.instance


def forget_if_ended(target: Target) -> bool:
    """Remove the target if its machine has terminated itself. Returns whether it has."""
    with suppress(UsageError):
        if has_ended(target, Lambda().instances()):
            _forget(target)
            return True
    return False


def _forget(target: Target) -> None:
    target.forget()
    for run in RemoteRun.all():
        if run.handoff.target == target.name:
            run.mark_live(False)


def has_ended(target: Target, instances: list[Instance]) -> bool:
    """A machine that Lambda does not list may be another account's, so ssh is tried too."""
    for listed in (one for one in instances if one.id == target.instance):
        return listed.is_gone
    with suppress(Unreachable):
        probe(target, patience=5)
        raise UsageError(
            f"{target.name} still answers, and may be billing, but Lambda does not list it. "
            f"Is {KEY_VARIABLE} the key of the account that rented it?"
        )
    return True


def _save_and_end(target: Target, end: Callable[[], None], say: Say, if_due: bool) -> None:
    """Copy here whatever would be lost with the box. No run can start between that and its end."""
    runs = {run.placement.placement_id: run for run in RemoteRun.all()}
    try:
        with connect(target, say, patience=10) as connection:
            _only_there(connection, runs)  # a refusal need not wait for a start that is in progress
            if not connection.ask(Reserve(), bool) and if_due:
                raise UsageError("it is in use again")
            for run in _only_there(connection, runs):
                say(f"copying run {run.id} here first")
                with run.mirror() as mirror:
                    pull(run, connection, mirror, whole=True, catch_up=True)
            end()
            with suppress(UsageError):
                connection.call(Terminated())
    except Unreachable as error:
        is_used = any(run.handoff.target == target.name for run in runs.values())
        if is_used and not has_ended(target, Lambda().instances()):  # by itself, just now
            raise _not_terminated(target, error) from None
        end()
    except (Refused, Throttled, Unanswered):
        raise
    except UsageError as error:
        raise _not_terminated(target, error) from None


def _only_there(connection: Connection, runs: dict[str, RemoteRun]) -> list[RemoteRun]:
    states = [state for state in connection.list_runs() if state.needs_box]
    for state in states:
        if state.is_busy or state.placement_id not in runs:
            raise UsageError(f"run {state.run_id} is {state.status} there")
    return [runs[state.placement_id] for state in states]


def _not_terminated(target: Target, error: UsageError) -> UsageError:
    return UsageError(
        f"{target.name} was not terminated, and is still billing: {error}\n"
        "To terminate it anyway, and lose what is only there, pass --force."
    )
