import json
import os
import shlex
import sys
from pathlib import Path

import pytest

FAKE = Path(__file__).parents[2] / "support" / "agent_programs_fake.py"


class Fakes:
    def __init__(self, folder):
        self.folder = folder

    def plan(self, *starts):
        """A list of actions for each start. Text stands for `{"say": text}`."""
        plan = [[{"say": a} if isinstance(a, str) else a for a in start] for start in starts]
        (self.folder / "plan.json").write_text(json.dumps(plan))

    @property
    def starts(self):
        file = self.folder / "starts.jsonl"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


@pytest.fixture
def fakes(tmp_path, monkeypatch):
    """Stand-ins for `claude`, `codex` and `fake-acp`, ahead of any real ones on PATH."""
    if os.name != "posix":
        pytest.skip("the stand-ins are shell scripts")
    folder = tmp_path / "programs"
    folder.mkdir()
    for program, name in (("claude", "claude"), ("codex", "codex"), ("fake-acp", "acp")):
        command = shlex.join([sys.executable, "-S", str(FAKE), name, str(folder)])
        (folder / program).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return Fakes(folder)
