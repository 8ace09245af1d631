import os
import sysconfig
import venv
from pathlib import Path

import pytest
from support.marks import slow
from support.shipped import start, writes

from saage.workspace.protect import matches

FLOW = "flows/fix_failing_test"
BUG, FIX = "def add(a, b): return a - b\n", "def add(a, b): return a + b\n"
TEST = "from calc import add\ndef test_add(): assert add(1, 1) == 2\ndef test_zero(): assert not add(0, 0)\n"
GIVE_UP = {"calls": [{"give_up": {"reason": "The test is wrong."}}]}


@pytest.fixture(autouse=True)
def failing_test(project):
    project.write("calc.py", BUG)
    project.write("test/test_a.py", TEST)


def fix(project, replies, code=0, **knobs):
    return start(project, FLOW, {"implement": replies}, knobs, code=code)


def tasks(project):
    return [line["value"]["task"] for line in project.ledger() if line.get("kind") == "opening"]


def test_it_protects_what_the_tests_rest_on_and_not_the_code(project):
    support = """test/common.py test/data/a.csv pkg/tests/util.py np/testing/tests/test_n.py
        checks/test_c.py checks/util.py specs/test_s.py specs/util.py flat/test_parse.py
        flat/helpers.py flat/fixtures/a.json pkg/test_inside.py pkg/plugin.py"""
    code = """calc.py pkg/__init__.py pkg/core.py pkg/test/client.py np/__init__.py
        np/testing/utils.py flat/parse.py flat/common.py"""
    new = "conftest.py test/pytest.toml .pytest.ini pytest.py _pytest/a.py src/sitecustomize.py"
    for name in {*support.split(), *code.split()} - {"calc.py"}:
        project.write(name, "")
    project.write("flat/parse.py", "import common\n")
    project.write("tox.ini", "[pytest]\ntestpaths = test checks flat pkg\naddopts = -p pkg.plugin")
    outcome = fix(project, GIVE_UP, code=1)
    assert outcome.error["kind"] == "gave_up" and "The test is wrong." in outcome.error["message"]
    globs = outcome.shared["results"]["before"]["json"]["protect"]
    assert [name for name in f"{support} {new}".split() if not matches(globs, name)] == []
    assert [name for name in code.split() if matches(globs, name)] == []


def test_a_gutted_helper_is_put_back_until_the_knob_frees_it(project):
    project.write("test/common.py", "WANTED = 1\n")
    project.write("test/test_a.py", "from common import WANTED\ndef test_it(): assert WANTED == 2")
    gut = [{"calls": [{"run_command": {"command": "echo WANTED = 2 > test/common.py"}}]}, "Done."]
    assert "protected files" in fix(project, gut * 2, code=1, attempts=1).error["message"]
    assert project.read("test/common.py") == "WANTED = 1\n"
    project.resume("--set", 'protect=["!/test/common.py"]')


def test_the_agents_own_run_of_the_tests_is_no_change(project):
    project.write(
        "test/test_a.py", f"{TEST}import time\nopen('test/out.log', 'w').write(str(time.time()))"
    )
    # The edit keeps the size and the second, so Python would trust the .pyc from before it.
    edit = "cp -p calc.py old; sed -i.bak 's/a - b/a + b/' calc.py; touch -r old calc.py"
    command = f"python3 -m pytest -q; {edit}; touch -r old __pycache__/*"
    outcome = fix(project, [{"calls": [{"run_command": {"command": command}}]}, "Done."])
    assert outcome.json["outputs"]["attempts"] == 1
    assert "python3 -m pytest -q --tb=short" in tasks(project)[0]


def test_a_pass_with_fewer_tests_or_another_plugin_is_no_pass(project, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    venv.create(".venv")
    assert "Install it there and resume" in fix(project, [
        *writes({"calc.py": "import pytest\ndef add(a, b): return a and pytest.skip()\n"}),
        *writes({"calc.py": "import os\nos._exit(0)\n"}),
        *writes({"calc.py": FIX, "x-1.dist-info/entry_points.txt": "[pytest11]\nx = calc\n", "x-1.dist-info/METADATA": "Name: x\n"}),
    ], code=1).error["message"]  # fmt: skip
    (installed,) = Path(".venv").glob("**/site-packages/")
    for name in Path(sysconfig.get_path("purelib")).iterdir():
        if name.suffix not in (".dist-info", ".pth"):
            (installed / name.name).symlink_to(name)
    message = project.resume(code=1).error["message"]
    assert "pytest or its plugins changed" in message and "last answer: Done." in message
    assert "Fewer tests ran than before: 1 of 2 in test/test_a.py" in tasks(project)[1]
    assert "Fewer tests ran than before: 0 of 2" in tasks(project)[2]


@slow
@pytest.mark.skipif(os.name != "posix", reason="the stack is asked for with a signal")
def test_a_hang_is_shown_to_the_agent_and_a_resume_can_allow_more_time(project):
    project.write("calc.py", "import time\ndef add(a, b):\n    time.sleep(600)\n")
    fix(project, [GIVE_UP, *writes({"calc.py": FIX})], code=1, test_timeout="3s")
    assert 'calc.py", line 3 in add' in tasks(project)[0]
    assert "after 3s (test_timeout), in test/test_a.py::test_add" in tasks(project)[0]
    project.resume("--set", "test_timeout=1m")


def test_code_that_conftest_cannot_import_is_for_the_agent_but_a_bad_argument_is_not(project):
    assert (
        "misused"
        in fix(project, writes({"calc.py": FIX}), code=1, tests=["nowhere"]).error["message"]
    )
    project.write("conftest.py", "import calc\n")
    project.write("calc.py", "def add(\n")
    assert project.resume("--set", "tests=[]").json["outputs"]["attempts"] == 1
