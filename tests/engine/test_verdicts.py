import pytest
from support.steps import agent, save, sh, step

PASS, FAIL = sh("p", "echo ACTION: pass"), sh("f", "echo ACTION: fail")
SILENT, BROKEN = sh("s", "true"), sh("b", "false")


def passes(project, check, **keys):
    loop = step("retry_loop", "loop", action=sh("act", "true"), check=check, max_iterations=1)
    outcome = save(project, loop | {"on_failure": "stop"}, **keys).run(code=None)
    assert (outcome.code, outcome.error and outcome.error["kind"]) in ((0, None), (1, "exhausted"))
    return outcome.code == 0


@pytest.mark.parametrize(
    ("text", "code", "expected"),
    [
        ("", 0, True),
        ("", 1, False),
        ("ACTION: pass", 1, False),
        ("ACTION: fail", 0, False),
        ("action: FAILED.", 0, False),
        ("**ACTION:** `fail`", 0, False),
        ("__Action__: _fail_", 0, False),
        ("ACTION: fail\r\n", 0, False),
        ("ACTION: fail\nACTION: pass", 0, True),
        ("ACTION: pass\nACTION: fail", 0, False),
        ("ACTION: retry", 0, False),
        ("transaction: failed", 0, True),
    ],
)
def test_a_command_check(project, text, code, expected):
    check = sh("check", f"printf %s {{{{ text }}}}; exit {code}")
    assert passes(project, check, shared={"text": text}) is expected


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (["### ACTION: **Pass**"], True),
        (["ACTION: fail"], False),
        (["Looks fine.", "ACTION: complete", "ACTION: pass"], True),
        (["Looks fine."] * 3, False),
        ([{"text": "ACTION: pass", "stop": "truncated"}] * 3, False),
        ([{"text": "ACTION: pass", "calls": ["list_files"]}] * 5, False),
    ],
)
def test_an_agent_check_must_finish_and_say_pass(project, replies, expected):
    assert passes(project, agent(max_steps=2), replies={"a": replies}) is expected


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ([SILENT, PASS], True),
        ([PASS, FAIL], False),
        ([FAIL, PASS], False),
        ([BROKEN, PASS], False),
        (step("parallel", "all", body=[PASS, SILENT]), True),
        (step("parallel", "all", body=[FAIL, PASS]), False),
        (step("parallel", "all", body=[sh("odd", "echo ACTION: unsure"), PASS]), False),
        (
            step(
                "for_each", "each", over=["fail", "pass"], body=sh("c", "echo ACTION: {{ item }}")
            ),
            False,
        ),
        (step("counting_loop", "twice", max_iterations=2, body=[FAIL, PASS]), False),
        (step("flow", "sub", flow="failing.yaml"), False),
    ],
)
def test_a_composite_check(project, check, expected):
    save(project, FAIL, file="failing.yaml")
    assert passes(project, check, defaults={"on_failure": "continue"}) is expected


def test_a_verdict_outside_a_check_decides_nothing(project):
    assert save(project, FAIL).run().json["status"] == "completed"
