import subprocess
import sys

from support.standin import Fail, Say
from support.steps import after, agent, failure, gate, mark, save, sh, step

import saage


def test_a_waiting_gate_does_not_stop_the_clock_for_a_working_branch(project):
    save(project, step("parallel", "all", body=[gate(), sh("slow", "sleep 3")], timeout=0.5))
    assert failure(project.run(code=1)) == ("timeout", "all")


def test_a_waiting_gate_does_not_suspend_the_time_budget(project):
    loop = step("counting_loop", "loop", max_iterations=20, body=sh("c", "sleep 0.1"))
    save(project, step("parallel", "all", body=[gate(), loop]), budget={"seconds": 0.5})
    assert project.run(code=1).error["kind"] == "budget"


def test_a_waiting_gate_gives_up_its_place_to_other_branches(project):
    save(project, step("parallel", "all", body=[gate(), mark("other")], max_concurrency=1)).run(
        code=3
    )
    assert project.lines("trace") == ["other"]


def test_a_usd_budget_holds_after_a_call_of_unknown_cost(project, model):
    working = Say(calls=[("list_files", {})], usage=(1000, 0))  # $1 each on the model `small`
    model.queue(working, Fail(401), *[working] * 5, "Done.")
    save(project, agent()).run("--model", "unlisted", code=1)
    assert project.resume("--model", "small", "--budget", "usd=2", code=1).error["kind"] == "budget"


def test_a_usd_budget_is_not_ignored_with_an_own_provider_of_unknown_cost(project):
    class Model:
        async def complete(self, conversation):
            return saage.Reply("Done.", usage=saage.Usage(10**9, 10**9, cost_usd=None))

    flow = {"workflow": [agent("a"), agent("b")], "budget": {"usd": 1}}
    assert saage.run_flow(flow, provider=Model()).status == "failed"


def test_a_live_run_is_answered_from_its_own_event_loop(project):
    save(
        project,
        step(
            "parallel",
            "all",
            body=[[gate(), sh("c", "touch release")], sh("busy", after("release"))],
        ),
    )
    program = """if True:
        import asyncio, saage
        async def main():
            run = asyncio.create_task(saage.run_flow_async("flow.yaml", run_id="r"))
            await asyncio.sleep(0.1)
            await saage.wait_for_run_async("r")
            await saage.answer_gate_async("r", True)
            assert (await run).status == "completed"
        asyncio.run(main())
    """
    try:
        assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
    finally:
        project.write("release", "")
