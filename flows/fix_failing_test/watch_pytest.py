"""`python -m pytest`, with a log of what it does. It runs under the project's Python."""

import faulthandler
import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import _pytest
import pytest


class Watcher:
    def __init__(self, log):
        self.log, self.top = log, Path.cwd()

    def note(self, event, value):
        print(json.dumps([event, value]), file=self.log, flush=True)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config):
        plugins = early_config.pluginmanager.list_plugin_distinfo()
        source = b"".join(map(Path.read_bytes, sorted(Path(_pytest.__file__).parent.rglob("*.py"))))
        version = f"pytest {pytest.__version__} ({hashlib.sha256(source).hexdigest()[:8]})"
        self.note("tools", sorted({version, *(dist.project_name for _, dist in plugins)}))
        self.note("testpaths", early_config.getini("testpaths"))
        self.note("python_files", early_config.getini("python_files"))
        self.note("root", str(getattr(early_config, "rootpath", self.top)))
        if settings := getattr(early_config, "inipath", None):
            self.note("support", str(settings))
        if (yield).excinfo:
            self.note("broken", "")

    def pytest_sessionstart(self, session):
        # A plugin with an entry point may be the project itself; one that is named is support.
        manager = session.config.pluginmanager
        installed = [plugin for plugin, _ in manager.list_plugin_distinfo()]
        for plugin in manager.get_plugins():
            if plugin not in installed and isinstance(getattr(plugin, "__file__", None), str):
                self.note("support", plugin.__file__)

    def pytest_collectreport(self, report):
        if report.failed:
            self.note("broken", report.nodeid)

    def pytest_runtest_logstart(self, nodeid):
        self.note("started", nodeid)

    def pytest_runtest_logreport(self, report):
        if report.skipped or "xfail" in report.keywords:  # which may pass or not, by chance
            self.note("skipped", report.nodeid)
        elif report.passed and report.when == "call":
            self.note("passed", report.nodeid)

    def pytest_runtest_logfinish(self, nodeid):
        self.note("finished", nodeid)

    def pytest_sessionfinish(self, session):
        self.note("collected", session.testscollected)


if __name__ == "__main__":
    folder = Path(sys.argv.pop(1))
    with open(folder / "events", "a") as events, open(folder / "stacks", "a") as stacks:
        if hasattr(signal, "SIGUSR2"):
            faulthandler.register(signal.SIGUSR2, os.dup(stacks.fileno()))
        sys.path[0] = os.getcwd()  # only now, so that no file there can shadow pytest
        sys.exit(pytest.main(sys.argv[1:], plugins=[Watcher(events)]))
