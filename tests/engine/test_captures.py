import pytest
from support.steps import failure, save, sh


@pytest.mark.parametrize(
    ("stdout", "regex", "value", "spelling"),
    [
        ("v=1 v=7", r"v=(\S+)", 7, "7"),
        ("v=.5", r"v=(\S+)", 0.5, ".5"),
        ("v=1e-05", r"v=(\S+)", 1e-05, "1e-05"),
        ("v=3.10", r"v=(\S+)", 3.1, "3.10"),
        ("v=007", r"v=(\S+)", "007", "007"),
        ("v=nan", r"v=(\S+)", "nan", "nan"),
        ("v=1_000", r"v=(\S+)", "1_000", "1_000"),
        ("job-12 job-34", r"job-\d+", "job-34", "job-34"),
    ],
)
def test_the_last_match_is_captured(project, stdout, regex, value, spelling):
    steps = sh("c", f"echo {stdout}", set={"v": regex}), sh("show", "printf %s {{ v }}")
    shared = save(project, *steps).run().shared
    assert (shared["v"], shared["results"]["show"]["stdout"]) == (value, spelling)


def test_no_match_fails_the_step_and_keeps_the_old_value(project):
    command = sh("c", "echo b=2; echo a=9 >&2", set={"a": r"a=(\d)", "b": r"b=(\d)"})
    outcome = save(project, command, shared={"a": 1}).run(code=1)
    assert failure(outcome) == ("no_match", "c")
    assert (outcome.shared["a"], outcome.shared["b"]) == (1, 2)


@pytest.mark.parametrize("default", [0, None, "none"])
def test_a_default_stands_in_for_no_match(project, default):
    command = sh("c", "true", set={"a": {"regex": "x", "default": default}})
    assert save(project, command, shared={"a": 1}).run().shared["a"] == default


@pytest.mark.parametrize(
    ("end", "keys", "kind", "value"),
    [("exit 1", {}, "exit", 2), ("sleep 60", {"timeout": 0.2}, "timeout", 1)],
)
def test_a_failed_step_writes_its_captures_unless_it_timed_out(project, end, keys, kind, value):
    command = sh("c", f"echo a=2; {end}", set={"a": r"a=(\d)"}, **keys)
    outcome = save(project, command, shared={"a": 1}).run(code=1)
    assert (outcome.error["kind"], outcome.shared["a"]) == (kind, value)


@pytest.mark.parametrize(
    "printed", [r"loss=7\r\n", r"\357\273\277loss=7\n", r"loss=9\rloss=7\rdone"]
)
def test_any_line_ending_ends_a_line(project, printed):
    save(project, sh("c", f"printf '{printed}'", set={"loss": r"^loss=(.+)$"}))
    assert project.run().shared["loss"] == 7
