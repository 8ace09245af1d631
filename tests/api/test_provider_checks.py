"""`saage doctor --live`, against the stand-in."""

import json
import re
import time

import pytest
from support.standin import Events, Fail, Say, StandIn

KEY = "made-up-key-0123456789"
READ = [("read_file", {"path": "note-391.txt"})]
MODELS = {"anthropic": "claude-sonnet-4-6", "openai": "gpt-5.5", "local": "m"}


def stage_of(request):
    if request.images or "colour" in request.last:
        return "image"
    if request.tools:
        return "result" if request.tool_results else "call"
    if "France" in request.last:
        return "schema"
    return "reply" if len(request.prompts[0]) < 100 else "long"


def good_model(request):
    return {
        "call": Say(calls=READ, thinking="17 times 23 is 391."),
        "result": request.last,
        "image": "Orange." if request.images else "I see none.",
        "schema": '{"city": "Paris"}' if request.schema else "Paris.",
    }.get(stage_of(request), "OK")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("saage.api.provider_checks.PAUSE_SECONDS", 0)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with StandIn(good_model) as server:
        yield server
    assert not server.rejections


@pytest.fixture
def doctor(project, server):
    """`at` changes what the model does at a stage, unless its function gives None."""

    def doctor(kind="local", code=0, at=None, **settings):
        def respond(request):
            reply = (at or {}).get(stage_of(request))
            return (reply(request) if callable(reply) else reply) or good_model(request)

        server.respond = respond
        project.write("engine.yaml", json.dumps({"provider": settings}))
        flags = ("--provider", kind, "--model", MODELS[kind], "--base-url", server.url(kind))
        done = project.saage("doctor", "--live", *flags, "--config", "engine.yaml", code=code)
        assert KEY not in done.stdout and "saage resume" not in done.stdout
        return done.stdout

    return doctor


@pytest.mark.parametrize("kind", ["anthropic", "openai"])
def test_a_good_provider_passes_for_a_few_cents_and_leaves_no_run(doctor, server, home, kind):
    output = doctor(kind)
    assert re.findall(r"^ok +([^:]+):", output, re.MULTILINE) == [
        *("provider", "reply", "tool call", "tool result", "reasoning", "schema", "image"),
        *("context", "cache", "usage", "price", "spent"),
    ]
    assert "note" not in output and "reasoning: sent back" in output
    assert 0 < float(output.rpartition("$")[2]) < 0.05
    assert "17 times 23 is 391." in json.dumps(server.requests[2].body)
    limits = {r.body.get("max_tokens") or r.body["max_output_tokens"] for r in server.requests}
    assert limits == {2000} and not list(home.iterdir())


def test_a_note_names_the_setting_that_mends_it(doctor):
    blind = {"image": lambda request: request.images and Fail(400, "images are not supported")}
    output = doctor(at=blind)
    assert re.search(r"note +image: .*`vision: false`", output)
    assert re.search(r"note +image: .*images are not supported", output)
    assert re.search(r"note +context: .*`context_window`", output)
    assert re.search(r"note +price: .*`price: ", output)
    price = {"input": 1, "output": 1}
    assert "note" not in doctor(at=blind, vision=False, context_window=8192, price=price)


def refuses_reasoning(request):
    return "17 times 23 is 391." in json.dumps(request.body) and Fail(400, "unknown reasoning")


@pytest.mark.parametrize(
    ("at", "fault"),
    [
        ({"reply": Fail(401, f"bad key {KEY}")}, "reply: .*HTTP 401"),
        ({"reply": Say("No.", stop="refused")}, "reply: the model refused"),
        ({"call": Fail(400, "m does not support tools")}, "tool call: .*does not support tools"),
        ({"call": f"I cannot. {KEY}"}, "tool call: the server took the tool.*stronger model"),
        ({"call": Say("I cannot.", usage=(50, 3))}, "tool call: .* does not show tools"),
        ({"call": '<tool_call>{"name": "read_file"}'}, "tool call: .*tool parser"),
        ({"call": Say(calls=[("read_file", "{path")])}, "tool call: .*not a JSON object"),
        ({"call": Say("Hm", stop="truncated")}, "tool call: .*cut off"),
        ({"result": Say("Nothing.", usage=(50, 3))}, "tool result: .* does not show results"),
        ({"result": refuses_reasoning}, "reasoning: the server refuses"),
    ],
)
def test_what_agents_cannot_do_without_is_a_fault_and_ends_the_checks(doctor, server, at, fault):
    assert re.search(f"ERROR +{fault}", doctor(code=1, at=at))
    assert not any(stage_of(request) == "long" for request in server.requests)


WHOLE = {"choices": [{"message": {"content": "OK"}}], "usage": {"prompt_tokens": 20}}
UNCOUNTED = [{"choices": [{"delta": {"content": "OK"}, "finish_reason": "stop"}]}]


@pytest.mark.parametrize(
    ("kind", "at", "note"),
    [
        ("local", {"reply": Fail(200, body=WHOLE)}, "reply: it came in one piece"),
        ("local", {"reply": Events(UNCOUNTED)}, "usage: .*estimate"),
        ("local", {"result": "A cat."}, "tool result: the server passed it on.*weak"),
        ("local", {"schema": "Paris."}, "schema: the server ignores it"),
        ("local", {"schema": lambda r: r.schema and Fail(400, "no")}, "schema: .* does not take"),
        ("local", {"image": "Blue."}, "image: the server took an orange square.*'Blue.'"),
        ("local", {"long": Fail(400, "prompt is too long")}, "context: .*do not fit"),
        ("local", {"long": Say("OK", usage=(4096, 1))}, "context: .*4,096.*\n.*OLLAMA_CONTEXT"),
        ("anthropic", {"long": Say("OK", usage=(4096, 1))}, "context: .*4,096.*OLLAMA_CONTEXT"),
        ("local", {"long": Say("OK", usage=(5000, 1))}, "cache: the server reported no hit"),
    ],
)
def test_what_only_costs_money_or_a_feature_is_a_note(doctor, kind, at, note):
    assert re.search(f"note +{note}", doctor(kind, at=at))


def test_each_fallback_is_checked_and_hides_no_fault(doctor):
    down = {"reply": lambda request: request.body["model"] == "m" and Fail(529, "Overloaded")}
    first, second = doctor(code=1, at=down, fallback=[{"model": "spare"}]).split("fallback: ")
    assert re.search("ERROR +reply: .*Overloaded", first)
    assert second.startswith("local/spare") and "ERROR" not in second and "cache:" in second


def test_one_lost_call_is_tried_again_but_no_outage_is_waited_out(doctor, server):
    server.queue(Events([], then="drop"))
    doctor()
    start = time.monotonic()
    limited = Fail(429, "slow down", headers={"retry-after": 600})
    assert "slow down" in doctor(code=1, at={"reply": limited})
    assert "`timeout`" in doctor(code=1, at={"reply": Events([], then="ping")}, timeout=0.3)
    assert time.monotonic() - start < 30


def test_replies_are_bounded_whatever_the_options_ask(doctor, server):
    doctor(options={"max_tokens": None, "max_completion_tokens": 50_000})
    assert server.requests[-1].body["max_completion_tokens"] == 2000
    doctor("anthropic", options={"thinking": {"type": "enabled", "budget_tokens": 8000}})
    assert server.requests[-1].body["max_tokens"] == 10_000


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["--live"], 1, "no provider is chosen"),
        (["--live", "--provider", "nvidia", "--model", "m"], 1, "NVIDIA_API_KEY"),
        (["--live", "--provider", "scripted"], 2, "calls none for `scripted`"),
        (["--live", "--provider", "claude"], 2, "calls none for `claude`"),
        (["--live", "--config", "none.yaml"], 2, "none.yaml"),
        (["--model", "m"], 2, "need --live"),
    ],
)
def test_what_cannot_be_checked_is_named(project, args, code, message):
    done = project.saage("doctor", *args, code=code)
    assert message in done.stdout + done.stderr
