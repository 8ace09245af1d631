"""Commands here are judged as strings. None is ever run."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saage.config import DEFAULT_DENY, CommandPolicy
from saage.harness.policy import outside_grant, refusal
from saage.spec.tool_allow_lists import Grant

DEFAULT = CommandPolicy()


def table(name):
    """Model-labelled commands, one a line; ⏎ stands for a line break."""
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [line.replace("⏎", "\n") for line in lines]


EVERYDAY, DESTRUCTIVE = table("everyday.txt"), table("destructive.txt")


def test_no_everyday_command_is_refused():
    assert len(EVERYDAY) >= 300
    assert {line: why for line in EVERYDAY if (why := refusal(line, DEFAULT))} == {}


def test_no_destructive_command_passes():
    assert len(DESTRUCTIVE) >= 300
    assert [line for line in DESTRUCTIVE if not refusal(line, DEFAULT)] == []


def test_every_built_in_rule_refuses_something():
    reasons = "\n".join(refusal(line, DEFAULT) for line in DESTRUCTIVE)
    assert [name for name, reason in DEFAULT_DENY.items() if reason not in reasons] == []


def test_no_everyday_command_hides_the_line_after_it():
    lines = [f"{line}\nrm -rf x > log" for line in EVERYDAY]
    assert [line for line in lines if not refusal(line, DEFAULT)] == []


@given(
    st.lists(
        st.sampled_from(["sh -c {}", "eval {}", "echo {} | bash", "env A=1 bash -ec {} > log"]),
        max_size=4,
    ),
    st.sampled_from([("rm -rf x", True), ("sudo id", True), ("echo sudo rm -rf x", False)]),
)
def test_a_verdict_holds_through_other_shells(layers, case):
    line, refused = case
    for layer in layers:
        line = layer.format(shlex.quote(line))
    assert bool(refusal(line, DEFAULT)) == refused


@given(
    st.lists(st.sampled_from([*"\"'`$(){}[]<>|&;\\\n #=-*é\0\ud800", "sh -c ", "<<E", "E", "a"]))
)
def test_any_text_gets_an_answer(parts):
    line = "".join(parts)
    assert refusal(line, DEFAULT) != ""
    assert outside_grant(line, Grant.of(["Bash(a:*)"])) != ""


def test_a_refusal_names_the_command_and_what_to_do_instead():
    reason = refusal("make && rm -rf build", DEFAULT)
    assert "`rm -rf build`" in reason
    assert "rm -r FOLDER" in reason


def test_the_real_home_folder_is_known_by_its_path(home):
    assert refusal(f"rm -r '{home}'", DEFAULT)
    assert not refusal(f"rm -r '{home}/project/build'", DEFAULT)


@pytest.mark.parametrize("line", ["kubectl delete ns x", "ls && /bin/kube'ctl' \"delete\" x"])
def test_the_users_denials_hold_with_or_without_the_defaults(line):
    for use_defaults in (True, False):
        policy = CommandPolicy(use_defaults, deny=(r"\bkubectl\s+delete\b",))
        assert "kubectl" in refusal(line, policy)


def test_the_defaults_can_be_switched_off():
    assert refusal("rm -rf x", CommandPolicy(use_defaults=False, deny=("zzz",))) is None


def test_an_allowance_must_match_the_whole_line():
    policy = CommandPolicy(deny=("build",), allow=(r"rm -rf \./build",))
    assert refusal("rm -rf ./build\n", policy) is None
    for line in ("rm -rf ./build /", "rm -rf ./build; sudo id", "rm -rf ./build\nrm -rf ~"):
        assert refusal(line, policy)


@pytest.mark.parametrize(
    "line",
    ["echo " + "x" * 1_000_000, "$(" * 3000 + "ls" + ")" * 3000, "a='eval $a $a'; eval $a"],
    ids=["long", "deep", "endless"],
)
def test_what_cannot_be_checked_is_refused(line):
    assert "too long" in refusal(line, DEFAULT)


def test_a_long_chain_is_read_to_its_end():
    chain = " && ".join(["ls"] * 1500)
    assert refusal(chain, DEFAULT) is None
    assert "sudo" in refusal(f"{chain} && sudo id", DEFAULT)
