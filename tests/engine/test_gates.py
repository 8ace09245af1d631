import pytest
from support.project import finish, wait_until
from support.steps import after, failure, gate, mark, save, sh, step


def answer(project, verb, *args, code=0):
    return project.saage(verb, "r", *args, "--json", code=code)


def test_a_gate_parks_the_run_until_it_is_approved(project):
    steps = mark("before"), gate(prompt="Ship {{ v }}?"), mark("after")
    parked = save(project, *steps, shared={"v": 2}, finally_=[mark("tidy")]).run(code=3)
    assert (parked.json["status"], parked.error) == ("waiting", None)
    assert parked.stderr.count("Ship 2?") == 1
    assert "saage approve r" in parked.stderr
    project.resume(code=3)
    assert project.lines("trace") == ["before"]
    outcome = answer(project, "approve", "--note", "go")
    assert outcome.shared["results"]["g"] == {"approved": True, "note": "go"}
    assert project.lines("trace") == ["before", "after", "tidy"]
    assert "not waiting" in answer(project, "approve", code=2).stderr


def test_a_rejection_stops_the_run_whatever_the_defaults(project):
    save(project, gate(), mark("after"), defaults={"on_failure": "continue"}).run(code=3)
    outcome = answer(project, "reject", "--note", "not today", code=1)
    assert failure(outcome) == ("rejected", "g")
    assert outcome.shared["results"]["g"] == {"approved": False, "note": "not today"}
    project.resume(code=3)
    assert not project.lines("trace")


def test_a_gate_as_a_check_asks_once_an_attempt(project):
    save(project, step("retry_loop", "loop", action=mark("act"), check=gate())).run(code=3)
    answer(project, "reject", code=3)
    answer(project, "approve")
    assert project.lines("trace") == ["act", "act"]


def test_with_stop_on_failure_only_a_note_starts_another_attempt(project):
    action = [mark("act"), sh("need", "test ! -e blocked")]
    loop = step("retry_loop", "loop", action=action, check=gate(), stop_on_failure=True)
    save(project, {**loop, "max_iterations": 2}).run(code=3)
    assert failure(answer(project, "reject", "--note", " ", code=1)) == ("rejected", "loop[1]/g")
    project.resume(code=3)
    blocked = project.write("blocked", "")
    assert failure(answer(project, "reject", "--note", "No.", code=1)) == ("exit", "loop[2]/need")
    blocked.unlink()
    project.resume(code=3)
    assert project.lines("trace") == ["act", "act"]
    assert failure(answer(project, "reject", "--note", "No.", code=1)) == ("exhausted", "loop")
    project.resume(code=3)
    answer(project, "approve")
    assert project.lines("trace") == ["act"] * 3


def test_a_question_that_is_cut_can_be_read_whole(project):
    save(project, gate(prompt="{{ 'a' * 2000 }} MIDDLE {{ 'z' * 2000 }}"))
    shown = project.saage("run", "flow.yaml", "--run-id", "r", "-q", code=3).stderr
    assert "MIDDLE" not in shown and "Read all of it with: saage logs r g\n" in shown
    assert "MIDDLE" in project.saage("logs", "r", "g").stdout


def test_a_gate_in_a_loop_in_a_branch_parks_once_the_rest_is_done(project):
    loop = step("counting_loop", "loop", max_iterations=2, body=[gate(), mark("passed")])
    branches = [loop, mark("other"), mark("last", needs=["loop"])]
    save(project, step("parallel", "all", body=branches)).run(code=3)
    assert project.lines("trace") == ["other"]
    assert answer(project, "approve", code=3).json["gates"][0]["path"] == "all/loop[2]/g"
    answer(project, "approve")
    assert project.lines("trace") == ["other", "passed", "passed", "last"]


def test_one_of_several_gates_must_be_named(project):
    body = [gate(), sh("c", "echo {{ item }} >> trace")]
    save(project, step("for_each", "each", over=["x", "y"], body=body, max_concurrency=2)).run(
        code=3
    )
    assert "each[1]/g" in answer(project, "approve", code=2).stderr
    answer(project, "approve", "each[1]/g", code=3)
    answer(project, "approve", "g")
    assert project.lines("trace") == ["y", "x"]


@pytest.mark.parametrize(("verb", "code"), [("approve", 0), ("reject", 1)])
def test_a_live_run_is_answered_from_another_process(project, verb, code):
    asking = step("sequence", "ask", body=[gate(), mark("passed")])
    save(project, step("parallel", "all", body=[asking, sh("busy", after("release"))]))
    process = project.spawn(*project.run_args())
    wait_until(lambda: project.saage(verb, "r").code != 2)
    project.write("release", "")
    assert finish(process).code == code
    assert project.lines("trace") == ["passed"] * (1 - code)
