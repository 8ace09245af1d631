"""What the engine promises of its own shape: loops are cycles, and steps do not know resume."""

import ast
from pathlib import Path

import pocketflow
import pytest
from support.steps import assign, mark, save, sh, step

import saage.engine

ENGINE = Path(saage.engine.__file__).parent
STEP_CODE = [*ENGINE.glob("steps/*.py"), *ENGINE.glob("search/*.py")]
STEP_CODE.append(ENGINE / "worktrees/isolation.py")
RESUME_WORDS = {
    *("history", "_history", "History", "StepState", "_state", "LedgerReader"),
    *("reopenings", "reopened_on", "spent_iterations", "clock_from", "retire", "Retired"),
}


@pytest.mark.parametrize("file", STEP_CODE, ids=lambda file: file.stem)
def test_no_step_type_reads_the_history_or_retires_a_record(file):
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    words = {getattr(node, key, None) for node in nodes for key in ("id", "attr", "name")}
    assert not words & RESUME_WORDS


THIRD = "test {{ iteration }} = 3"
POLL = sh("poll", f"if {THIRD}; then echo ACTION: complete; fi")
LOOPS = [
    (step("retry_loop", "loop", action=mark("act"), check=sh("check", THIRD)), "retry"),
    (step("polling_loop", "loop", poll=POLL, interval_seconds=0.01, max_wait_seconds=60), "again"),
    (step("counting_loop", "loop", body=assign("add", n=1), exit_when="iteration == 3"), "again"),
]


@pytest.mark.parametrize(("loop", "edge"), LOOPS, ids=[loop["type"] for loop, _ in LOOPS])
def test_a_loop_goes_round_by_an_edge_back_to_its_start(project, monkeypatch, loop, edge):
    real, back = pocketflow.Flow.get_next_node, []

    def watched(flow, node, action):
        following = real(flow, node, action)
        if following is flow.start_node:
            back.append(action)
        return following

    monkeypatch.setattr(pocketflow.Flow, "get_next_node", watched)
    outcome = save(project, loop).run()
    assert outcome.shared["step_metrics"]["loop"]["iterations"] == 3
    assert back == [edge, edge]


@pytest.mark.parametrize("type_", ["counting_loop", "retry_loop"])
def test_cycles_nest_as_deep_as_a_flow_may(project, type_):
    inner = sh("deepest", "echo {{ iteration | string }} >> trace")
    for level in range(63):
        parts = {"body": inner}
        if type_ == "retry_loop":
            parts = {"action": inner, "check": assign(f"c{level}", n=1)}
        inner = step(type_, f"s{level}", max_iterations=1, **parts)
    save(project, inner).run()
    assert project.lines("trace") == ["1"]
