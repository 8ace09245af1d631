"""The runs that need attention: failed or interrupted, and not resumed or dismissed since."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from saage.config import saage_home
from saage.errors import UsageError
from saage.files import write_whole
from saage.server.run_list import ListedRun

_SECONDS = 7 * 86400  # older failures are not shown
_FILE = "server.dismissed.json"  # by run: when it stopped, so that a new failure shows again


def needing(infos: Iterable[ListedRun]) -> list[ListedRun]:
    """Latest first. Rejected runs are left out, since the user knows about them."""
    dismissed = _dismissed()
    found = (
        info
        for info in _stopped(infos)
        if dismissed.get(info.run_id) != info.updated_at
        and not (info.error and info.error.kind == "rejected")
    )
    return sorted(found, key=lambda info: info.updated_at, reverse=True)


def dismiss(infos: Iterable[ListedRun], until: float) -> None:
    """Only those that stopped by `until`, since the person has seen no later one."""
    kept = _dismissed()
    stops = ((info.run_id, info.updated_at) for info in _stopped(infos))
    dismissed = {run_id: at for run_id, at in stops if at <= until or kept.get(run_id) == at}
    try:
        write_whole(saage_home() / _FILE, msgspec.json.encode(dismissed))
    except OSError as error:
        raise UsageError(f"cannot write {saage_home() / _FILE}: {error.strerror}") from None


def _stopped(infos: Iterable[ListedRun]) -> list[ListedRun]:
    since = time.time() - _SECONDS
    return [i for i in infos if i.status in ("failed", "interrupted") and i.updated_at > since]


def _dismissed() -> dict[str, float]:
    with suppress(OSError, ValueError):
        return msgspec.json.decode((saage_home() / _FILE).read_bytes(), type=dict[str, float])
    return {}
