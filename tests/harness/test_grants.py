import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from saage.harness.policy import outside_grant
from saage.spec.tool_allow_lists import DEFAULT_TOOLS, Grant, check_tool, split_tools, widens

GIT = Grant.of(["Bash(git:*)", "Bash(wc -l)", "Bash(xargs *)", "Bash(timeout 9 pytest *)"])


def test_lists_split_at_commas_and_spaces_outside_parentheses():
    assert split_tools(" Read,Bash(git add *)  Bash(a:*, b:*),\nGrep ") == (
        "Read",
        "Bash(git add *)",
        "Bash(a:*, b:*)",
        "Grep",
    )


@pytest.mark.parametrize(
    "entry",
    [
        "read_file",
        "Read",
        "Read(**)",
        "Bash(git:*)",
        "TodoWrite",
        "Task(x)",
        "mcp__db",
        "mcp__db__*",
        "mcp__a-b__c",
        "mine",
    ],
)
def test_known_entries_are_accepted(entry):
    assert check_tool(entry, ["mine"]) is None


def test_a_misspelt_tool_gets_a_suggestion():
    assert "did you mean 'read_file'" in check_tool("raed_file", ())


@pytest.mark.parametrize(
    "entry", ["Read(./src/**)", "WebFetch(domain:x.org)", "Bash(git", "Read()"]
)
def test_what_cannot_be_enforced_is_an_error_and_grants_nothing(entry):
    assert check_tool(entry, ())
    assert not any(map(Grant.of([entry]).allows, (*DEFAULT_TOOLS, "web_fetch")))


def test_omitted_is_the_defaults_and_empty_is_nothing():
    assert Grant.of(None, ["mine"]).tools == {*DEFAULT_TOOLS, "mine"}
    assert Grant.of([], ["mine"]).tools == Grant.of(["TodoWrite"]).tools == set()
    assert outside_grant("ls", Grant.of([]))
    assert outside_grant("ls > x", Grant.of(["Bash", "Bash(git:*)"])) is None


def test_narrowing_keeps_both_restrictions():
    grant = Grant.of(["Read", "Bash(git:*)"]).narrow(Grant.of(["Edit", "Bash(* status)"]))
    assert grant.tools == {"run_command"}
    assert outside_grant("git status", grant) is None
    assert outside_grant("git log", grant)
    assert outside_grant("hg status", grant)


def test_naming_an_mcp_tool_narrows_only_its_server():
    grant = Grant.of(["mcp__db__query", "mcp__db__list_*"]).narrow(Grant.of(["mcp__db"]))
    assert grant.allows_mcp("db", "query")
    assert grant.allows_mcp("db", "list_tables")
    assert not grant.allows_mcp("db", "drop")
    assert grant.allows_mcp("dbx", "drop")


def test_widening_is_reported_entry_by_entry():
    skill = ["Read", "Bash(git:*)", "mcp__db__query"]
    wider = ["write_file", "Bash", "Bash(gitk)", "mcp__db__drop", "mcp__db"]
    assert widens(["read_file", "Bash(git add:*)", "mcp__db__query", *wider], skill) == wider
    assert widens(["Read", "web_fetch"], None) == ["web_fetch"]
    assert widens(None, skill) == []


@pytest.mark.parametrize(
    "line",
    [
        "git",
        "git status 2>&1 | wc -l",
        "git add -A && git commit -m 'a; rm b > c' # done",
        'git checkout "$(git rev-parse HEAD)" > /dev/null',
        "git commit -F - <<'EOF'\n$(rm x) `rm y`\nEOF",
        "git commit -m \"$(git stripspace <<'EOF'\nhi\nEOF\n)\"",
        "git apply < fix.patch",
        "git ls-files | xargs git add",
        "for f in a b; do git add $f; done",
        "git log \\\n  --oneline",
        "timeout 9 pytest -q",
    ],
)
def test_granted_lines(line):
    assert outside_grant(line, GIT) is None


@pytest.mark.parametrize(
    "line",
    [
        "gitk",
        "./git status",
        "'git x/../tool'",
        "wc -l secret",
        "git status; touch x",
        "git status\ntouch x",
        "git status\n\\touch x",
        "git a | git b | git c\ntouch x > /dev/null",
        "git status #\\\n\\touch x",
        "git status a\\\\\n\\touch x",
        "git status \\ $\n\ttouch x",
        "git status & touch x",
        "git log | sh",
        "git log $(touch x)",
        "git log `touch x`",
        "git log `git log \\`touch x\\``",
        'git log "${x:-`touch x`}"',
        "git log <(touch x)",
        "git log > x",
        "git log >& x",
        "(git log) >> x",
        "> x",
        "git log &> /dev/null touch x",
        "git apply < /etc/hostname",
        "git apply <<EOF\n  $(touch x)\nEOF",
        "git apply <<EOF\n`touch x`\nEOF",
        "git apply <<EOF && touch x\na\nEOF",
        "git apply <<EOF\n EOF\ngit log '\nEOF\ntouch x\n'",
        "git log \\ #; touch x",
        "git log $'\\'; touch x; #'",
        "GIT_PAGER=less git log",
        "PATH=.; git log",
        "export PATH=.",
        "for PATH in .; do git log; done",
        "git() { git log; }",
        "git -c alias.x='!touch x' x",
        "git ls-files | xargs touch",
        "$X status",
        "git log 'unclosed",
    ],
)
def test_lines_outside_the_grant(line):
    assert "This step may run only: `git:*`" in outside_grant(line, GIT)


@pytest.fixture
def programs(tmp_path):
    """A PATH that holds two harmless programs; `other` leaves a mark when it runs."""
    for name, body in (("ok", ":"), ("other", f": > '{tmp_path}/ran'")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    return tmp_path


PARTS = [*"\"'`\\\n #;|()", "$(", "${x:-", "}", "$'", "<<E\n", "\nE\n", "&&", " ok ", " other "]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX shells")
@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(PARTS), max_size=4), st.lists(st.sampled_from(PARTS), max_size=3))
def test_real_shells_run_nothing_else_from_a_granted_line(programs, before, after):
    line = f"ok {''.join(before)}other{''.join(after)}"
    if outside_grant(line, Grant.of(["Bash(ok:*)"])) is None:
        for shell in filter(None, map(shutil.which, ("bash", "dash"))):
            env = {"PATH": str(programs)}
            subprocess.run(
                [shell, "-c", line], cwd=programs, env=env, input=b"", capture_output=True
            )
        assert not (programs / "ran").exists()
