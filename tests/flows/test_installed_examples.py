"""pip compiles every .py file that it installs, also those of a flow's example."""

import compileall
import shutil

import pytest
import yaml
from support.shipped import ROOT

import saage


@pytest.mark.parametrize(
    "example", sorted(ROOT.glob("flows/*/example")), ids=lambda e: e.parent.name
)
def test_an_example_reaches_the_workspace_without_compiled_files(example, tmp_path):
    installed, workspace = tmp_path / "installed", tmp_path / "work"
    shutil.copytree(example, installed / "example")
    compileall.compile_dir(installed, quiet=1)
    steps = yaml.safe_load((example.parent / "flow.yaml").read_text())["workflow"]
    only = [step for step in steps if step["id"] == "example"]
    (installed / "flow.yaml").write_text(yaml.safe_dump({"workflow": only}))
    assert saage.run_flow(installed, workspace=workspace).status == "completed"
    written = {path.name for path in example.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    assert {path.name for path in workspace.iterdir()} - {".git"} == written
