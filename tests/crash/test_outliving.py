"""Commands outlive a dead engine; stopping a run ends them."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.marks import slow
from support.project import finish, is_alive, kill, wait_until
from support.steps import agent, failure, save, sh, step, use

import saage

NESTED = """
workflow:
  - id: outer
    type: counting_loop
    max_iterations: 2
    body:
      - id: inner
        type: retry_loop
        action:
          - {id: mark, type: command, run: "echo {{ iteration }} >> marks"}
          - id: train
            type: command
            when: iteration == 2 and results.outer_done is defined
            run: LOUD=1 sh hold.sh
            set: {value: 'value=(\\d+)'}
        check: {id: test, type: command, run: "test {{ iteration }} = 2"}
      - {id: outer_done, type: command, run: "true"}
finally:
  - {id: tidy, type: command, run: "echo {{ run.status }} >> tidied"}
"""
AGENT = "workflow: [{id: work, type: agent, prompt: go}]"
AGENT_SCRIPT = """
replies:
  work:
    - calls: [{append_file: {path: notes, content: "once\\n"}}, {run_command: {command: sh hold.sh}}]
    - Done.
"""


def listed(project):
    return project.saage("runs", "--json").json[0]


def tool_results(project):
    return [record["value"] for record in project.ledger() if record.get("kind") == "tool"]


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGHUP])
def test_a_live_command_is_adopted_inside_nested_loops(project, held, death):
    project.flow(NESTED)
    engine = held()
    assert listed(project)["status"] == "running"
    engine.send_signal(death)
    engine.wait()
    run = listed(project)
    assert (run["status"], run["position"]) == ("interrupted", "outer[2]/inner[2]/train")
    assert run["commands_running"] == ["outer[2]/inner[2]/train"]
    assert "command still running" in project.saage("runs").stdout

    resumed = project.spawn("resume", "--json")
    wait_until(lambda: listed(project)["status"] == "running")
    assert is_alive(engine.command)
    project.write("go", "")
    assert finish(resumed).shared["value"] == 42
    assert project.lines("marks") == ["1", "2", "1", "2"]
    assert project.lines("holds") == ["started"]
    assert project.lines("tidied") == ["completed"]
    assert not list((project.run_folder() / "spool").iterdir())


def test_those_who_ask_if_a_run_is_live_do_not_take_each_other_for_its_engine(project):
    project.flow("workflow: [{id: c, type: command, run: 'true'}]")
    project.run()
    folder = saage.find_run("r")
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda _: folder.is_live(), range(2000)))


def test_a_command_that_ended_meanwhile_gives_its_exit_code_and_output(project, held):
    project.flow("workflow: [{id: train, type: command, run: sh hold.sh 7}]")
    kill(engine := held())
    project.write("go", "")
    wait_until(lambda: not is_alive(engine.command) and not listed(project)["commands_running"])
    result = project.resume(code=1).shared["results"]["train"]
    assert result == {"exit": 7, "stdout": "value=42\n", "stderr": ""}
    assert project.lines("holds") == ["started"]


def reboot(engine):
    """Everything dies, and nothing gets to write an exit code."""
    kill(engine)
    shell = psutil.Process(os.getpgid(engine.command.pid))
    os.killpg(shell.pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(engine.command) and not is_alive(shell))


def test_a_command_that_died_too_runs_again(project, held):
    project.flow("workflow: [{id: train, type: command, run: sh hold.sh}]")
    reboot(held())
    project.write("go", "")
    project.resume()
    assert project.lines("holds") == ["started"] * 2


def test_an_agent_is_told_that_a_lost_command_has_an_unknown_outcome(project, held):
    project.flow(AGENT, AGENT_SCRIPT)
    reboot(held())
    project.resume()
    assert "outcome is unknown" in tool_results(project)[1]
    assert (project.lines("holds"), project.lines("notes")) == (["started"], ["once"])


def test_an_agent_adopts_its_command(project, held):
    project.flow(AGENT, AGENT_SCRIPT)
    kill(held())
    project.write("go", "")
    assert project.resume().shared["results"]["work"] == "Done."
    assert tool_results(project)[1] == "exit code: 0\nvalue=42"
    assert (project.lines("holds"), project.lines("notes")) == (["started"], ["once"])


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_ends_the_command_which_then_runs_again(project, held, stop, code):
    project.flow(NESTED)
    engine = held()
    engine.send_signal(stop)
    outcome = finish(engine)
    assert (outcome.code, outcome.json["status"]) == (code, "interrupted")
    assert "saage resume r" in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert not is_alive(engine.command)
    assert project.lines("tidied") == []
    project.write("go", "")
    project.resume()
    assert project.lines("holds") == ["started"] * 2
    assert project.lines("marks") == ["1", "2", "1", "2"]


@pytest.mark.parametrize("engine_is", ["live", "dead"])
def test_cancel_ends_the_command_and_runs_finally(project, held, engine_is):
    project.flow(NESTED)
    engine = held()
    if engine_is == "dead":
        kill(engine)
    assert "is cancelled" in project.saage("cancel", "r", code=0).stderr
    assert not is_alive(engine.command)
    assert project.lines("tidied") == ["cancelled"]
    assert "| holding" in project.saage("logs", "r", "train").stdout
    assert listed(project)["status"] == "cancelled"
    if engine_is == "live":
        outcome = finish(engine)
        assert (outcome.code, outcome.json["status"]) == (1, "cancelled")
    project.write("go", "")
    assert "--from" in project.resume().stderr
    assert project.lines("tidied") == ["cancelled", "completed"]


def test_cancel_works_without_the_flow(project, held):
    project.flow(NESTED)
    kill(engine := held())
    (project.folder / "flow.yaml").unlink()
    assert "`finally` steps were not run" in project.saage("cancel", "r", code=0).stderr
    assert not is_alive(engine.command)


def test_a_second_owner_is_refused(project, held):
    project.flow(NESTED)
    held()
    assert "running in another process" in project.resume(code=2).stderr
    assert "no unfinished run" in project.saage("resume", code=2).stderr
    assert project.lines("holds") == ["started"]


def test_a_command_on_another_host_needs_force(project, held):
    project.flow("workflow: [{id: train, type: command, run: sh hold.sh}]")
    reboot(held())
    records = project.ledger()
    records[-1]["value"]["host"] = "gpu-box"
    lines = "".join(json.dumps(record) + "\n" for record in records)
    (project.run_folder() / "ledger.jsonl").write_text(lines)
    project.write("go", "")
    assert "gpu-box" in project.resume(code=2).stderr
    project.resume("--force")


def test_redoing_a_step_stops_its_command(project, held):
    project.flow("workflow: [{id: train, type: command, run: sh hold.sh}]")
    kill(first := held())
    second = held("resume", "r", "--from", "train")
    assert not is_alive(first.command)
    project.write("go", "")
    assert finish(second).code == 0


def test_time_limits_ignore_downtime(project, held):
    project.flow("""
        workflow:
          - id: all
            type: sequence
            timeout: 1h
            body: [{id: train, type: command, run: sh hold.sh}, {id: next, type: command, run: "true"}]
    """)
    engine = held()
    engine.terminate()
    engine.wait()
    age(project, 86400)
    project.write("go", "")
    assert project.resume().shared["step_metrics"]["all"]["wall_seconds"] < 600


def test_time_limits_count_a_command_that_ran_on_alone(project, held):
    project.flow("workflow: [{id: train, type: command, run: sh hold.sh, timeout: 1h}]")
    kill(engine := held())
    age(project, 7200)
    outcome = project.resume(code=1)
    assert (outcome.error["kind"], outcome.shared["results"]["train"]["exit"]) == ("timeout", 124)
    assert not is_alive(engine.command)


@pytest.mark.parametrize("owner", ["train", "all"])
def test_a_timeout_holds_with_no_engine(project, held, owner):
    limits = {owner: {"timeout": 1.5}}
    train = sh("train", "sh hold.sh", **limits.get("train", {}))
    save(project, step("sequence", "all", body=train, **limits.get("all", {})))
    kill(engine := held())
    wait_until(lambda: not is_alive(engine.command))
    assert failure(project.resume(code=1)) == (
        "timeout",
        "all/train" if owner == "train" else "all",
    )
    assert project.lines("holds") == ["started"]


def start_slowly(project):
    """As if a second of the command's time had gone by before its intent was written."""
    *earlier, intent = project.ledger()
    intent |= {"at": intent["at"] + 1, "clock": intent["clock"] + 1}
    lines = map(json.dumps, [*earlier, intent])
    (project.run_folder() / "ledger.jsonl").write_text("\n".join(lines) + "\n")


def stop_on_the_dot(project):
    """As if the engine had begun to stop the command before it died. File times lag."""
    due = project.ledger()[-1]["value"]["due"]
    for file in (project.run_folder() / "spool").iterdir():
        os.utime(file, (due - 0.004, due - 0.004))


@pytest.mark.parametrize("mishap", [start_slowly, stop_on_the_dot])
def test_an_agent_is_told_that_its_command_timed_out_with_no_engine(project, held, mishap):
    save(
        project,
        agent(),
        replies={"a": [use("run_command", command="sh hold.sh", timeout=1.5), "Done."]},
    )
    kill(engine := held())
    wait_until(lambda: not is_alive(engine.command))
    if project.ledger()[-1]["t"] == "intent":  # else the engine lived to see the timeout
        mishap(project)
    project.resume()
    assert "timed out after 1.5 s" in tool_results(project)[0]


@slow
@pytest.mark.parametrize(("ends", "limit", "code"), [("in time", 4, 0), ("late", 2, 1)])
def test_a_command_that_ended_unwatched_is_judged_by_when_it_did(project, held, ends, limit, code):
    save(project, sh("train", "sh hold.sh", timeout=limit))
    engine = held()
    (watchdog,) = (
        p for p in psutil.Process(engine.pid).children() if "watchdog" in str(p.cmdline())
    )
    watchdog.kill()
    kill(engine)
    if ends == "in time":
        project.write("go", "")
    time.sleep(limit + 0.1)
    project.write("go", "")
    wait_until(lambda: not listed(project)["commands_running"])
    assert project.resume(code=code).shared["results"]["train"]["exit"] == 124 * code


@slow
def test_more_time_from_a_forced_resume_outlasts_that_engine_too(project, held):
    save(project, sh("train", "sh hold.sh", timeout=6))  # the resume must start within it
    kill(first := held())
    started = time.monotonic()
    second = save(project, sh("train", "sh hold.sh", timeout="1h")).spawn("resume", "r", "--force")
    wait_until(lambda: [record["t"] for record in project.ledger()].count("intent") == 2)
    kill(second)
    time.sleep(max(started + 6.6 - time.monotonic(), 0))
    assert is_alive(first.command)


def age(project, seconds):
    """Make the run look as if its engine had died that long ago."""
    (project.run_folder() / "heartbeat").unlink(missing_ok=True)
    lines = (json.dumps(record | {"at": record["at"] - seconds}) for record in project.ledger())
    (project.run_folder() / "ledger.jsonl").write_text("\n".join(lines) + "\n")


def test_a_detached_run_goes_on_alone(project, held):
    project.flow(NESTED)
    launched = finish(project.spawn("run", "flow.yaml", "--detach"))
    assert launched.code == 0
    assert listed(project)["run_id"] == launched.stdout.strip()
    assert listed(project)["status"] == "running"
    project.write("go", "")
    wait_until(lambda: listed(project)["status"] == "completed")
    assert project.lines("tidied") == ["completed"]


def test_a_bad_flow_is_refused_before_detaching(project):
    project.flow("workflow: [{id: a, type: comand}]")
    assert "flow.yaml:1" in project.run("--detach", code=2).stderr
    assert project.saage("runs", "--json").json == []
