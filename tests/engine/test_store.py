"""Knobs, inputs, assign, when and outputs."""

import json
import subprocess

import pytest
from support.steps import assign, failure, mark, save, sh, step

INPUTS = {
    "count": {"type": "integer", "default": 1},
    "tone": {"choices": ["dry", "warm"], "default": "dry"},
    "topic": {"type": "string", "required": True},
}


@pytest.mark.parametrize(
    ("given", "value"),
    [
        ("count=3", 3),
        ("topic=42", "42"),
        ("topic=a=b", "a=b"),
        ("topic=@topic.txt", "from a file"),
        ("version=3.10", "3.10"),
        ("fast=false", False),
        ("free=[1, 2]", [1, 2]),
        ("free=two words", "two words"),
    ],
)
def test_set_reads_a_value_as_its_knobs_type(project, given, value):
    project.write("topic.txt", "from a file")
    knobs = {"version": "3", "fast": True}
    save(project, assign("s", copy="free | default(0)"), inputs=INPUTS, shared=knobs)
    shared = project.run("--set", "topic=x", "--set", given).shared
    assert shared[given.partition("=")[0]] == value


@pytest.mark.parametrize(
    ("given", "word"),
    [
        ([], "topic"),
        (["topic=x", "count=few"], "whole number"),
        (["topic=x", "tone=worm"], "warm"),
        (["topic=x", "cuont=2"], "count"),
        (["topic=@absent.txt"], "absent.txt"),
        (["topic"], "="),
    ],
)
def test_a_bad_knob_is_refused_before_anything_runs(project, given, word):
    save(project, mark("c"), inputs=INPUTS, finally_=[mark("tidy")])
    assert word in project.run(*(f"--set={one}" for one in given), code=2).stderr
    assert not project.lines("trace")
    assert not project.run_folder().exists()


def test_a_knob_under_home_is_expanded(project, home):
    assert save(project, mark("c"), shared={"data": "~/d"}).run().shared["data"] == f"{home}/d"


def test_a_flows_own_name_wins_over_a_provided_one(project):
    loop = step(
        "counting_loop", "loop", max_iterations=1, body=assign("s", saw="[python, iteration]")
    )
    shared = save(project, loop, shared={"python": "mine", "iteration": "own"}).run().shared
    assert shared["saw"] == ["mine", "own"]


def test_assign_works_in_written_order_and_outputs_are_the_result(project):
    steps = assign("s", a="n + 1", b="[a, len('abc')]", c=1.5), sh("items", "true")
    outputs = {"b": "b", "c": "{{ c }}", "exit": "results.items.exit"}
    outcome = save(project, *steps, shared={"n": 1}, outputs=outputs).run()
    assert outcome.json["outputs"] == {"b": [2, 3], "c": 1.5, "exit": 0}


@pytest.mark.parametrize("expression", ["1 / 0", "'a' + 1", "late", "''.__class__"])
def test_a_bad_expression_fails_its_step_and_writes_nothing(project, expression):
    outcome = save(project, assign("s", a=1, b=expression), assign("t", late=1)).run(code=1)
    assert failure(outcome) == ("expression", "s")
    assert not {"a", "b"} & outcome.shared.keys()


def test_an_output_that_cannot_be_computed_fails_the_run(project):
    outcome = save(project, assign("s", x=1) | {"when": "false"}, outputs={"x": "x"}).run(code=1)
    assert (outcome.error["kind"], outcome.json["outputs"]) == ("expression", {})


@pytest.mark.parametrize(
    ("when", "status", "warns"),
    [
        ("n == 1", "ok", False),
        ("n > 1", "skipped", False),
        (False, "skipped", False),
        ("not late", "skipped", True),
        ("late is not defined", "ok", False),
        ("late | default(true)", "ok", False),
    ],
)
def test_when_decides_whether_a_step_runs(project, when, status, warns):
    outcome = save(project, mark("c", when=when), assign("s", late=1), shared={"n": 1}).run()
    assert outcome.shared["step_metrics"]["c"]["status"] == status
    assert len(project.lines("trace")) == ("c" in outcome.shared["results"]) == (status == "ok")
    assert ("warning" in outcome.stderr.lower()) is warns


def test_a_skipped_step_keeps_its_latest_result(project):
    body = sh("c", "printf {{ iteration }}", when="iteration < 3")
    shared = save(project, step("counting_loop", "loop", max_iterations=3, body=body)).run().shared
    assert shared["results"]["c"]["stdout"] == "2"
    assert shared["step_metrics"]["c"]["status"] == "skipped"


def test_a_knob_can_name_the_workspace(project):
    project.write(
        "sub/flow.yaml",
        """
        workspace: "{{ repo }}"
        shared: {repo: work}
        workflow: [{id: mark, type: command, run: touch here}]
        """,
    )
    project.saage("run", "sub", code=0)
    project.saage("run", "sub", "--set", "repo=mine", code=0)
    made = sorted(
        path.relative_to(project.folder).as_posix() for path in project.folder.rglob("here")
    )
    assert made == ["mine/here", "sub/work/here"]


def test_an_input_takes_pythons_name_for_its_type(project):
    project.flow("""
        inputs: {n: {type: int}, names: {type: list}}
        workflow: [{id: sum, type: assign, values: {total: n + len(names)}}]
    """)
    assert project.run("--set", "n=2", "--set", 'names=["a"]').shared["total"] == 3
    assert "whole number" in project.saage("run", ".", "--set", "n=x", code=2).stderr


def test_a_knob_from_a_pipe_is_read_once(project):
    project.flow("""
        workspace: "{{ repo }}"
        shared: {repo: work, text: ""}
        workflow: [{id: copy, type: assign, values: {copy: text}}]
    """)
    engine = project.spawn(*project.run_args("--set", "text=@/dev/stdin"), stdin=subprocess.PIPE)
    stdout, _ = engine.communicate("piped")
    assert json.loads(stdout)["shared"]["copy"] == "piped"
