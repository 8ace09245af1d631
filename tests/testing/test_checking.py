import asyncio
import os

import pytest

from saage import UsageError
from saage.testing import FlowTestFailed, check_flow, check_flow_async

FLOW = """
    provider: {type: anthropic, model: any}
    secrets: [HF_TOKEN]
    shared: {size: 1}
    workflow:
      - {id: write, type: agent, prompt: Write., set: {score: 'score (\\S+)'}}
      - {id: items, type: for_each, over: [a], body: {id: note, type: agent, prompt: Note.}}
    outputs: {sizes: "[size, score]", ok: true}
"""
REPLIES = """
replies:
  write: [{calls: {write_file: {path: out.txt, content: "one\\ntwo\\n"}}}, score 0.50]
  note: Noted.
"""
GATED = """
    workflow:
      - id: loop
        type: retry_loop
        action: {id: work, type: command, run: "true"}
        check: {id: sign, type: gate, prompt: Good?}
        max_iterations: 2
"""


def problems(project, script, flow=FLOW):
    project.flow(flow, script)
    with pytest.raises(FlowTestFailed) as failed:
        check_flow(".")
    return list(failed.value.problems)


def test_a_passing_test_needs_no_key_and_leaves_nothing(project, home, scratch):
    expect = """
set: {size: 2}
expect:
  shared: {score: 0.5, results: {items: [{result: Noted.}]}}
  outputs: {sizes: [2, 0.5]}
  files: {out.txt: ^two$, other.txt: null}
"""
    project.flow(FLOW, REPLIES + expect)
    assert project.saage("test", ".", code=0).stdout.startswith(".: ok")
    assert check_flow(project.folder).outputs["ok"] is True
    assert sorted(os.listdir()) == ["flow.yaml", "script.yaml"]
    assert [*home.iterdir(), *scratch.iterdir()] == []


@pytest.mark.parametrize(
    ("expect", "problem"),
    [
        ("status: failed", "status: expected failed, got completed"),
        ("error: {kind: exit}", "status: expected failed, got completed"),
        ("shared: {score: 1}", "shared.score: expected 1, got 0.5"),
        ("shared: {scor: 1}", "shared.scor: expected 1, but it is not set; did you mean 'score'?"),
        ("outputs: {ok: 1}", "outputs.ok: expected 1, got true"),
        ("outputs: {sizes: [1]}", "outputs.sizes: expected [1], got [1, 0.5]"),
        ("outputs: {sizes: [1, 2]}", "outputs.sizes[1]: expected 2, got 0.5"),
        ("files: {out.txt: six}", "files.out.txt: nothing matches `six`; it contains:\none\ntwo"),
        ("files: {out.txt: null}", "files.out.txt: expected no such file, but it exists"),
    ],
)
def test_each_difference_is_named(project, expect, problem):
    assert problems(project, f"{REPLIES}expect: {{{expect}}}") == [problem]


@pytest.mark.parametrize(
    ("extra", "problem"),
    [
        ("  wirte: x", "replies.wirte: there is no such agent step; did you mean 'write'?"),
        ("  all: x", "replies.all: there is no such agent step; it has write, note"),
        ("gates: {write: {approved: true}}", "gates.write: there is no such gate step"),
        ("  items[0]/note: x", "replies.note: 1 of 1 not used"),
        ("answers: [yes, no]", "answers: 2 of 2 not used"),
        (
            "  items[1]/note: x",
            "replies.items[1]/note: 1 of 1 not used, since no such step ran;"
            " did you mean 'items[0]/note'?",
        ),
    ],
)
def test_all_of_a_script_must_be_used(project, extra, problem):
    assert problems(project, REPLIES + extra) == [problem]


def test_a_verdict_needs_no_quotes(project):
    flow = """
    workflow:
      - id: loop
        type: retry_loop
        action: {id: work, type: command, run: "true"}
        check: {id: judge, type: agent, prompt: Judge it.}
    """
    project.flow(flow, "replies:\n  judge:\n    - ACTION: fail\n    - Good now. ACTION: pass")
    shared = check_flow(".").shared
    assert shared["step_metrics"]["loop"]["iterations"] == 2
    assert shared["results"]["judge"] == "Good now. ACTION: pass"


def test_a_missing_reply_is_explained(project):
    [problem] = problems(project, "replies: {write: score 1}")
    assert "has no reply left for items[0]/note" in problem


def test_gates_are_answered_in_order(project):
    project.flow(GATED, "gates: {sign: [{approved: false, note: again}, {approved: true}]}")
    assert check_flow(".").shared["step_metrics"]["loop"]["iterations"] == 2
    [problem] = problems(project, "gates: {sign: {approved: false}}", GATED)
    assert "the gate loop[2]/sign has no answer" in problem
    project.flow(GATED, "expect: {status: waiting}")
    assert check_flow(".").gates[0].path == "loop[1]/sign"


def test_a_failure_can_be_expected(project):
    flow = "workflow: [{id: a, type: sequence, body: {id: b, type: command, run: exit 3}}]"
    project.flow(flow, "expect: {error: {kind: exit, step: b, message: with 3}}")
    assert check_flow(".").error.step == "a/b"
    found = problems(project, "expect: {error: {kind: timeout, step: a, message: with 4}}", flow)
    assert [line.split(":")[0] for line in found] == ["error.kind", "error.step", "error.message"]


def test_a_failed_test_keeps_its_files_and_its_run(project, scratch):
    project.flow(FLOW, REPLIES + "expect: {files: {out.text: x}}")
    outcome = project.saage("test", ".", code=1)
    [kept] = scratch.iterdir()
    assert str(kept.resolve()) in outcome.stdout
    assert "did you mean 'out.txt'?" in outcome.stdout
    assert (kept / "files/project/out.txt").exists()
    assert (kept / "runs/test/ledger.jsonl").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "there is no script.yaml"),
        ("expcet: {}", "did you mean 'expect'?"),
        ("expect: {files: {a: '('}}", "script.yaml:1: 'files.a' does not compile"),
        ("set: {sise: 1}", "did you mean 'size'?"),
        ("workspace: nowhere", "is not a folder"),
    ],
)
def test_a_bad_script_is_refused_and_other_flows_still_run(project, scratch, script, message):
    project.flow(FLOW, script)
    outcome = project.saage("test", ".", "guessing_game", code=2)
    assert message in outcome.stderr
    assert "guessing_game: ok" in outcome.stdout
    assert list(scratch.iterdir()) == []
    with pytest.raises(UsageError):
        check_flow(".")


def test_tests_can_share_a_process_and_be_lent_tools(project):
    called = []

    def ping(word: str) -> str:
        """Say a word."""
        called.append(word)
        return word

    async def both():
        await asyncio.gather(*(check_flow_async(".", script=w, tools=[ping]) for w in "ab"))

    project.flow("workflow: [{id: talk, type: agent, prompt: Go., tools: [ping]}]")
    for word in "ab":
        project.write(word, f"replies: {{talk: [{{calls: {{ping: {{word: {word}}}}}}}, Done.]}}")
    asyncio.run(both())
    assert sorted(called) == ["a", "b"]
