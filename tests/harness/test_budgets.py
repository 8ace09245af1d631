import pytest
from support.standin import Say
from support.steps import agent, failure, mark, save, sh, step

WORKING = Say(calls=[("append_file", {"path": "trace", "content": "turn\n"})], usage=(100, 50))
DONE = Say("Done.", usage=(100, 50))  # each costs $0.20


def test_usage_adds_up_per_step_and_per_run(project, model):
    model.queue(WORKING, DONE, DONE)
    outcome = save(project, agent("first"), agent("second")).run()
    usage = outcome.json["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (300, 150)
    assert usage["cost_usd"] == pytest.approx(0.6)
    lines = outcome.stderr.splitlines()
    for words in ("first", "$0.40"), ("second", "$0.20"), ("$0.60",):
        assert any(all(word in line for word in words) for line in lines), outcome.stderr


@pytest.mark.parametrize(
    ("budget", "raised"), [({"usd": 0.3}, "usd=1"), ({"tokens": 200}, "tokens=1000")]
)
def test_a_spent_budget_halts_until_it_is_raised(project, model, budget, raised):
    model.queue(WORKING, WORKING, DONE)
    save(project, agent(), file="child.yaml")
    tolerant = step("flow", "sub", flow="child.yaml", on_failure="continue")
    outcome = save(project, tolerant, mark("next"), budget=budget).run(code=1)
    assert (outcome.error["kind"], outcome.json["tolerated"]) == ("budget", [])
    assert "--budget" in outcome.stderr
    assert project.resume(code=1).error["kind"] == "budget"
    assert len(model.requests) == 2
    assert project.resume("--budget", raised).json["usage"]["input_tokens"] == 300
    assert project.lines("trace") == ["turn", "turn", "next"]


def test_a_time_budget_halts_until_it_is_raised(project):
    save(project, sh("c", "sleep 0.3; echo c >> trace"), mark("next"))
    assert project.run("--budget", "seconds=0.25", code=1).error["kind"] == "budget"
    project.resume(code=1)
    project.resume("--budget", "seconds=1h")
    assert project.lines("trace") == ["c", "next"]


def test_calls_in_flight_at_a_halt_are_recorded(project, model):
    model.respond = lambda request: Say("Done.", usage=(100, 50), delay=0.1)
    each = step(
        "for_each", "each", over="range(6)", body=agent(), max_concurrency=3, max_failures=6
    )
    outcome = save(project, each, budget={"tokens": 100}).run(code=1)
    assert failure(outcome)[0] == "budget"
    assert outcome.json["usage"]["input_tokens"] == 100 * len(model.requests) <= 300
    project.resume("--budget", "tokens=10000")
    assert len(model.requests) == 6


def test_an_unknown_price_is_never_zero(project, model):
    model.queue(DONE)
    save(project, mark("c"), agent(model="unlisted"))
    assert "price" in project.run("--budget", "usd=1", code=2).stderr
    assert not project.lines("trace")
    outcome = project.run()
    assert outcome.json["usage"]["cost_usd"] is None
    assert "unknown" in outcome.stderr
