"""Looks at handed runs: their status, their logs, and what the boxes really hold."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar, cast

from saage.errors import UsageError
from saage.remote.handed import HandedRun
from saage.remote.messages import Standing, Survey, Told, Watch
from saage.remote.ssh import connect
from saage.remote.targets import Target
from saage.remote.wire import Gone, Say, Unreachable
from saage.runs.listing import read_info

if TYPE_CHECKING:
    from saage.runs.narration import Line
    from saage.views.tailing import Output

A = TypeVar("A")
T = TypeVar("T")

QUICK_SECONDS = 5
_RECONNECT_PAUSES = (0.2, 1, 2, 5, 10, 15, 30, 30, 30)


def at_once(work: Callable[[A], T], items: Sequence[A]) -> list[T]:
    with ThreadPoolExecutor(8) as pool:  # sshd drops logins beyond ten at a time
        return list(pool.map(work, items))


def refresh(
    run: HandedRun, say: Say, *, with_logs: bool = False, patience: int | None = None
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
            run = HandedRun.find(run_id)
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


def log_entries(
    run: HandedRun, step: str | None, follow: bool, say: Say
) -> Iterator[Line | Output]:
    """With `follow`, a connection that is cut is made again, and nothing is told twice."""
    shown: Counter[Any] = Counter()
    pauses: Iterator[float] = iter(())  # a box that has never answered is not waited for
    while True:
        try:
            for entry in _unseen(_entries(run, step, follow, say), shown):
                yield entry
                pauses = iter(_RECONNECT_PAUSES if follow else ())
            return
        except Unreachable as error:
            lost = error
        is_first_failure = (pause := next(pauses, None)) in (None, _RECONNECT_PAUSES[0])
        if (
            isinstance(lost, Gone)
            or pause is None
            or (not is_first_failure and _has_ended(run, say))
        ):
            yield from _unseen(_mirrored(run, step, lost, say), shown)
            return
        if is_first_failure:
            say("the connection was lost, and the run goes on; connecting again")
        time.sleep(pause)


def _entries(run: HandedRun, step: str | None, follow: bool, say: Say) -> Iterator[Line | Output]:
    from saage.runs.narration import Line, Tone
    from saage.views.tailing import Output

    with run.connect(say) as wire:
        wire.send(Watch(run.job, step, follow, run.handoff.needs.environment(insist=False)))
        while (told := wire.receive(Told)) != Told():
            if told.line:
                yield Line(cast(Tone, told.line[0]), *told.line[1:])
            elif told.output:
                yield Output(*told.output)
        run.look(wire)


def _has_ended(run: HandedRun, say: Say) -> bool:
    """A box that has terminated itself is not coming back."""
    with run.mirror() as mirror:
        run.recover(mirror, say, whole=False)
    info = read_info(run.folder)
    return info is not None and info.status in ("completed", "failed")


def _mirrored(
    run: HandedRun, step: str | None, lost: Unreachable, say: Say
) -> Iterator[Line | Output]:
    from saage.views.log import RunLog

    has_ended = _has_ended(run, say)
    if not run.folder.ledger.exists():
        raise lost
    yield from RunLog(run.folder, step).read()
    if not has_ended:
        raise Unreachable(f"{lost}\nThe log above ends where the run was last seen.")


def _unseen(entries: Iterable[Line | Output], shown: Counter[Any]) -> Iterator[Line | Output]:
    """Each reading starts from the top, and cuts the output into other pieces than the last."""
    from saage.views.tailing import Output

    passed: Counter[Any] = Counter()
    for entry in entries:
        key, size = (entry[:2], len(entry.text)) if isinstance(entry, Output) else (entry.text, 1)
        passed[key] += size
        if (fresh := passed[key] - shown[key]) > 0:
            shown[key] = passed[key]
            yield entry._replace(text=entry.text[-fresh:]) if isinstance(entry, Output) else entry
