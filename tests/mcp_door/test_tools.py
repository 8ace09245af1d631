"""The official client, against `saage mcp` as a process or the same server in this one."""

import asyncio
import json
import os
from functools import wraps

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.project import wait_until

from saage import api
from saage.setup.agents import server_entry

TOOLS = {
    *("list_flows", "launch_flow", "wait_for_job", "job_status", "job_logs", "job_diff"),
    *("cancel_job", "finish_job", "resume_job", "say_to_job", "validate_flow", "test_flow"),
}
HELD = "until [ -e go ]; do sleep 0.02; done"


class Agent:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, progress=None, **arguments):
        result = await self.client.call_tool(tool, arguments, progress_callback=progress)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def refused(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text


def with_agent(test):
    @wraps(test)
    def run(project):
        from mcp import Client

        from saage.mcp import build_server

        async def main():
            async with Client(build_server()) as client:
                project.agent = Agent(client)
                await test(project)

        asyncio.run(main())

    return run


@pytest.fixture(autouse=True)
def no_job_is_left():
    yield
    for run in api.list_runs():
        if run.status == "running":
            api.cancel_run(run.run_id)


def test_a_client_on_stdio_drives_a_flow_to_its_end_and_a_job_outlives_the_server(project):
    from mcp import Client, StdioServerParameters

    project.write(
        "flows/greet/flow.yaml",
        f"""
        # Greets.
        inputs: {{name: {{type: string, required: true}}}}
        shared: {{times: 1}}
        workflow:
          - {{id: hold, type: command, run: "{HELD}; rm go"}}
          - {{id: say, type: command, run: "echo hello {{{{ name }}}}; echo noise >&2"}}
        outputs: {{said: results.say.stdout | trim, more: times + 1}}
        """,
    )
    project.write("private.txt", "not for the agent")
    go, seen = project.folder / "flows/greet/go", []

    async def progress(seconds, total, message):
        seen.append(seconds)
        if message and message.startswith("hold"):
            go.touch()

    async def main():
        server = StdioServerParameters(**server_entry(), env=dict(os.environ))
        async with Client(server) as client:
            agent = Agent(client)
            assert {tool.name for tool in (await client.list_tools()).tools} == TOOLS
            listed = {
                "name": "greet",
                "description": "Greets.",
                "required": ["name"],
                "knobs": ["times"],
            }
            assert listed in (await agent.call("list_flows"))["flows"]
            overrides = {"name": "@private.txt", "times": "2"}
            job = await agent.call("launch_flow", flow="greet", overrides=overrides)
            ended = await agent.call("wait_for_job", progress, **job)
            assert ended["status"] == "completed"
            assert ended["outputs"] == {"said": "hello @private.txt", "more": 3}
            assert "! noise" in (await agent.call("job_logs", step="say", **job))["log"]
            return await agent.call("launch_flow", flow="greet", overrides={"name": "later"})

    job_id = asyncio.run(main())["job_id"]
    assert seen and seen == sorted(set(seen))
    assert api.get_run(job_id).status == "running"
    go.touch()
    assert api.wait_for_run(job_id).outputs["said"] == "hello later"


@with_agent
async def test_the_diff_is_valid_text_and_bounded(project):
    run = r"printf 'caf\351\n' > a; seq 20000 > b"
    project.flow(f"snapshots: true\nworkflow:\n- id: w\n  type: command\n  run: {run}").run()
    diff = await project.agent.call("job_diff", job_id="r")
    assert diff["files"] == {"a": "added", "b": "added"}
    assert "+caf?" in diff["patch"] and len(diff["patch"]) < 31_000


@with_agent
async def test_a_gate_ends_the_wait_and_only_a_person_passes_it(project):
    agent = project.agent
    project.flow("workflow: [{id: ship, type: gate, prompt: 'Ship it?'}]").run(code=3)
    await agent.call("resume_job", job_id="r", force=True)
    waiting = await agent.call("wait_for_job", job_id="r")
    (gate,) = waiting["gates"]
    assert gate["prompt"] == "Ship it?" and "A person must answer" in waiting["next"]
    await asyncio.to_thread(project.saage, *gate["approve"].split()[1:], code=0)
    assert (await agent.call("wait_for_job", job_id="r"))["status"] == "completed"


@with_agent
async def test_guidance_is_passed_on_and_a_question_is_not_answered(project):
    agent = project.agent
    project.flow(
        "workflow: [{id: a, type: agent, prompt: Go., tools: [ask_user]}, "
        "{id: b, type: agent, prompt: Go.}]",
        "replies: {a: [{calls: [{ask_user: {prompt: 'Who?'}}]}, Done.], b: Done.}",
    ).run(code=3)
    assert "only a person" in await agent.refused("say_to_job", job_id="r", text="Me.")
    await agent.call("say_to_job", job_id="r", text="Be brief.", step="b")
    (question,) = (await agent.call("job_status", job_id="r"))["gates"]
    ran = await asyncio.to_thread(project.saage, *question["answer"].split()[1:], code=0)
    assert "b: got your message: Be brief." in ran.stderr


@with_agent
async def test_a_failed_job_is_explained_resumed_and_cancelled(project):
    agent = project.agent
    project.flow(f"""
        workflow:
          - {{id: once, type: command, run: echo x >> count}}
          - {{id: need, type: command, run: cat missing.txt}}
          - {{id: hold, type: command, run: "touch held; {HELD}"}}
        finally: [{{id: clean, type: command, run: touch cleaned}}]
        """).run(code=1)
    failed = await agent.call("job_status", job_id="r")
    assert (failed["status"], failed["error"]["step"]) == ("failed", "need")
    project.write("missing.txt", "")
    (project.folder / "cleaned").unlink()
    assert (await agent.call("resume_job", job_id="r"))["status"] == "running"
    wait_until((project.folder / "held").exists)
    with pytest.raises(asyncio.TimeoutError):  # giving up a wait leaves the job alone
        await asyncio.wait_for(agent.call("wait_for_job", job_id="r"), 0.1)
    assert (await agent.call("job_status", job_id="r"))["position"].startswith("hold")
    assert (await agent.call("cancel_job", job_id="r"))["status"] == "cancelled"
    assert project.lines("count") == ["x"] and (project.folder / "cleaned").exists()


@with_agent
async def test_a_loop_is_finished(project):
    project.flow("""
        workflow:
          - {id: loop, type: counting_loop, body: {id: n, type: command, run: echo x >> count}}
        """).run("--budget", "seconds=0", code=1)
    assert "has not started one" in await project.agent.refused("resume_job", job_id="r", more=2)
    await project.agent.call("finish_job", job_id="r")
    assert (await project.agent.call("wait_for_job", job_id="r"))["status"] == "completed"
    assert project.lines("count") == []


@with_agent
async def test_a_huge_run_gives_short_answers(project):
    project.flow("""
        workflow:
          - {id: loud, type: command, run: seq 200000}
          - {id: keep, type: assign, values: {all: results.loud.stdout | lines, best: 0.9}}
        outputs: {all: all, best: best}
        """).run()
    status = await project.agent.call("job_status", job_id="r")
    assert len(json.dumps(status)) < 10_000 and "cut" in status["outputs"]["all"][-1]
    assert status["outputs"]["best"] == status["store"]["best"] == 0.9
    log = await project.agent.call("job_logs", job_id="r", lines=10**6)
    assert len(log["log"]) <= 12_000 and "| 200000\n" in log["log"] and "saage logs r" in log["cut"]
    assert (await project.agent.call("job_logs", job_id="r", lines=2))["log"].count("\n") == 2


@with_agent
async def test_a_flow_is_validated_and_tested(project):
    agent = project.agent
    project.flow("workflow: [{id: a, type: comand}]")
    invalid = await agent.call("validate_flow", flow="flow.yaml")
    assert invalid["valid"] is False and "flow.yaml:1:" in invalid["errors"][0]
    project.flow(
        "{shared: {n: 0}, workflow: [{id: a, type: agent, prompt: Hi}], outputs: {a: results.a}}",
        script="{replies: {a: Hello}, expect: {outputs: {a: Hello}}}",
    )
    valid = await agent.call("validate_flow", flow="flow.yaml")
    assert valid["valid"] and valid["knobs"][0]["default"] == 0
    assert (await agent.call("test_flow", flow="flow.yaml"))["passed"]
    project.write("sad.yaml", "replies: {nobody: Hello}")
    failed = await agent.call("test_flow", flow="flow.yaml", script="sad.yaml")
    assert failed["passed"] is False and "nobody" in failed["problems"][0]


@with_agent
async def test_a_refusal_says_why_and_starts_nothing(project):
    agent = project.agent
    project.write(
        "flows/ask.yaml", "{shared: {rounds: 1}, workflow: [{id: a, type: agent, prompt: Hi}]}"
    )
    assert "did you mean 'ask'" in await agent.refused("launch_flow", flow="askk")
    assert "saage setup" in await agent.refused("launch_flow", flow="ask")
    assert "must be a number" in await agent.refused(
        "launch_flow", flow="ask", overrides={"rounds": "x"}
    )
    assert "`flow` contains a NUL" in await agent.refused("launch_flow", flow="a\0b")
    for tool in ("wait_for_job", "job_status", "job_logs", "cancel_job", "resume_job"):
        for job_id in ("", "../x"):
            assert "there is no run" in await agent.refused(tool, job_id=job_id)
    assert api.list_runs() == []


@settings(max_examples=40)
@given(
    st.recursive(
        st.floats() | st.text(max_size=3).map(lambda text: text * 900),
        lambda inner: (
            st.lists(inner, max_size=2).map(lambda items: items * 15)
            | st.dictionaries(st.text(max_size=3), inner, max_size=3)
        ),
        max_leaves=4,
    )
)
def test_any_value_is_cut_to_fit_and_is_json(value):
    from saage.mcp import short

    cut = short(value, 1000)
    text = json.dumps(cut, ensure_ascii=False, allow_nan=False)
    assert len(cut if isinstance(cut, str) else text) <= 1000


@with_agent
async def test_a_nul_in_a_path_is_refused_with_its_cause(project):
    project.flow("workflow: [{id: a, type: command, run: 'true'}]")
    assert "NUL" in await project.agent.refused("launch_flow", flow="flow.yaml", workspace="a\0")
    assert "NUL" in await project.agent.refused("test_flow", flow="a\0")
