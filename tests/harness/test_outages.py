"""Runs through a provider's outage and rate limit."""

import os
import socket
import threading
import time

import pytest
import yaml
from support.marks import slow
from support.project import finish, kill, wait_until
from support.receiver import receiving
from support.standin import Fail, Say, StandIn
from support.steps import agent, failure, save, step

import saage

OVERLOADED = Fail(529, "Overloaded", "overloaded_error")
QUICK = {"base_delay": 0.01, "max_delay": 0.2}


def use(home, url, retry=QUICK, **config):
    provider = {"type": "local", "model": "m", "base_url": url, "retry": retry}
    (home / ".saage").mkdir(exist_ok=True)
    (home / ".saage/config.yaml").write_text(yaml.safe_dump({"provider": provider, **config}))


def down_for(seconds):
    times = []

    def respond(request):
        times.append(time.monotonic())
        return OVERLOADED if times[-1] - times[0] < seconds else "Done."

    return respond


def test_an_outage_is_told_once_and_counts_toward_no_timeout(project, home):
    with StandIn(down_for(2.5)) as server, receiving() as receiver:
        use(home, server.url(), notify=[f"json://127.0.0.1:{receiver.server_port}"])
        each = step("for_each", "each", over=[1, 2, 3], max_concurrency=3, body=agent(timeout=2))
        server.queue("The SDK has loaded.")
        shown = save(project, agent("first"), each | {"timeout": 2}).run().stderr
    assert shown.count("Overloaded; waiting for up to 1 h") == shown.count("answers again") == 1
    titles = [message["title"] for message in receiver.messages]
    assert sorted(titles) == ["project finished", "project is waiting for its provider"]


def test_one_that_lasts_halts_and_a_resume_goes_on(project, home):
    with StandIn(lambda request: OVERLOADED) as server:
        use(home, server.url(), QUICK | {"outage": 0.3})
        halted = save(project, agent()).run(code=1)
        assert failure(halted) == ("provider", "a") and "retry.outage" in halted.stderr
        server.queue("Done.")
        project.resume()


def test_a_server_that_was_never_there_halts_at_once_but_one_that_went_is_awaited(project, home):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        use(home, f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
        assert "waiting" not in save(project, agent(), agent("b")).run(code=1).stderr
    with StandIn(lambda request: "Done.") as server:
        use(home, server.url(), QUICK | {"outage": 0.3})

        def stop_after_a(record):
            if getattr(record, "path", "") == "b" and not stopped:
                stopped.append(server.__exit__())

        stopped = []
        halted = saage.resume_run("r", on_event=stop_after_a)
    assert halted.error.step == "b" and "retry.outage" in halted.error.message


@pytest.mark.parametrize("code", [socket.EAI_NONAME, socket.EAI_AGAIN])
def test_a_mistyped_host_halts_at_once_but_a_lost_network_is_awaited(
    project, home, monkeypatch, code
):
    def look_up(*args, **kwargs):
        raise socket.gaierror(code, "no address")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    use(home, "http://mistyped.invalid/v1", QUICK | {"outage": 0.3})
    save(project, agent())
    message = saage.run_flow(project.folder / "flow.yaml").error.message
    assert "no address" in message and ("retry.outage" in message) == (code == socket.EAI_AGAIN)


@slow
@pytest.mark.parametrize("end", ["cancel", "kill"])
def test_the_wait_can_be_ended_and_the_clock_then_runs_again(project, home, end):
    with StandIn(lambda request: OVERLOADED) as server:
        use(home, server.url())
        server.queue("The SDK has loaded.")
        engine = save(project, agent("first"), agent(timeout=2)).spawn(*project.run_args())
        wait_until(lambda: len(server.requests) > 7)
        if end == "cancel":
            project.saage("cancel", "r", code=0)
            assert finish(engine).json["status"] == "cancelled"
        else:
            kill(engine)
        server.respond = lambda request: Say("Late.", delay=30)
        assert failure(project.resume(code=1)) == ("timeout", "a")


@slow
@pytest.mark.timeout(400)
def test_a_wide_fan_out_outlasts_an_outage_and_finds_the_rate_limit(project, home):
    """With SAAGE_LONG_OUTAGE=1: two minutes, five requests a second, and the default settings."""
    is_long = bool(os.environ.get("SAAGE_LONG_OUTAGE"))
    outage, rate, retry = (120, 5, {}) if is_long else (1, 100, QUICK)
    is_down, lock, bucket = down_for(outage), threading.Lock(), {"left": 10, "at": 0}
    counts = {"down": 0, "limited": 0}

    def respond(request):
        with lock:
            if is_down(request) is OVERLOADED:
                counts["down"] += 1
                return OVERLOADED
            now = time.monotonic()
            bucket.update(left=min(bucket["left"] + (now - bucket["at"]) * rate, 10), at=now)
            if bucket["left"] < 1:
                counts["limited"] += 1
                return Fail(429, "Rate limit reached", "rate_limit_error")
            bucket["left"] -= 1
        return Say(request.last, delay=0.05)

    with StandIn(respond) as server:
        use(home, server.url(), retry)
        item = agent(prompt="{{ item }}", tools=[])
        each = step("for_each", "each", over="range(200) | list", max_concurrency=200, body=item)
        began, results = time.monotonic(), save(project, each).run().shared["results"]["each"]
    print(counts, time.monotonic() - began)
    assert [each["result"] for each in results] == list(map(str, range(200)))
    assert counts["down"] < 250 and counts["limited"] < 250  # a thousand each, if none shared
