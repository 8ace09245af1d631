import pytest
from support.standin import Fail, call
from support.steps import agent, failure, mark, save, sh, step


@pytest.mark.parametrize(("fault", "attempts"), [(Fail(503), 2), (Fail(401), 1)])
def test_an_outage_halts_and_resumes_at_the_same_call(project, model, fault, attempts):
    model.queue(call("append_file", path="trace", content="once\n"), *[fault] * attempts, "Done.")
    loop = step("retry_loop", "loop", action=agent(on_failure="continue"), check=mark("check"))
    outcome = save(project, loop).run(code=1)
    assert failure(outcome) == ("provider", "loop[1]/a")
    assert "saage resume r" in outcome.stderr
    project.resume()
    assert model.requests[-1].body == model.requests[1].body
    assert project.lines("trace") == ["once", "check"]


def test_a_fallback_takes_over_in_mid_conversation(project, model):
    model.queue(call("list_files"), Fail(503), Fail(503), "Done.")
    save(project, agent(), provider={"fallback": [{"model": "spare"}]}).run()
    assert [request.body["model"] for request in model.requests] == ["small"] * 3 + ["spare"]
    assert "flow.yaml" in model.requests[-1].last


@pytest.mark.parametrize(
    ("flags", "used"), [([], ["pinned", "own"]), (["--model", "flag"], ["flag"] * 2)]
)
def test_flags_beat_a_step_which_beats_the_pin(project, model, flags, used):
    model.queue("Done.", "Done.")
    save(project, agent(), agent("b", model="own"), provider={"model": "pinned"}).run(*flags)
    assert [request.body["model"] for request in model.requests] == used


@pytest.mark.parametrize(
    ("keys", "word"),
    [({}, "--provider"), ({"provider": {"type": "openai", "model": "m"}}, "OPENAI_API_KEY")],
)
def test_a_missing_provider_or_key_is_found_before_the_first_step(project, keys, word):
    save(project, agent(**keys), file="child.yaml")
    assert (
        word in save(project, mark("c"), step("flow", "sub", flow="child.yaml")).run(code=2).stderr
    )
    assert not project.lines("trace")


def test_a_flow_without_agents_needs_no_key(project):
    save(project, sh("c", "true"), provider={"type": "openai", "model": "m"})
    assert project.run().json["status"] == "completed"
