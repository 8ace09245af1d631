import asyncio
import subprocess
import sys

import pytest
from support.steps import after, agent, assign, gate, mark, save, sh

import saage


def test_a_flow_runs_from_a_file_and_prints_nothing(project, capfd):
    save(project, assign("s", double="n * 2"), shared={"n": 1}, outputs={"answer": "double"})
    result = saage.run_flow("flow.yaml", knobs={"n": 21})
    assert (result.status, result.outputs, result.error) == ("completed", {"answer": 42}, None)
    assert saage.get_run(result.run_id) == result
    assert [info.run_id for info in saage.list_runs()] == [result.run_id]
    assert capfd.readouterr() == ("", "")


def test_a_dict_flow_fails_as_a_result_and_resumes_from_anywhere(project, monkeypatch, home):
    flow = {"workflow": [mark("once"), sh("c", "test -e fixed")]}
    result = saage.run_flow(flow, run_id="r")
    assert (result.status, result.error.kind, result.error.step) == ("failed", "exit", "c")
    project.write("fixed", "")
    monkeypatch.chdir(home)
    assert saage.resume_run().status == saage.resume_run("r").status == "completed"
    assert project.lines("trace") == ["once"]


@pytest.mark.parametrize(
    ("flow", "options"),
    [
        ("absent.yaml", {}),
        ({"workflow": []}, {}),
        ({"workflow": [sh("c", "true")], "shared": {"x": object()}}, {}),
        ({"workflow": [sh("c", "true")]}, {"knobs": {"ghost": 1}}),
        ({"workflow": [sh("c", "true")]}, {"budget": {"euros": 1}}),
        ({"workflow": [agent()]}, {"provider": "antropic"}),
    ],
)
def test_what_cannot_run_raises_and_leaves_no_run(project, flow, options):
    with pytest.raises(saage.UsageError):
        saage.run_flow(flow, **options)
    assert saage.list_runs() == []


def test_a_misspelt_option_is_named(project):
    with pytest.raises(TypeError, match="workspace"):
        saage.run_flow({"workflow": [mark("c")]}, workspce=".")


def test_two_runs_share_a_process(project):
    def meeting(mine, other):
        flow = {
            "workflow": [sh("c", f"touch ../{mine}.up; {after(f'../{other}.up')}; basename $PWD")]
        }
        return saage.run_flow_async(flow, workspace=mine)

    async def both():
        return await asyncio.gather(meeting("x", "y"), meeting("y", "x"))

    assert [run.shared["results"]["c"]["stdout"] for run in asyncio.run(both())] == ["x\n", "y\n"]


def test_the_blocking_form_works_inside_an_event_loop(project):
    async def notebook():
        return saage.run_flow({"workflow": [mark("c")]})

    assert asyncio.run(notebook()).status == "completed"


def test_cancelling_the_task_interrupts_the_run(project):
    flow = {"workflow": [sh("c", f"touch started; {after('release')}")]}

    async def interrupt():
        task = asyncio.create_task(saage.run_flow_async(flow, run_id="r"))
        while not (project.folder / "started").exists():
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(interrupt())
    assert saage.get_run("r").status == "interrupted"
    project.write("release", "")
    assert saage.resume_run("r").status == "completed"


def test_a_gate_is_answered(project):
    parked = saage.run_flow({"workflow": [gate()]})
    assert (parked.status, [(g.path, g.prompt) for g in parked.gates]) == (
        "waiting",
        [("g", "Ship it?")],
    )
    result = saage.answer_gate(parked.run_id, True, note="go")
    assert result.shared["results"]["g"] == {"approved": True, "note": "go"}


def test_no_log_or_signal_handler_is_left_installed(project):
    save(project, sh("c", "echo {{ typo }}"), agent(), replies={"a": ["Done."]})
    program = """if True:
        import logging, signal, saage
        assert saage.run_flow("flow.yaml", provider="scripted").warnings
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        ours = [one for one in loggers if getattr(one, "name", "").startswith(("root", "saage"))]
        assert not any(one.handlers for one in ours)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
