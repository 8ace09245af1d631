import asyncio
import json
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from support.marks import slow
from support.project import wait_until
from support.receiver import receiving

from saage import api
from saage.config import Notify
from saage.server.triggers import event_store
from saage.server.triggers.schedule import Digest, Schedule, latest_due

NEW_YORK = ZoneInfo("America/New_York")
HOUR = 3600


def cron(schedule, **keys):
    return {
        "type": "cron",
        "schedule": schedule,
        "timezone": "UTC",
        "with": {"text": "{{ event.time }}"},
        **keys,
    }


def take(name):
    """The text of each event that waits."""
    texts = []
    while event := event_store.next_pending(name):
        texts.append(json.loads(event.knobs)["text"])
        event_store.settle(event.run_id, "skipped")
    return texts


@pytest.mark.parametrize(
    ("schedule", "day", "times"),
    [
        ("30 2 * * *", "2026-03-08", ["03:00-0400"]),
        ("30 1 * * *", "2026-11-01", ["01:30-0400"]),
        ("30 * * * *", "2026-11-01", ["00:30-0400", "01:30-0400", "01:30-0500", "02:30-0500"]),
        ("30 * * * *", "2026-03-08", ["00:30-0500", "01:30-0500", "03:30-0400", "04:30-0400"]),
    ],
)
def test_a_change_of_the_clocks_neither_drops_nor_repeats_a_time(schedule, day, times):
    start = int(datetime.fromisoformat(day).replace(tzinfo=NEW_YORK).timestamp())
    due = (latest_due(schedule, NEW_YORK, t, t + 60) for t in range(start, start + 4 * HOUR, 60))
    assert [f"{moment:%H:%M%z}" for moment in due if moment] == times


@pytest.mark.parametrize(("catch_up", "runs"), [("1h", 1), ("2d", 1), ("10m", 0), (0, 0)])
def test_of_missed_times_the_latest_runs_once_if_it_is_recent(site, dispatcher, catch_up, runs):
    site.declare(hourly=cron("0 * * * *", catch_up=catch_up))
    hourly = dispatcher("hourly")
    Schedule(hourly, hourly.trigger).tick(time.time())
    assert take("hourly") == []  # nothing was missed before the first start
    due = (time.time() // HOUR + 9) * HOUR
    for _restart in range(2):
        Schedule(hourly, hourly.trigger).tick(due + 1800)
    assert take("hourly") == [datetime.fromtimestamp(due, ZoneInfo("UTC")).isoformat()] * runs


@pytest.mark.parametrize(("overlap", "notes"), [("skip", "a"), ("queue", "ab"), ("allow", "abc")])
def test_overlap(site, dispatcher, overlap, notes):
    site.declare(yearly=cron("0 0 1 1 *", overlap=overlap)).hold.touch()
    yearly = dispatcher("yearly")
    for text in "abc":
        yearly.offer(text, {"time": text})
        yearly.dispatch_one()
    assert len(api.list_runs()) == (3 if overlap == "allow" else 1)
    site.hold.unlink()
    wait_until(lambda: not yearly.dispatch_one() and event_store.next_pending("yearly") is None)
    assert sorted(site.noted(len(notes))) == list(notes)


@slow
def test_a_server_keeps_a_schedule_sends_the_digest_and_gives_links_its_address(site):
    site.flow(
        "ask", "{shared: {text: ''}, workflow: [{id: ask, type: gate, prompt: '{{ text }}'}]}"
    )
    with receiving() as receiver:
        (site.home / "config.yaml").write_text(f"notify: {{urls: '{receiver.url}', digest: 00:00}}")
        site.declare(often=cron("* * * * * *", flow="ask")).start()
        wait_until(lambda: len(receiver.messages) >= 2 and "skipped an event" in site.output)
        site.stop()
    [run] = api.list_runs()  # a run that waits is not over
    told = {message["title"]: message["message"] for message in receiver.messages}
    assert told.keys() == {"saage: the daily digest", "ask is waiting for you"}
    assert told["ask is waiting for you"].startswith(f"{site.url}/jobs/{run.run_id}\n")
    assert site.token not in str(told) and not (site.home / "server.address").exists()


def test_the_digest_goes_once_a_day_across_restarts_and_servers(site):
    api.run_flow({"workflow": [{"id": "a", "type": "command", "run": "false"}]}, run_id="bad")
    event_store.prepare()
    with receiving() as receiver:
        notify = Notify((receiver.url,), digest="08:30", timezone="America/New_York")
        due = datetime.now(NEW_YORK).replace(hour=8, minute=30, second=0)
        first, second = Digest(notify), Digest(notify)
        assert first.tick(due.timestamp() - 60) is None
        assert asyncio.run(first.tick(due.timestamp()).problems(60)) == []
        assert second.tick(due.timestamp()) is None
        assert Digest(notify).tick(due.timestamp() + HOUR) is None
        assert asyncio.run(second.tick((due + timedelta(days=1)).timestamp()).problems(60)) == []
    lines = receiver.messages[0]["message"].splitlines()
    assert lines[0] == "1 failed" and lines[-1].endswith(" bad") and len(receiver.messages) == 2
