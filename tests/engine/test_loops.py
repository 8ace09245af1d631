import pytest
from support.steps import assign, failure, mark, receipts, save, sh, step


def ending(outcome):
    metrics = outcome.shared["step_metrics"]["loop"]
    return metrics["iterations"], metrics["exit_reason"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (10, "max_iterations")),
        ({"max_iterations": 0}, (0, "max_iterations")),
        ({"max_iterations": "{{ cap | default(4) }}"}, (4, "max_iterations")),
        ({"exit_when": "n >= 0"}, (1, "exit_when")),
        ({"exit_when": "n == 3", "max_iterations": 3}, (3, "exit_when")),
        ({"exit_when": "{{ iteration == 2 }}"}, (2, "exit_when")),
    ],
)
def test_a_counting_loop_ends(project, keys, expected):
    loop = step("counting_loop", "loop", body=assign("add", n="n + 1"), **keys)
    outcome = save(project, loop, shared={"n": 0}).run()
    assert (ending(outcome), outcome.shared["n"]) == (expected, expected[0])


@pytest.mark.parametrize("bound", ["many", -1, 1.5, None, True, [2]])
def test_a_bound_that_is_no_count_fails_the_loop(project, bound):
    loop = step("counting_loop", "loop", body=mark("body"), max_iterations="{{ n }}")
    assert failure(save(project, loop, shared={"n": bound}).run(code=1)) == ("expression", "loop")


def test_each_loop_has_its_own_iteration(project):
    note = "echo {{ iteration }} >> trace"
    inner = step("counting_loop", "inner", max_iterations=3, body=sh("in", note))
    save(project, step("counting_loop", "outer", max_iterations=2, body=[inner, sh("out", note)]))
    assert "iteration" not in project.run().shared
    assert "".join(project.lines("trace")) == "12311232"


def test_a_retry_loop_repeats_until_its_check_passes(project):
    check = sh("check", "test {{ iteration }} = 2")
    outcome = save(project, step("retry_loop", "loop", action=mark("act"), check=check)).run()
    assert project.lines("trace") == ["act"] * 2
    assert (ending(outcome)[0], receipts(outcome)) == (2, [])


def test_an_exhausted_retry_loop_says_why(project):
    loop = step("retry_loop", "loop", action=mark("act"), check=sh("check", "echo 2 red; false"))
    outcome = save(project, loop).run(code=1)
    assert (failure(outcome), ending(outcome)[0]) == (("exhausted", "loop"), 3)
    assert "2 red" in outcome.error["message"]


@pytest.mark.parametrize(
    ("on_failure", "code", "trace"), [("stop", 1, []), ("continue", 0, ["check"])]
)
def test_a_failed_action_is_checked_only_if_tolerated(project, on_failure, code, trace):
    action = sh("act", "false", on_failure=on_failure)
    save(project, step("retry_loop", "loop", action=action, check=mark("check"))).run(code=code)
    assert project.lines("trace") == trace


def polling(poll, **keys):
    times = {"interval_seconds": 0.01, "max_wait_seconds": "1m"}
    return step("polling_loop", "loop", poll=sh("poll", poll), **times | keys)


@pytest.mark.parametrize(
    ("last", "kind"), [("complete", None), ("failed", "job_failed"), ("FAIL", "job_failed")]
)
def test_a_poll_gives_the_verdict(project, last, kind):
    says = ["ACTION: running", "transaction: complete", f"ACTION: {last}"]
    save(project, polling("echo {{ says[iteration - 1] }}"), shared={"says": says})
    outcome = project.run(code=1 if kind else 0)
    assert (outcome.error and outcome.error["kind"], ending(outcome)[0]) == (kind, 3)


def test_a_failed_poll_is_data_for_the_status_step(project):
    status = sh("status", "echo ACTION: {{ 'complete' if results.poll.exit == 2 else 'running' }}")
    assert ending(save(project, polling("exit {{ iteration }}", status=status)).run())[0] == 2


@pytest.mark.parametrize(
    ("poll", "keys"),
    [("true", {}), ("true", {"interval_seconds": "1h"}), ("echo ACTION: complete; sleep 600", {})],
)
def test_the_cap_on_polling_is_hard(project, poll, keys):
    save(project, polling(poll, max_wait_seconds=0.2, **keys), defaults={"on_failure": "continue"})
    assert failure(project.run(code=1)) == ("timeout", "loop")


def test_a_status_step_that_fails_cannot_complete_the_job(project):
    loop = polling("true", status=sh("status", "echo ACTION: complete; false"), max_wait_seconds=1)
    assert save(project, loop).run(code=1).json["status"] == "failed"


def nested(depth):
    inner = mark("deepest")
    for level in range(depth - 1):
        inner = [
            step("sequence", f"s{level}", body=inner),
            step("counting_loop", f"s{level}", body=inner, max_iterations=1),
            step("parallel", f"s{level}", body=inner),
            step("for_each", f"s{level}", body=inner, over=[1]),
            step(
                "retry_loop",
                f"s{level}",
                action=inner,
                check=assign(f"c{level}", **{f"v{level}": 1}),
            ),
        ][level % 5]
    return inner


def test_steps_nest_64_deep(project):
    save(project, nested(64)).run()
    assert project.lines("trace") == ["deepest"]


def test_deeper_nesting_is_refused(project):
    assert "64" in save(project, nested(66)).run(code=2).stderr
