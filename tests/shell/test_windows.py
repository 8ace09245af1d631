"""Job Objects, adoption, the lock and the ledger in a Windows Python, with a stand-in for bash.

Opt in by setting SAAGE_TEST_WINDOWS_PYTHON to a python.exe that has pytest and saage's
dependencies. Away from Windows it is run by Wine, and WINEPREFIX is passed on.
"""

import os
import subprocess
from pathlib import Path

import pytest

PYTHON = os.environ.get("SAAGE_TEST_WINDOWS_PYTHON")


@pytest.mark.skipif(not PYTHON, reason="SAAGE_TEST_WINDOWS_PYTHON is not set")
def test_in_a_windows_python():
    root = Path(__file__).parents[2]
    wine = [] if os.name == "nt" else ["wine"]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    checks = subprocess.run(
        [*wine, PYTHON, "-m", "pytest", *options, "tests/shell/windows/checks.py"],
        cwd=root,
        env={**os.environ, "PYTHONPATH": str(root), "WINEDEBUG": "-all"},
        input="",
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert checks.returncode == 0, checks.stdout + checks.stderr
