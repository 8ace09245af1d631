import asyncio
import re
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest
from support.marks import slow

from saage.config import McpServer
from saage.errors import Halt, UsageError
from saage.harness.tools import mcp_connection
from saage.harness.tools.mcp import McpServers, require_mcp
from saage.masking import Masker

SERVER = str(Path(__file__).parents[2] / "support" / "mcp_server.py")
TOKEN = {"TOKEN": "${TOKEN}"}


@pytest.fixture
def servers(agent, tmp_path):
    return McpServers(
        {"PLAIN": "plain", "TOKEN": agent.secret}, Masker({}), tmp_path / "logs", pytest.fail
    )


def program(*args, env=TOKEN):
    return McpServer(sys.executable, args, env)


async def tools_of(servers, server, cwd):
    return {tool.mcp_name: tool for tool in await servers.tools("s", server, cwd)}


def test_a_stdio_server(agent, servers, work, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    network = {"https_proxy": "http://me:pass-word@127.0.0.1:9", "NODE_EXTRA_CA_CERTS": "/ca.pem"}
    for name, value in network.items():
        monkeypatch.setenv(name, value)
    server = program(SERVER, env={"TOKEN": "${TOKEN}", "MIXED": "a-${PLAIN}"})

    async def use():
        async with aclosing(servers):
            # Each of these tasks has ended before the connection is used again or closed.
            both = await asyncio.gather(*(tools_of(servers, server, work) for _ in range(2)))
            pids = await asyncio.gather(*(agent.acall(tools["pid"]) for tools in both))
            assert pids[0] == pids[1]
            tools, add, note = both[0], both[0]["add"], both[0]["notes.add"]

            assert add.schema[:2] == ("mcp__s__add", "Add two numbers.")
            assert (add.access, add.concurrent) == ("read", True)
            assert (note.access, note.concurrent) == ("full", False)
            assert re.fullmatch(r"mcp__s__notes_add_\w{6}", note.schema.name)
            assert (await agent.acall(add, a="x")).startswith("ERROR")
            assert re.match("ERROR: .*out of paper", await agent.acall(tools["fail"]))
            assert "Not shown: image/png cannot be read" in await agent.acall(tools["picture"])

            names = {"TOKEN": agent.secret, "MIXED": "a-plain", "OPENAI_API_KEY": "unset"}
            for name, value in (names | network).items():
                assert await agent.acall(tools["variable"], name=name) == value

            assert await agent.acall(add, at="add", a=1, b=2) == "3"
            assert await agent.acall(note, at="note", text="once") == "noted"
            agent.resume()
            assert await agent.acall(add, at="add", a=1, b=2) == "3"
            assert "outcome is unknown" in await agent.acall(note, at="note", text="once")

            with monkeypatch.context() as patch:
                patch.setattr(mcp_connection, "CALL_SECONDS", 0.1)
                assert "did not answer within" in await agent.acall(tools["hang"])
            assert "outcome is unknown" in await agent.acall(tools["die"])
            restarted = await agent.acall(tools["pid"])
            assert restarted != pids[0]
            return int(restarted)

    assert not psutil.pid_exists(asyncio.run(use()))
    assert (work / "notes.txt").read_text() == "once"
    log = (tmp_path / "logs/mcp-s.log").read_text()
    assert "looked up [masked:TOKEN]" in log and agent.secret not in log
    assert capfd.readouterr().err == ""


@slow
def test_paged_lists_long_names_and_a_noisy_stdout(work):
    """In a process of its own, since pytest's log handlers would hide what the SDK prints."""
    code = f"""
import asyncio, pathlib, sys
from saage.config import McpServer
from saage.harness.tools.mcp import McpServers
from saage.masking import Masker
async def main():
    servers = McpServers({{"TOKEN": "made-up-token"}}, Masker({{}}), pathlib.Path("logs"), print)
    server = McpServer(sys.executable, ({SERVER!r}, "paged"), {TOKEN!r})
    print(*(tool.schema.name for tool in await servers.tools("s", server, pathlib.Path.cwd())))
    await servers.aclose()
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=work, capture_output=True, text=True)
    assert done.stderr == ""
    assert [len(name) for name in set(done.stdout.split())] == [64, 64, 64]


def test_an_http_server(agent, servers, work):
    async def use(server, process):
        async with aclosing(servers):
            tools = await tools_of(servers, server, work)
            assert await agent.acall(tools["header"], name="x-key") == f"Bearer {agent.secret}"
            process.kill()
            process.wait()
            assert "disconnected" in await agent.acall(tools["add"], a=1, b=2)
            with pytest.raises(Halt, match="cannot start the MCP server 's'"):
                await agent.acall(tools["notes.add"], at="note", text="x")
            assert agent.effects.at("note").intent(str) is None

    with subprocess.Popen([sys.executable, SERVER, "http"], stdout=subprocess.PIPE) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
            asyncio.run(use(McpServer(url=url, headers={"X-Key": "Bearer ${TOKEN}"}), process))
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (McpServer("no-such-program"), "no-such-program"),
        (McpServer(), "needs either a `command`"),
        (McpServer(url="nonsense"), "cannot start"),
        (program(env={"A": "${UNLISTED}"}), "needs ${UNLISTED}"),
        (program("-c", "import os; exit('bad ' + os.environ['TOKEN'])"), "bad [masked:TOKEN]"),
    ],
)
def test_a_server_that_cannot_start_halts_the_run(servers, work, server, message):
    async def use():
        async with aclosing(servers):
            await servers.tools("s", server, work)

    with pytest.raises(Halt, match=re.escape(message)) as halt:
        asyncio.run(use())
    assert halt.value.kind == "provider"


def test_a_silent_server_is_given_up_and_stopped(servers, work, monkeypatch):
    monkeypatch.setattr(mcp_connection, "START_SECONDS", 0.3)
    before = set(psutil.Process().children())
    with pytest.raises(Halt, match="did not answer"):
        asyncio.run(servers.tools("s", program("-c", "import sys; sys.stdin.read()"), work))
    assert set(psutil.Process().children()) <= before


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr("saage.extras.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=re.escape('[mcp]"')):
        require_mcp()
