import gc
import os
import re
import shutil

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

OUTSIDE_SETTINGS = re.compile(
    r"^(ANTHROPIC|OPENAI|OPENROUTER|NVIDIA|CLAUDE|CODEX|XDG|GIT)_|^SAAGE_(HOME|SHELL)$|_PROXY$"
    r"|^(AWS|AZURE|GOOGLE|CLOUD_ML|CLOUDSDK)_"
    r"|_(KEY|TOKEN|SECRET)$|^(FORCE|NO)_COLOR$|^PYTHONDONTWRITEBYTECODE$|^PYTEST_ADDOPTS$",
    re.IGNORECASE,
)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A scratch HOME, and none of the developer's own keys or settings."""
    folder = tmp_path_factory.mktemp("home")
    for name in filter(OUTSIDE_SETTINGS.search, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("USERPROFILE", str(folder))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty current folder to write a flow in, and the CLI to run it with."""
    from support.project import Project

    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    project = Project(folder)
    yield project
    project.close()


@pytest.fixture(params=["sh", "bash", "busybox", *os.environ.get("SAAGE_TEST_SHELLS", "").split()])
def any_shell(request, monkeypatch, tmp_path_factory):
    """Each kind of shell in turn. SAAGE_TEST_SHELLS adds others, such as an older bash."""
    program = shutil.which(request.param) or pytest.skip(f"no {request.param}")
    if request.param == "busybox":
        link = tmp_path_factory.mktemp("busybox") / "sh"
        link.symlink_to(program)
        program = str(link)
    monkeypatch.setenv("SAAGE_SHELL", program)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The whole suite runs on every core. Chosen tests run in this process, unless you give -n."""
    option = config.option
    is_chosen = option.file_or_dir or option.keyword or option.markexpr == "live"
    is_debugged = option.usepdb or option.trace or option.capture == "no"
    is_undecided = getattr(option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if is_undecided and not (is_chosen or is_debugged or getattr(option, "lf", False)):
        # Two more than the cores, since some tests mostly wait.
        option.numprocesses = config.hook.pytest_xdist_auto_num_workers(config=config) + 2
        if option.dist == "no":
            option.dist, option.loadscopereorder = "loadfile", False
    return (yield)


def pytest_collection_modifyitems(items):
    """Those that mostly wait go first, so that no worker is left with them at the end."""
    waiting = ("tests/remote/", "tests/shell/clusters/", "tests/crash/")
    items.sort(key=lambda item: not item.nodeid.startswith(waiting))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every full collection walks all the imported modules again


@pytest.fixture
def in_turns(monkeypatch):
    """A climb's experiments end in the order that they began, as in `saage test`."""
    monkeypatch.setattr("saage.engine.search.search.must_be_repeatable", lambda scope: True)
