import os
import sysconfig
import tempfile

import pytest


@pytest.fixture(autouse=True)
def demos_are_cleared_away(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temp")))


@pytest.fixture(autouse=True)
def in_no_pull_request(monkeypatch):
    monkeypatch.delenv("GITHUB_BASE_REF", raising=False)


@pytest.fixture(autouse=True)
def python_with_pytest(monkeypatch):
    """A flow's `python` is the one on PATH, which must be this one though no venv is active."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # most of pytest's start-up


@pytest.fixture(autouse=True)
def numpy_on_one_thread(monkeypatch):
    """Its threads spin while they wait, which is slow when other tests have the cores."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
