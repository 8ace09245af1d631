import asyncio
import json
import math
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.project import wait_until
from support.steps import after, agent, assign, gate, mark, save, sh, step

import saage
from saage.runs.history import History
from saage.runs.inbox import CANCEL, answer_to
from saage.testing import check_flow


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


def test_a_detached_cancel_of_a_run_that_is_just_parking_cleans_up_in_another_process(project):
    save(project, gate("g"))
    folder = saage.find_run(saage.run_flow("flow.yaml", run_id="r").run_id)
    with ThreadPoolExecutor(1) as pool:
        with folder.owned():  # as its engine does, for an instant after it has parked
            cancelling = pool.submit(saage.cancel_run, "r", detach=True)
            wait_until(lambda: CANCEL in folder.inbox)
        assert cancelling.result().status == "cancelled"
    assert [r["pid"] for r in project.ledger() if r["t"] == "opened"][-1] != os.getpid()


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


def test_a_result_is_plain_data_that_outlasts_its_run(project):
    steps = [sh("long", "seq 300000"), sh("c", "echo loss=nan", set={"loss": "loss=(.*)"})]
    save(project, *steps, outputs={"long": "results.long"}, replies={})
    ran = saage.run_flow("flow.yaml")
    results = [ran, saage.get_run(ran.run_id), saage.resume_run(ran.run_id), check_flow(".")]
    assert saage.prune_runs(0) == [ran.run_id]
    for result in results:
        shown = json.loads(json.dumps(result.shared))["results"]["long"]["stdout"]
        assert shown.startswith("1\n2\n") and shown.endswith("\n300000\n")
        assert len(json.loads(json.dumps(result.outputs))["long"]["stdout"].split()) == 300000
        assert math.isnan(result.shared["loss"])


def test_much_output_is_read_only_when_it_is_asked_for(project):
    each = step("for_each", "e", over="range(40)", body=sh("c", "seq 160000"))
    run_id = saage.run_flow({"workflow": [each]}).run_id
    tracemalloc.start()
    asked, unasked = saage.get_run(run_id), saage.get_run(run_id)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000 < len(json.dumps(asked.shared))
    saage.prune_runs(0)
    assert len(asked.shared["results"]["e"]) == 40
    with pytest.raises(saage.UsageError, match="before you prune"):
        json.dumps(unasked.shared)


TIDY = {"workflow": [gate()], "finally": [mark("torn_down")]}


@pytest.mark.parametrize(
    "call",
    [
        lambda: saage.answer_gate("r", True, note=None),
        lambda: saage.answer_gate("r", True, note="\ud800"),
        lambda: saage.answer_gate("r", "no"),
        lambda: saage.answer_gate("r", True, 0),
        lambda: saage.answer_gate("r", True, budget={"usd": -1}),
        lambda: saage.answer_gate("r", True, tools=print),
        lambda: saage.resume_run("r", force="no"),
        lambda: saage.resume_run("r", person=object()),
        lambda: saage.resume_run("r", provider=object()),
        lambda: saage.resume_run("r", on_event=[]),
        lambda: saage.cancel_run("r", detach="no"),
        lambda: saage.cancel_run(None),
        lambda: saage.prune_runs(-1, unfinished=True),
        lambda: saage.prune_runs(0, unfinished="no"),
        lambda: saage.prune_runs("7d"),
        lambda: saage.get_run(7),
        lambda: saage.wait_for_run(None),
        lambda: saage.describe_flow(None),
        lambda: saage.run_flow(None),
        lambda: saage.run_flow(TIDY, sets="a=1"),
        lambda: saage.run_flow(TIDY, knobs=[1]),
        lambda: saage.run_flow(TIDY, mode="all"),
        lambda: saage.run_flow(TIDY, workspace="a\0b"),
        lambda: saage.launch_flow(TIDY, budget=5),
        lambda: check_flow(3),
    ],
)
def test_a_bad_argument_changes_nothing(project, home, call):
    def files():
        return {file: file.read_bytes() for file in home.rglob("*") if file.is_file()}

    saage.run_flow(TIDY, run_id="r")
    before = files()
    with pytest.raises(saage.UsageError):
        call()
    assert files() == before and not project.lines("trace")


def test_an_answer_with_a_misspelt_option_does_not_act_later(project):
    saage.run_flow(TIDY, run_id="r")
    with pytest.raises(TypeError, match="force"):
        saage.answer_gate("r", True, forse=True)
    assert saage.resume_run("r").status == "waiting"


@pytest.mark.parametrize(
    "message",
    [b"", b"null", b'{"approved":true,"note":null}', b'{"approved":true,"note":"\xff"}', b"[" * 9],
)
def test_a_malformed_answer_leaves_the_gate_waiting(project, message):
    saage.run_flow(TIDY, run_id="r")
    folder = saage.find_run("r")
    folder.inbox.send(answer_to(History.read(folder).intents["g"]), message)
    assert saage.resume_run("r").status == "waiting" and not project.lines("trace")
    assert saage.answer_gate("r", True).status == "completed"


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
