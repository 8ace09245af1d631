"""Looks at handed runs: their status, and what the boxes really hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from saage.errors import UsageError
from saage.remote.connection import Say, Unreachable
from saage.remote.protocol import Standing, Survey
from saage.remote.remote_run import RemoteRun
from saage.remote.ssh import connect
from saage.remote.targets import Target
from saage.runs.run_info import read_info

A = TypeVar("A")
T = TypeVar("T")

QUICK_SECONDS = 5


def at_once(work: Callable[[A], T], items: Sequence[A]) -> list[T]:
    with ThreadPoolExecutor(8) as pool:  # sshd drops logins beyond ten at a time
        return list(pool.map(work, items))


def refresh(
    run: RemoteRun, say: Say, *, with_logs: bool = False, patience: int | None = None
) -> Standing | Unreachable:
    """Update the copy of the ledger: from the box, or else from the mirror."""
    try:
        with run.connect(say, patience) as wire:
            return run.look(wire, with_logs=with_logs)
    except Unreachable as error:
        with run.mirror() as mirror:
            run.recover(mirror, say, whole=False)
        return error


def refresh_running(run_ids: Iterable[str], say: Say) -> None:
    """For a list of runs, which one box that is down must neither stop nor hold up for long."""

    def update(run_id: str) -> None:
        try:
            run = RemoteRun.find(run_id)
            outcome = refresh(run, say, patience=QUICK_SECONDS)
            info = read_info(run.folder)
            if isinstance(outcome, Unreachable) and info and info.status == "running":
                raise outcome
        except UsageError as error:
            say(f"warning: run {run_id} is shown as it was last seen: {error}")

    at_once(update, list(run_ids))


def survey(target: Target, say: Say) -> list[Standing] | UsageError:
    try:
        with connect(target, say, patience=2 * QUICK_SECONDS) as wire:
            wire.send(Survey())
            return wire.receive(list[Standing])
    except UsageError as error:
        return error
