import pytest
from support.steps import assign, failure, gate, mark, receipts, save, sh, step


def sub(**knobs):
    return step("flow", "sub", flow="child", with_=knobs)


def child(project, *steps, **keys):
    save(project, *steps, file="child/flow.yaml", **keys)


def test_a_sub_flow_has_its_own_store_in_the_same_workspace(project):
    outputs = {"total": "sum", "label": "label", "saw": "mine is defined", "home": "flow_dir"}
    knobs = {"numbers": [], "label": ""}
    child(project, mark("c"), assign("add", sum="numbers | sum"), shared=knobs, outputs=outputs)
    steps = sub(numbers="{{ mine }}", label="n={{ mine[0] }}"), assign("c", got="results.sub.total")
    shared = save(project, *steps, shared={"mine": [1, 2]}).run().shared
    home = str(project.folder / "child")
    assert shared["results"]["sub"] == {"total": 3, "label": "n=1", "saw": False, "home": home}
    assert (shared["got"], "sum" in shared, project.lines("trace")) == (3, False, ["c"])


def test_a_failure_inside_runs_its_finally_and_fails_the_parent(project):
    child(project, sh("c", "false"), finally_=[sh("tidy", "echo {{ run.status }} >> trace")])
    assert failure(save(project, sub(), mark("next")).run(code=1)) == ("exit", "sub/c")
    assert project.lines("trace") == ["failed"]


def test_receipts_and_gates_inside_reach_the_run(project):
    child(project, sh("c", "false", on_failure="continue"), gate())
    save(project, sub()).run(code=3)
    assert receipts(project.saage("approve", "r", "--json", code=0)) == [("exit", "sub/c")]


def test_the_parents_defaults_stay_outside(project):
    child(project, sh("c", "false"), mark("next"))
    save(project, sub(), defaults={"on_failure": "continue"}).run()
    assert not project.lines("trace")


@pytest.mark.parametrize(
    ("knobs", "code"), [({}, 2), ({"n": 1, "m": 1}, 2), ({"n": "{{ 'x' }}"}, 1)]
)
def test_a_sub_flows_inputs_are_checked(project, knobs, code):
    child(project, mark("c"), inputs={"n": {"type": "integer", "required": True}})
    save(project, sub(**knobs)).run(code=code)
    assert not project.lines("trace")


def test_a_cycle_of_flows_is_refused(project):
    child(project, step("flow", "back", flow="../flow.yaml"))
    assert "cycle" in save(project, sub()).run(code=2).stderr
