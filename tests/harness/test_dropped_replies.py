"""Replies that are paid for and cannot be used."""

import pytest
from support.standin import Fail, Say, call
from support.steps import agent, save

LOOK = Say(calls=[("list_files", {})], usage=(100, 10))
NOTES, ANSWER = Say("Listed.", usage=(50, 5)), Say("Done.", usage=(20, 2))
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
def flags(model, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-key")
    return "--provider", "anthropic", "--model", "claude-x", "--base-url", model.url("anthropic")


@pytest.mark.parametrize("stop", ["model_context_window_exceeded", "truncated"])
def test_a_reply_that_fills_the_window_compacts_and_is_paid_once(project, model, flags, stop):
    full = Say("Half", [("list_files", {})], stop, usage=(900, 100))
    model.queue(LOOK, full, Fail(401), NOTES, ANSWER)
    step = agent(tools=["list_files"], provider={"type": "anthropic", "context_window": 1000})
    save(project, step).run(*flags, code=1)
    usage = project.resume().json["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (1070, 117)
    assert "Listed." in model.requests[-1].last and len(model.requests) == 5
    assert "context window" in project.saage("logs", "r", code=0).stdout


def test_an_answer_that_misses_the_schema_is_asked_for_again_twice(project, model, flags):
    missed = Say('{"n": 1}', stop="schema_enforcement_failed")
    model.queue(missed, missed, missed, call("never_reached"))
    failed = save(project, agent(tools=[], schema=SCHEMA)).run(*flags, code=1)
    assert failed.error["kind"] == "schema" and len(model.requests) == 3
    assert "Schema" in model.requests[-1].last and "tool" not in model.requests[-1].last


def test_a_model_with_no_tools_is_not_told_to_call_one(project, model):
    model.respond = lambda request: Say(stop="function_call_filter: MALFORMED_FUNCTION_CALL")
    save(project, agent(tools=[])).run(code=1)
    assert len(model.requests) == 3 and "You have no tools" in model.requests[-1].last
