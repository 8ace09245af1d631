import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from support.flow_files import command, problems_of, write, write_every_step

from saage.config import ProviderSpec
from saage.errors import UsageError
from saage.spec import catalog
from saage.spec.loader import load_flow
from saage.spec.steps import Capture, Step, Worktree

ONE_STEP = "workflow: [{id: a, type: command, run: 'true'}]\n"


def test_short_forms_become_the_full_ones(tmp_path):
    flow = load_flow(write_every_step(tmp_path / "demo"))
    steps = {step.id: step for step in flow.steps()}
    assert {type(step) for step in steps.values()} == set(get_args(Step))
    assert (flow.name, flow.spec.description, flow.warnings) == ("demo", "Uses every step.", ())
    assert flow.spec.provider == ProviderSpec(type="openai")
    assert flow.spec.artifacts == ("*.html",)
    assert (steps["fix"].action, steps["fix"].max_iterations) == ((steps["edit"],), 3)
    assert steps["edit"].tools == ("Read", "Write")
    assert steps["edit"].schema == {"type": "object", "title": "\N{GRINNING FACE}"}
    assert (steps["test"].run, steps["test"].env) == ("true", {"N": "1"})
    assert steps["measure"].set == {"score": Capture(r"x=(\S+)")}
    assert steps["judge"].set == {"accuracy": Capture("(.+)", None)}
    assert (steps["early"].when, steps["first"].model) == ("false", "4.10")
    assert steps["idea"].worktree == Worktree()
    assert [step.id for step in steps["both"].children()] == ["late", "early", "_seq_first"]
    assert [step.id for step in steps["each"].children()] == ["inside", "verify"]
    assert list(steps)[-1] == "tidy"


def test_a_flow_holds_its_whole_definition(tmp_path):
    flow = load_flow(write_every_step(tmp_path).parent)
    names = {"flow.yaml", "writer/skill.md", "answer.json", "inner/flow.yml"}
    assert flow.files == {tmp_path / name: (tmp_path / name).read_bytes() for name in names}
    assert (list(flow.skills), flow.subflows["inner"].name) == (["writer"], "inner")


def test_defaults_reach_the_steps_that_take_them():
    agent = {"type": "agent", "prompt": "Hi"}
    flow = load_flow(
        {
            "defaults": {"max_steps": 5, "timeout": 9, "on_failure": "continue", "model": "m"},
            "workflow": [
                [{"id": "a", **agent}],
                {"id": "b", **agent, "max_steps": 7, "provider": "local"},
                command("c", timeout=None),
            ],
        }
    )
    group, a, b, c = flow.steps()
    assert (a.max_steps, a.timeout, a.model, a.on_failure) == (5, 9, "m", None)
    assert (b.max_steps, b.model) == (7, None)
    assert (group.timeout, c.timeout) == (None, None)
    assert flow.spec.defaults["on_failure"] == "continue"


def test_a_dict_finds_its_skills_in_the_given_folder(tmp_path):
    write(tmp_path / "s/SKILL.md", "Do it.")
    flow = load_flow({"workflow": {"id": "a", "type": "agent", "skill": "s"}}, folder=tmp_path)
    assert (flow.path, flow.folder, flow.skills["s"].body) == (None, tmp_path, "Do it.")


def test_a_dict_that_holds_itself_is_refused():
    step = {"id": "a", "type": "sequence"}
    step["body"] = [step]
    assert "limit of 64" in problems_of({"workflow": [step]})[0].message


def test_names_are_searched_in_order(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    places = ["flows", ".agents/workflows", home / ".saage/flows", home / ".agents/workflows"]
    for number, place in reversed(list(enumerate(places))):
        file = write(tmp_path / place / "nightly/flow.yaml", ONE_STEP)
        assert load_flow("nightly").path == file
        assert catalog.origin(file.parent) == ("user" if number >= 2 else "project")
    with pytest.raises(UsageError, match="did you mean 'nightly'"):
        load_flow("nightl")
    with pytest.raises(UsageError, match=r"flows has no flow\.yaml"):
        load_flow("flows")


def calling(*targets, **keys):
    return [{"id": f"s{i}", "type": "flow", "flow": t, **keys} for i, t in enumerate(targets)]


def test_with_is_checked_against_the_sub_flow(tmp_path):
    write(
        tmp_path / "sub.yaml",
        """
        inputs: {size: {type: integer, required: true}}
        workflow: [{id: a, type: command, run: 'true', when: extra}]
        """,
    )

    def messages(knobs):
        flow = {"workflow": calling("sub.yaml", **{"with": knobs})}
        return [problem.message for problem in problems_of(flow, folder=tmp_path)]

    assert messages({"size": "big", "extra": 1}) == [
        "input 'size' must be a whole number, not 'big'"
    ]
    assert messages({"size": 1}) == ["nothing defines 'extra' here; declare it under shared"]
    assert messages({"sise": 1, "extra": 1}) == [
        "flow sub never mentions 'sise'; did you mean 'size'?",
        "flow sub requires the input 'size'; give it under with",
    ]


def test_a_sub_flow_cycle_is_named(tmp_path):
    write(tmp_path / "a/flow.yaml", f"workflow: {calling('../b')}")
    write(tmp_path / "b/flow.yaml", f"\n# Calls back.\nworkflow: {calling('../a')}")
    [problem] = problems_of(tmp_path / "a")
    assert (Path(problem.file).parent.name, problem.line) == ("b", 2)
    assert "cycle: a/flow.yaml -> b/flow.yaml -> a/flow.yaml" in problem.message


def test_sub_flows_load_once_and_count_toward_nesting(tmp_path):
    for n in range(64):
        write(tmp_path / f"{n}.yaml", f"workflow: {calling(*[f'{n + 1}.yaml'] * 2)}")
    write(tmp_path / "64.yaml", ONE_STEP)
    assert len(load_flow(tmp_path / "1.yaml").files) == 64
    assert "limit of 64" in problems_of(tmp_path / "0.yaml")[0].message
    again = {"workflow": [*calling("2.yaml"), [{"id": "x", "type": "flow", "flow": "2.yaml"}]]}
    assert "counting sub-flows" in problems_of(again, folder=tmp_path)[0].message


@pytest.mark.parametrize(
    "wrap",
    [
        lambda n, step: {"id": f"s{n}", "type": "sequence", "body": step},
        lambda n, step: command(f"s{n}", worktree={"verify": [step]}),
        lambda n, step: [step],
    ],
)
def test_steps_nest_64_deep(tmp_path, wrap):
    step = command("leaf")
    for n in range(63):
        step = wrap(n, step)
    assert len(list(load_flow(write(tmp_path / "a.yaml", f"workflow: [{step}]")).steps())) == 64
    [problem] = problems_of({"workflow": [wrap(64, step)]})
    assert "limit of 64" in problem.message


def test_a_small_flow_imports_nothing_heavy(tmp_path):
    code = (
        "import sys; from saage.spec.loader import load_flow; load_flow(sys.argv[1]);"
        "print(sorted({'jsonschema', 'frontmatter', 'jinja2', 'pydantic'} & set(sys.modules)))"
    )
    argv = [sys.executable, "-c", code, write(tmp_path / "flow.yaml", ONE_STEP)]
    assert subprocess.run(argv, capture_output=True, text=True, check=True).stdout == "[]\n"
