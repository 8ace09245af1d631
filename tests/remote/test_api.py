"""A handed-off run, steered through the Python API and MCP."""

import asyncio
import subprocess
import sys

import pytest
from mcp import Client
from support.marks import slow
from support.project import wait_until

from saage import UsageError, api
from saage.mcp import build_server

LONG_OUTPUT = "".join(f"{number}\n" for number in range(1, 100000))


@slow
def test_python_steers_a_remote_run(laptop):
    box = laptop.box()
    laptop.flow("""
        workflow:
          - {id: work, type: command, run: 'until [ -e go ]; do sleep 0.02; done; seq 99999'}
          - {id: gate, type: gate, prompt: "Go on?"}
          - {id: check, type: command, run: 'sleep 1; test -e mended'}
    """)
    laptop.handoff()
    assert api.get_run("r").status == "running"
    with pytest.raises(asyncio.TimeoutError):  # giving up on the wait leaves the run alone
        asyncio.run(asyncio.wait_for(api.wait_for_run_async("r"), 1))
    with pytest.raises(UsageError, match="not waiting at a gate"):
        api.answer_gate("r", True)
    box.file(laptop.folder / "go").touch()
    waiting = api.wait_for_run("r")
    assert [gate.prompt for gate in waiting.gates] == ["Go on?"]
    assert waiting.shared["results"]["work"]["stdout"] == LONG_OUTPUT

    class Model:
        async def complete(self, conversation): ...

    for name, value in {"tools": [len], "on_event": print, "provider": Model()}.items():
        with pytest.raises(UsageError, match=f"leave out {name}"):
            api.answer_gate("r", True, **{name: value})
    with pytest.raises(UsageError, match="keeps the script"):
        api.resume_run("r", script="other.yaml")

    wait_until(lambda: api.get_run("r").status == "waiting")
    failed = api.answer_gate("r", True, note="fine", budget={"seconds": "1h"})
    assert (failed.status, failed.error.step) == ("failed", "check")
    box.file(laptop.folder / "mended").touch()
    assert api.resume_run("r").status == "completed"

    box.close()
    assert api.wait_for_run("r").status == "completed"
    assert "last known state" in api.get_run("r").warnings[-1]
    with pytest.raises(UsageError, match="no connection"):
        api.resume_run("r", from_step="check")


@slow
def test_mcp_steers_a_remote_run_with_a_gate_in_one_branch(laptop):
    box = laptop.box()
    laptop.flow("""
        snapshots: true
        workflow:
          - {id: first, type: command, run: echo one > made}
          - id: both
            type: parallel
            body:
              - {id: gate, type: gate, prompt: "Go on?"}
              - {id: work, type: command, run: 'until [ -e go ]; do sleep 0.02; done'}
        finally: [{id: tidy, type: command, run: 'echo {{ run.status }} >> trace'}]
    """)
    laptop.handoff()

    async def main():
        async with Client(build_server()) as client:

            async def call(tool):
                result = await client.call_tool(tool, {"job_id": "r"})
                assert not result.is_error, result.content[0].text
                return result.structured_content

            asking = await call("wait_for_job")
            assert (asking["status"], asking["gates"][0]["prompt"]) == ("running", "Go on?")
            assert (await call("job_diff"))["files"] == {"made": "added"}
            assert laptop.saage("report", "r", "--format", "json").json["files"] == ["made"]
            with pytest.raises(UsageError, match="saage cancel r"):
                api.undo_run("r")
            assert (await api.answer_gate_async("r", True)).status == "running"
            assert (await call("cancel_job"))["status"] == "cancelled"
            assert (await call("resume_job"))["status"] == "running"
            assert (await call("job_status"))["status"] == "running"
            box.file(laptop.folder / "go").touch()
            assert (await call("wait_for_job"))["status"] == "completed"

    asyncio.run(main())
    assert box.file(laptop.folder / "trace").read_text() == "cancelled\ncompleted\n"


def test_a_local_run_loads_nothing_of_remote(project):
    program = """if True:
        import sys, saage
        run = saage.run_flow({"workflow": [{"id": "g", "type": "gate", "prompt": "?"}]}).run_id
        for call in (saage.get_run, saage.wait_for_run, saage.resume_run, saage.cancel_run):
            call(run)
        print([name for name in sys.modules if name.startswith("saage") and "remote" in name])
    """
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=project.folder)
    assert printed.strip() == b"[]"


@slow
def test_a_message_moves_with_the_run_and_a_question_is_answered(laptop):
    first, _ = laptop.box("a"), laptop.box("b")
    laptop.flow(
        "workflow: [{id: a, type: agent, prompt: Go., tools: [ask_user]}, "
        "{id: b, type: agent, prompt: Go.}]",
        "replies: {a: [{calls: [{ask_user: {prompt: 'Who?'}}]}, Done.], b: Done.}",
    )
    laptop.handoff("--provider", "scripted")
    laptop.wait("waiting")
    assert "did you mean" in laptop.saage("say", "r", "Hm.", "--to", "bb", code=2).stderr
    laptop.saage("say", "r", "Be brief.", "--to", "b", code=0)
    laptop.remote("resume", "r", "--target", "b")
    first.destroy()
    laptop.wait("waiting")
    assert api.say("r", "Me.").status == "completed"
    log = laptop.wait()
    assert "you answered: Me." in log and log.count("b: got your message: Be brief.") == 1
