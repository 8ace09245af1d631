"""on_failure, timeouts and finally."""

import pytest
from support.steps import failure, mark, receipts, save, sh, step

BAD, HUNG = sh("bad", "false"), sh("hung", "sleep 600")
TIDY = [sh("tidy", "echo {{ run.status }} >> trace")]


@pytest.mark.parametrize(
    ("inner", "outer", "defaults", "trace"),
    [
        ({"on_failure": "continue"}, {}, {}, ["inside", "next"]),
        ({}, {"on_failure": "continue"}, {}, ["next"]),
        ({}, {}, {"on_failure": "continue"}, ["inside", "next"]),
    ],
)
def test_a_tolerated_failure_leaves_a_receipt(project, inner, outer, defaults, trace):
    group = step("sequence", "group", body=[BAD | inner, mark("inside")], **outer)
    outcome = save(project, group, mark("next"), defaults=defaults).run()
    assert (project.lines("trace"), outcome.error) == (trace, None)
    assert receipts(outcome) == [("exit", "group/bad")]
    assert outcome.shared["step_metrics"]["bad"]["status"] == "failed"
    assert "tolerated" in outcome.stderr.lower()


def test_a_steps_own_stop_beats_the_default(project):
    save(project, BAD | {"on_failure": "stop"}, defaults={"on_failure": "continue"})
    assert failure(project.run(code=1)) == ("exit", "bad")


def test_a_command_that_times_out_exits_124(project):
    outcome = save(project, HUNG | {"timeout": "{{ t }}"}, shared={"t": "0.1s"}).run(code=1)
    assert failure(outcome) == ("timeout", "hung")
    assert outcome.shared["results"]["hung"]["exit"] == 124


@pytest.mark.parametrize(
    "outer",
    [
        step("sequence", "outer", body=[HUNG | {"on_failure": "continue"}, mark("inside")]),
        step("retry_loop", "outer", action=HUNG, check=mark("inside")),
        step(
            "counting_loop",
            "outer",
            body=step("assign", "s", values={"x": 1}),
            max_iterations=10**9,
        ),
        step("parallel", "outer", body=[HUNG, mark("inside", needs=["hung"])]),
        step("for_each", "outer", over=[1, 2], body=HUNG, max_failures=2),
    ],
    ids=lambda outer: outer["type"],
)
def test_a_timeout_ends_all_that_is_inside(project, outer):
    limited = outer | {"timeout": 0.1, "on_failure": "continue"}
    outcome = save(project, limited, mark("next")).run("-q")
    assert (receipts(outcome)[-1], project.lines("trace")) == (("timeout", "outer"), ["next"])


@pytest.mark.parametrize(
    ("work", "keys", "status", "kind"),
    [
        (sh("ok", "true"), {}, "completed", None),
        (BAD, {}, "failed", "exit"),
        (sh("c", "sleep 0.2"), {"budget": {"seconds": 0.1}}, "failed", "budget"),
    ],
)
def test_finally_sees_how_the_run_ended(project, work, keys, status, kind):
    outcome = save(project, work, sh("more", "true"), finally_=TIDY, **keys).run(
        code=int(bool(kind))
    )
    assert (outcome.error and outcome.error["kind"], project.lines("trace")) == (kind, [status])


@pytest.mark.parametrize(("work", "blamed"), [(sh("ok", "true"), "broken"), (BAD, "bad")])
def test_a_failure_in_finally_fails_the_run_but_hides_no_other(project, work, blamed):
    outcome = save(project, work, finally_=[sh("broken", "false")]).run(code=1)
    assert outcome.error["step"].endswith(blamed)
    assert outcome.json["outputs"] == {}


def test_finally_runs_afresh_after_a_resume(project):
    save(project, sh("c", "test -e fixed"), finally_=TIDY).run(code=1)
    project.write("fixed", "")
    assert "--from" in project.resume().stderr
    assert project.lines("trace") == ["failed", "completed"]
