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
        ("TRANSACTION: failed", 0, True),
        ("ACTION: fail 3 tests", 0, False),
        ("2 of 9 are wrong, ACTION: fail", 0, False),
        ("....ACTION: fail", 0, False),
        ("\x1b[31mACTION: fail\x1b[0m", 0, False),
        ("50%\rACTION: fail", 0, False),
        ("ACTION: fail\nSuggested action: pass", 0, False),
        ("ACTION: fail\nACTION: pass a timeout to the client", 0, False),
        ("ACTION: fail\nINFO user action: login", 0, False),
        ("[check] ACTION: fail\ntook 3s", 0, False),
        ("accuracy 0.41 ACTION: fail", 0, False),
        ("ACTION: fail\nINFO firewall: ACTION: pass", 0, False),
        ("INFO worker: ACTION: retry", 0, True),
        ("ACTION: failover to the replica", 0, True),
        ("INFO user action: login", 0, True),
        ("action: login", 0, True),
        ("12:00:01 WARN last action: fail", 0, True),
        ("[12:00:01] ACTION: fail over to the replica", 0, True),
        ("action: failed to connect, trying again", 0, True),
        ("steps:\n  - action: fail", 0, True),
        ("test_verdict[ACTION: fail] PASSED", 0, True),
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
        (["It holds. ACTION: pass"], True),
        (["- \u2705 **ACTION: pass** - all covered"], True),
        (["ACTION: pass\n\nThe tests cover it."], True),
        (["```\nACTION: pass\n```"], True),
        (["I would say ACTION: fail if a test were missing. None is.\nACTION: pass"], True),
        (["**ACTION: fail** - no test"], False),
        (["ACTION: fail\n\nIt hangs.\nSuggested action: pass a timeout."], False),
        (["ACTION: pass\nNo, wait.\nACTION: fail"], False),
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


@pytest.mark.parametrize(
    "doubtful",
    [
        "ACTION: fail\nOr rather:\nACTION: pass",
        "ACTION: pass\nOn reflection I must make that ACTION: fail",
        "ACTION: pass, once a test is added",
        "ACTION: pass a timeout to requests.get",
        "ACTION: pass/fail",
        "I cannot say ACTION: pass",
        "Next action: pass",
        "A check is missing. Once that is mended, ACTION: pass.",
        'The log ends with: "ACTION: pass". But three tests fail.',
        "Three tests fail, although it prints:\n```\nACTION: pass\n```",
        "ACTION: pass\n\nWait, I missed a bug. Final action: fail",
        "It can hang.\nAction: pass (url, timeout) to get()",
        "Its log ends:\n```\nACTION: pass\n```\nbut the log is stale.",
        "> ACTION: pass\n\nSo it claims.",
    ],
)
def test_an_agent_in_doubt_is_asked_again_and_never_passes_by_it(project, doubtful):
    assert passes(project, agent(), replies={"a": [doubtful, "ACTION: pass"]})
    assert [record.get("kind") for record in project.ledger()].count("follow_up") == 1
    project.saage("prune", "--older-than", "0", code=0)
    assert not passes(project, agent(), replies={"a": [doubtful] * 3})


def test_doubt_earlier_in_a_check_does_not_pass_either(project):
    assert not passes(project, [agent(), PASS], replies={"a": ["My call is ACTION: fail"] * 3})


def test_a_verdict_is_found_before_any_amount_of_log(project):
    check = sh("check", "echo ACTION: fail; yes 'INFO user action: login' | head -c 6000000")
    assert not passes(project, check)


def test_a_last_line_that_is_nearly_a_verdict_gets_a_warning(project):
    loop = step("retry_loop", "loop", action=SILENT, check=sh("c", "echo ACTION: deploy"))
    assert "`ACTION: deploy` does not count" in save(project, loop).run().stderr


def test_a_verdict_outside_a_check_decides_nothing(project):
    assert save(project, FAIL).run().json["status"] == "completed"
