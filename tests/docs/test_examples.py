"""The manual's complete flows are valid, and its Python examples run."""

import re
import textwrap
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *ROOT.glob("AGENTS.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def examples(pages, language, containing=""):
    fenced = re.compile(rf"^( *)```{language}\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
    for page in pages:
        text = page.read_text(encoding="utf-8")
        for block in fenced.finditer(text):
            example, line = textwrap.dedent(block[2]), text.count("\n", 0, block.start()) + 1
            if re.search(containing, example, re.MULTILINE):
                yield pytest.param(example, id=f"{page.name}:{line}")


def skills_in(value):
    if isinstance(value, dict):
        if value.get("type") == "agent":
            yield from filter(
                None, [value.get("skill"), *value.get("skills", ()), *value.get("agents", ())]
            )
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from skills_in(inner)


@pytest.mark.parametrize("flow", list(examples(PAGES, "yaml", containing="^workflow:")))
def test_a_flow_in_the_manual_is_valid(project, flow):
    for skill in skills_in(yaml.safe_load(flow)):
        project.write(f"{skill}/skill.md", "Do the task.")
    assert "warning" not in project.flow(flow).saage("validate", "flow.yaml", code=0).stderr


@pytest.mark.parametrize("program", list(examples([ROOT / "docs/python_api.md"], "python")))
def test_a_python_example_runs(project, program):
    assert "assert " in program
    exec(program, {"__name__": "__main__"})
