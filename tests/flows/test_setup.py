"""setup.sh in a scratch checkout. Its installer is a stand-in, so that no network is needed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="setup.sh is for POSIX")

UV = """
    #!/bin/sh
    echo "$1" >> "$HOME/calls"
    for word; do case $word in .[[]*) echo "$word" >> "$HOME/extras"; esac; done
    mkdir -p .venv/bin
    printf '#!/bin/sh\\n' > .venv/bin/python
    printf '#!/bin/sh\\necho "saage $*"; exit 7\\n' > .venv/bin/saage
    chmod +x .venv/bin/*
    test ! -e "$HOME/offline" -o "$1" = venv
"""


@pytest.fixture
def setup(project):
    """Runs it from another folder, with only the programs in bin/."""
    project.write("my checkout/pyproject.toml", "first")
    script = shutil.copy(Path(__file__).parents[2] / "setup.sh", project.folder / "my checkout")
    (programs := project.folder / "bin").mkdir()
    for name in ("cat", "chmod", "dirname", "mkdir", "rm", "uname"):
        (programs / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(programs), "HOME": str(project.folder)}
    return lambda *args: subprocess.run(
        [script, *args], env=environment, capture_output=True, text=True
    )


def test_it_installs_once_and_then_runs_what_it_is_given(project, setup):
    project.write("bin/uv", UV).chmod(0o755)
    first = setup("saage", "a b")
    assert (first.returncode, first.stdout) == (7, "saage a b\n")
    assert "saage doctor" in first.stderr
    assert setup("saage").returncode == 7
    assert project.lines("calls") == ["venv", "pip"]
    project.write("my checkout/pyproject.toml", "second")
    setup("saage")
    assert project.lines("calls") == ["venv", "pip", "pip"]


@pytest.mark.parametrize("command", [(), ("python",)])
def test_a_light_install_is_upgraded_in_place_and_stays_full(project, setup, command):
    project.write("bin/uv", UV).chmod(0o755)
    setup("saage")
    assert setup(*command).returncode == 0
    setup("saage")
    setup(*command)
    assert project.lines("extras") == [".[server,mcp]", ".[dev]"]
    assert project.lines("calls") == ["venv", "pip", "pip"]


def test_a_full_install_is_enough_to_run_saage(project, setup):
    project.write("bin/uv", UV).chmod(0o755)
    setup()
    assert setup("saage").returncode == 7
    assert project.lines("extras") == [".[dev]"]


def test_a_failed_upgrade_leaves_the_light_install_usable(project, setup):
    project.write("bin/uv", UV).chmod(0o755)
    setup("saage")
    project.write("offline", "")
    assert setup().returncode == 1
    assert setup("saage").returncode == 7


def test_a_failed_install_runs_nothing_and_is_tried_again(project, setup):
    project.write("bin/uv", UV).chmod(0o755)
    project.write("offline", "")
    failed = setup("saage")
    assert (failed.returncode, failed.stdout) == (1, "")
    os.remove("offline")
    assert setup("saage").returncode == 7
    assert project.lines("calls") == ["venv", "pip", "pip"]


@pytest.mark.parametrize(
    ("lacks", "message"),
    [("version_info", "3.10 or later; found Python 3.8"), ("ensurepip", "python3-venv")],
)
def test_a_python_that_will_not_do_is_explained(project, setup, lacks, message):
    python = f'#!/bin/sh\ncase "$*" in *{lacks}*) exit 1;; esac\necho Python 3.8'
    project.write("bin/python3", python).chmod(0o755)
    outcome = setup()
    assert outcome.returncode == 1
    assert message in outcome.stderr
