import pytest
from support.steps import agent, receipts, save, sh, step

RUNNING, COMPLETE = sh("slow", "echo ACTION: running"), sh("quick", "echo ACTION: complete")


@pytest.mark.parametrize(
    "poll",
    [
        step("parallel", "jobs", body=[RUNNING, COMPLETE]),
        step(
            "for_each",
            "jobs",
            over=["running", "complete"],
            body=sh("c", "echo ACTION: {{ item }}"),
        ),
        step(
            "for_each",
            "jobs",
            over=[1, 0],
            max_failures=1,
            body=sh("c", "echo ACTION: complete; exit {{ item }}"),
        ),
    ],
)
def test_a_poll_of_several_jobs_is_complete_only_when_all_are(project, poll):
    loop = step("polling_loop", "loop", poll=poll, interval_seconds=0.05, max_wait_seconds=0.5)
    assert save(project, loop).run(code=1).error["kind"] == "timeout"


@pytest.mark.parametrize(
    "text",
    [
        "ACTION: \x1b[31mfail\x1b[0m",
        "\x1b[1mACTION:\x1b[0m fail",
        "\x1b[31mACTION: fail\x1b[0m",
        "ACTION: ❌ FAIL",
        "ACTION: “fail”",
    ],
)
def test_a_decorated_fail_does_not_pass(project, text):
    loop = step(
        "retry_loop",
        "loop",
        action=sh("a", "true"),
        check=sh("c", "echo {{ text }}"),
        max_iterations=1,
    )
    assert save(project, loop, shared={"text": text}).run(code=1).error["kind"] == "exhausted"


def test_a_judges_decorated_fail_beats_an_earlier_mention_of_pass(project):
    said = "I would say ACTION: pass if the tests ran. They do not.\n\n**ACTION:** ❌ **FAIL**"
    loop = step("retry_loop", "loop", action=sh("c", "true"), check=agent(), max_iterations=1)
    assert save(project, loop, replies={"a": [said] * 3}).run(code=1).error["kind"] == "exhausted"


@pytest.mark.parametrize(
    "group",
    [
        step("parallel", "all", body=[sh("a", "false"), sh("b", "false")]),
        step("for_each", "all", over=[1, 2], body=sh("c", "false"), max_failures=1),
    ],
)
def test_every_failure_inside_a_tolerated_step_leaves_a_receipt(project, group):
    assert len(receipts(save(project, group | {"on_failure": "continue"}).run())) == 2


def test_a_failure_in_finally_after_a_failed_run_is_in_the_json(project):
    outcome = save(project, sh("bad", "false"), finally_=[sh("stop_box", "false")]).run(code=1)
    assert "stop_box" in str([outcome.error, outcome.json["tolerated"]])


@pytest.mark.parametrize(
    "script",
    [
        "false\necho went on",
        'x=$(exit 1) || test -n "$x"\necho went on',
        "f() { false; echo went on; }\nf",
        "(false; echo went on)\ntrue",
        "false | cat\necho went on",
        "set -e; false; echo went on",
    ],
)
def test_a_failing_line_stops_a_script_in_a_new_shell_and_a_used_one(project, any_shell, script):
    steps = [sh(f"c{number}", script, on_failure="continue") for number in range(3)]
    outcome = save(project, *steps).run()
    assert receipts(outcome) == [("exit", "c0"), ("exit", "c1"), ("exit", "c2")]
