import re
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "AGENTS.md"


def test_the_guides_whole_flow_passes_its_own_test(project):
    section = GUIDE.read_text(encoding="utf-8").split("## A whole flow")[1].split("\n## ")[0]
    files = re.findall(
        r"^`([\w/.]+)`[^\n]*:\n\n```\w+\n(.*?)^```", section, re.DOTALL | re.MULTILINE
    )
    assert len(files) == 5
    for name, text in files:
        project.write(f"example_flow/{name}", text)
    tested = project.saage("test", "example_flow", code=0)
    assert "ok" in tested.stdout and not tested.stderr
