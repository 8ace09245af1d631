import asyncio
import dataclasses
import itertools
import os
from contextlib import ExitStack

import pytest
from support.recording import open_step

from saage.config import CommandPolicy, Sandbox
from saage.harness.tools.base import RESULT_CHARS, ToolContext, ToolError, Workbench
from saage.harness.tools.catalog import builtin_tools
from saage.spec.tool_allow_lists import Grant


class Agent:
    """Calls tools as the loop does, in a real workspace and with a real ledger."""

    secret = "hunter2-hunter2-hunter2"
    key_file = "BEGIN KEY\nabcdefgh\nEND KEY"
    limit = RESULT_CHARS

    def __init__(self, workspace):
        self.tools = builtin_tools()
        self.bench = Workbench(
            workspace=workspace,
            readable=(),
            definition=frozenset(),
            protect=(),
            grant=Grant.of(None),
            policy=CommandPolicy(allow=("rm .*",)),  # its files are made in the tick that it opens
            sandbox=Sandbox(),
            environment=dict(os.environ),
            variables=dict,
            ask=None,
        )
        self.open = ExitStack()
        self._calls = itertools.count()
        self.resume()

    def resume(self):
        """Forget all but what is on disk."""
        self.open.close()
        secrets = {"TOKEN": self.secret, "PEM": self.key_file}
        self.effects = self.open.enter_context(open_step(secrets=secrets))
        self.open.callback(self.effects.recorder.closing.close)

    def configure(self, **changes):
        self.bench = dataclasses.replace(self.bench, **changes)

    async def acall(self, tool, /, at=None, **arguments):
        tool = self.tools[tool] if isinstance(tool, str) else tool
        effects = self.effects.at(at or f"tool[{next(self._calls)}]")
        try:
            result = await tool.call(ToolContext(self.bench, effects, self.limit), arguments)
            return getattr(result, "text", result)
        except ToolError as error:
            return f"ERROR: {error}"

    def __call__(self, tool, /, **arguments):
        return asyncio.run(self.acall(tool, **arguments))


@pytest.fixture
def work(tmp_path):
    folder = tmp_path.resolve() / "work"
    folder.mkdir()
    return folder


@pytest.fixture
def agent(work):
    agent = Agent(work)
    yield agent
    agent.open.close()


@pytest.fixture
def make(work):
    def make(files, root=work):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    return make
