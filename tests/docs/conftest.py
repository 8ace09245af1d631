import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def shell(project, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # most of pytest's start-up
    monkeypatch.delenv("GITHUB_BASE_REF", raising=False)

    def run(command, **variables):
        return subprocess.run(
            ["sh", "-ec", command],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    return run
