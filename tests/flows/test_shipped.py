from pathlib import Path

import pytest

from saage.spec.loader import load_flow

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(
    folder
    for place in ("flows", "contrib")
    for folder in ROOT.glob(f"{place}/[!._]*/")
    if folder.is_dir()
)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_shipped_flow_passes_its_own_test(project, folder):
    flow = load_flow(folder)
    assert flow.spec.description
    assert flow.spec.provider is None
    assert flow.warnings == ()
    outcome = project.saage("test", folder)
    assert outcome.code == 0, outcome.stdout + outcome.stderr
    assert outcome.stderr == ""
