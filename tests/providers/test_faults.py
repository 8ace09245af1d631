"""Errors, retries, deadlines and fallbacks."""

import asyncio
import socket
import threading
import time
from email.utils import formatdate

import pytest
from support.standin import Events, Fail, Say, StandIn, call

from saage.errors import Halt
from saage.providers import fallbacks, pace, sdk_client
from saage.providers.base import ContextOverflow

ONCE = {"max_attempts": 1, "base_delay": 0}


def halt_of(chat, *replies):
    with pytest.raises(Halt) as halt:
        chat.ask(*replies)
    assert (halt.value.kind, halt.value.step) == ("provider", "step")
    assert "saage resume" in str(halt.value)
    return str(halt.value)


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which are recorded and not waited for."""
    recorded, sleep = [], asyncio.sleep

    async def record(delay, *rest):
        if delay:
            recorded.append(delay)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record)
    monkeypatch.setattr(pace, "monotonic", lambda: time.monotonic() + sum(recorded))
    return recorded


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
def test_a_passing_error_is_retried(talk, kind, status):
    chat = talk(kind)
    assert chat.ask(Fail(status, "busy"), "Done.").text == "Done."
    assert f"HTTP {status}: busy; attempt 2 of 3" in chat.warnings[0]


@pytest.mark.parametrize("status", [200, 429, 500])
def test_an_error_whose_body_breaks_off_is_retried(talk, kind, status):
    broken = Fail(status, headers={"content-length": 999, "connection": "close"})
    assert talk(kind).ask(broken, "Done.").text == "Done."


def test_there_is_one_layer_of_retries(talk, server, kind):
    server.respond = lambda request: Fail(502, body="<html>Bad Gateway</html>")
    assert "Bad Gateway" in halt_of(talk(kind))
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("fail", "advice"),
    [
        (Fail(400, "bad field"), "settings"),
        (Fail(404, "no such model"), "model's name"),
        (Fail(401, "bad key"), "key"),
        (Fail(400, body={"error": {"details": [{"reason": "API_KEY_INVALID"}]}}), "key"),
        (Fail(402, "Insufficient credits"), "Add credit"),
        (Fail(429, "over quota", "insufficient_quota"), "Add credit"),
        (
            Fail(429, body={"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}),
            "Add credit",
        ),
        (
            Fail(429, body={"error": {"details": {"error_code": "contract_spend_limit_reached"}}}),
            "Add credit",
        ),
        (Fail(200, body={"error": {"code": 401, "message": "inside a 200"}}), "key"),
        (Events([{"type": "error", "error": {"type": "invalid_request_error"}}]), "settings"),
    ],
)
def test_a_lasting_error_is_not_retried(talk, server, kind, fail, advice):
    assert advice in halt_of(talk(kind), fail)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "answer",
    [
        Fail(200, "upstream is down"),
        Fail(200, body="<html>Sign in to the network</html>"),
        Fail(200, body={}),
        Events([]),
        Events([{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}]),
        Events(["event: error\ndata: not JSON\n\n"]),
        Events(['data: {"cho\n\n']),
        Events(["data: [1]\n\n"]),
        Events(["data: [DONE]\n\n"]),
        Say("Half", cut=3, then="drop"),
    ],
)
def test_a_200_without_a_reply_is_retried(talk, kind, answer):
    assert talk(kind).ask(answer, "Done.").text == "Done."


def test_a_stream_that_ends_early_is_never_returned(talk, server, kind):
    chat = talk(kind, retry=ONCE)
    # On Chat Completions the finish reason is followed by the counts and [DONE].
    events = {"anthropic": 8, "openai": 4}.get(kind, 5)
    for cut in range(events):
        halt_of(chat, Say(calls=[("read_file", {"path": "a"})], cut=cut))
    assert chat.ask(Say(calls=[("read_file", {"path": "a"})], cut=events)).calls


@pytest.mark.parametrize("then", ["drop", "hang", "ping"])
def test_a_whole_reply_counts_however_the_connection_ends(talk, kind, then, monkeypatch):
    monkeypatch.setattr(sdk_client, "LINGER_SECONDS", 0.01)
    chat = talk(kind, retry=ONCE)
    assert chat.ask(Say("One.", then=then)).text == "One."
    chat.say("More.")
    assert chat.ask("Two.").text == "Two."


def test_a_silent_stream_meets_the_idle_deadline(talk, kind, monkeypatch):
    monkeypatch.setattr(sdk_client, "IDLE_SECONDS", 0.05)
    assert "silent for 0.05 s" in halt_of(talk(kind, retry=ONCE), Say("x", cut=2, then="hang"))


def test_an_endless_stream_meets_the_total_deadline(talk, kind):
    assert "0.1 s" in halt_of(talk(kind, retry=ONCE, timeout="100ms"), Say("x", cut=2, then="ping"))


def test_cancelling_a_call_neither_retries_it_nor_spoils_the_next(talk, server, kind):
    chat, arrived = talk(kind), threading.Event()
    server.respond = lambda request: arrived.set() or Say("x", cut=2, then="ping")

    async def cancel():
        task = asyncio.ensure_future(chat.provider.complete(chat.conversation))
        await asyncio.to_thread(arrived.wait, 60)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        chat.loop.run_until_complete(cancel())
    assert chat.ask("Done.").text == "Done."
    assert len(server.requests) == 2


def test_a_server_that_is_not_there(talk, kind):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{reserved.getsockname()[1]}"
        message = halt_of(talk(kind, base_url=f"http://me:hunter2@{place}/v1"))
    assert place in message and "is up" in message and "hunter2" not in message


def test_an_unusable_proxy_setting_is_a_message(talk, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "nonsense://127.0.0.1")
    assert "proxy" in halt_of(talk("local"))


def test_a_redirect_is_not_followed(talk, kind):
    with StandIn() as elsewhere:
        halt_of(talk(kind), Fail(307, headers={"location": elsewhere.url() + "/responses"}))
        assert elsewhere.requests == []


def test_pauses_double_with_jitter_up_to_the_cap(talk, waits):
    chat = talk("local", retry={"max_attempts": 7, "base_delay": "1s", "max_delay": 8})
    chat.ask(*[Fail()] * 6, "Done.")
    assert all(top / 2 <= w <= top for w, top in zip(waits, [1, 2, 4, 8, 8, 8], strict=True))
    assert len(set(waits[3:])) == 3


def test_retry_after_is_honoured_past_the_cap(talk, kind, waits):
    headers = [
        {"retry-after": 90},
        {"retry-after-ms": 1500, "retry-after": 2},
        {"retry-after": formatdate(time.time() + 600, usegmt=True)},
        {"retry-after": "soon"},
    ]
    chat = talk(kind, retry={"base_delay": 0.001})
    chat.ask(*[Fail(429, headers=each) for each in headers], "Done.")
    assert 90 <= waits[0] < 91 and 1.5 <= waits[1] < 2 and 400 < waits[2] < 601 and waits[3] < 1


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("Rate limit reached. Please try again in 11.054s. Visit the docs.", 11.054),
        ("Please try again in 1m30s.", 90),
        ("Try again in 1500ms", 1.5),
        ("Please retry after 6 seconds.", 6),
        ("Please retry in 2.5 minutes", 150),
        ("'retryDelay': '37s'", 37),
        ("Try again in 3 steps.", 0),
    ],
)
def test_a_wait_in_words_is_honoured(talk, kind, waits, words, seconds):
    error = {"type": "error", "error": {"code": "rate_limit_exceeded", "message": words}}
    talk(kind).ask(Events([error]), "Done.")
    assert seconds <= waits[0] < seconds + 0.01


def test_a_refusal_falls_back_for_that_call_and_both_are_paid(talk, spare, kind):
    chat = with_spare(talk, kind, spare)
    reply = chat.ask(Say("No.", stop="refused", usage=(1_000_000, 1)))
    assert (reply.text, reply.usage.input_tokens > 1_000_000) == ("From the spare.", True)
    chat.say("More.")
    spare.queue(Say("No.", stop="refused"))
    assert chat.ask(Say("No.", stop="refused")).stop == "refused"


def test_a_very_long_retry_after_halts_at_once(talk):
    assert "Wait 86,400 s" in halt_of(talk("local"), Fail(429, headers={"retry-after": 86400}))


@pytest.mark.parametrize(
    "words",
    [
        "prompt is too long: 210000 tokens > 200000 maximum",
        "Your input exceeds the context window of this model.",
        "This model's maximum context length is 8192 tokens.",
        "request (5010 tokens) exceeds the available context size (2048 tokens)",
        "input length and `max_tokens` exceed context limit",
        "Input length 9000 exceeds the maximum allowed input length of 8192",
    ],
)
def test_context_overflow_in_every_wording(talk, kind, words):
    chat = talk(kind)
    for answer in Fail(400, words), Events([{"type": "error", "error": {"message": words}}]):
        with pytest.raises(ContextOverflow, match=words[:7]):
            chat.ask(answer)


def test_a_key_that_the_server_echoes_is_hidden(talk):
    chat = talk("openai")
    echo = "x" * 265 + " made-up-openai-key " * 50
    message = halt_of(chat, Fail(500, echo), Fail(401, echo))
    assert "[masked:OPENAI_API_KEY]" in message and len(message) < 1000
    assert "made-up" not in message + chat.warnings[0]


@pytest.fixture
def spare():
    with StandIn(lambda request: "From the spare.") as spare:
        yield spare


def with_spare(talk, kind, spare):
    return talk(kind, fallback=[{"type": "nvidia", "model": "spare", "base_url": spare.url()}])


@pytest.mark.parametrize("outage", [[Fail(503)] * 3, [Fail(429, "", "insufficient_quota")]])
def test_a_fallback_takes_over_the_conversation(talk, server, spare, kind, outage):
    chat = with_spare(talk, kind, spare)
    chat.ask(Say(calls=[("read_file", {})], thinking="hm"))
    chat.answer()
    assert chat.ask(*outage).model == "spare"
    assert "falling back to nvidia/spare" in chat.warnings[-1]
    assert spare.requests[0].tool_results == ["contents"]
    assert spare.requests[0].headers["authorization"] == "Bearer made-up-nvidia-key"
    chat.say("More.")
    assert chat.ask().model == "spare"
    assert len(server.requests) == 1 + len(outage)


def test_the_first_choice_is_tried_again_after_a_rest(talk, server, spare, kind, monkeypatch):
    monkeypatch.setattr(fallbacks, "REST_SECONDS", 0)
    chat = with_spare(talk, kind, spare)
    spare.queue(call("read_file"))
    assert chat.ask(*[Fail(503)] * 3).model == "spare"
    chat.answer()
    assert chat.ask("Back.").text == "Back."


def test_a_mistake_does_not_fall_back(talk, spare):
    assert "OPENAI_API_KEY" in halt_of(with_spare(talk, "openai", spare), Fail(401))
    assert spare.requests == []


def test_when_all_are_down_each_is_named(talk, server, spare):
    server.respond = lambda request: Fail(500, "first is down")
    spare.respond = lambda request: Fail(500, "second is down")
    message = halt_of(with_spare(talk, "local", spare))
    assert "first is down" in message and "second is down" in message
