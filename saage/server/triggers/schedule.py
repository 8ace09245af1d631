"""Work that is due at a time: cron triggers and the daily digest."""

from __future__ import annotations

import time
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim
from tzlocal import get_localzone

from saage.config import Notify
from saage.notify import messages
from saage.notify.addresses import Addresses, server_url
from saage.notify.notifier import Delivery
from saage.runs.run_list import list_infos
from saage.server.settings import Cron
from saage.server.triggers import event_store
from saage.server.triggers.dispatch import Dispatcher
from saage.values import seconds

_ON_TIME_SECONDS = 60
_DAY = 86400


def latest_due(schedule: str, zone: tzinfo, after: float, until: float) -> datetime | None:
    """Times are compared as Unix time, since a clock that is put back shows some of them twice."""
    latest = None
    for moment in CronSim(schedule, datetime.fromtimestamp(after, zone)):
        if moment.timestamp() > until:
            break
        if moment.timestamp() > after:
            latest = moment
    return latest


class Schedule:
    def __init__(self, dispatcher: Dispatcher, cron: Cron) -> None:
        self._dispatcher, self._cron, self._zone = dispatcher, cron, _zone(cron.timezone)
        # Nothing from before a schedule was first seen counts as missed.
        self._mark = f"cron {dispatcher.name} {cron.schedule} {self._zone}"
        self._seen = event_store.mark(self._mark, time.time())

    def tick(self, now: float) -> None:
        reach = max(seconds(self._cron.catch_up), _ON_TIME_SECONDS)
        if due := latest_due(self._cron.schedule, self._zone, max(self._seen, now - reach), now):
            event = {"time": due.isoformat(), "date": due.date().isoformat()}
            self._dispatcher.offer(f"time {due.timestamp():.0f}", event)
            event_store.advance(self._mark, due.timestamp())
        self._seen = max(self._seen, now)


class Digest:
    def __init__(self, notify: Notify) -> None:
        self._notify, self._zone = notify, _zone(notify.timezone)
        self._time = tuple(map(int, str(notify.digest).split(":")))
        self._day = event_store.mark("digest day", 0)

    def tick(self, now: float) -> Delivery | None:
        """A day's digest goes out at the first tick from its time on."""
        local = datetime.fromtimestamp(now, self._zone)
        if local.toordinal() <= self._day or (local.hour, local.minute) < self._time:
            return None
        since = event_store.mark("digest time", now - _DAY)
        message = messages.digest(list_infos(), since, server_url(self._notify))
        urls = Addresses(self._notify).urls
        is_ours, self._day = event_store.advance("digest day", local.toordinal()), local.toordinal()
        if not is_ours:
            return None
        event_store.advance("digest time", now)
        return Delivery(urls, message)


def _zone(name: str | None) -> tzinfo:
    return ZoneInfo(name) if name else get_localzone()
