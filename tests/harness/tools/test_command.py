import asyncio
import os
import signal
import time

import pytest

from saage.config import CommandPolicy
from saage.harness.tools.base import RESULT_CHARS
from saage.runs.effects import TimeLimit, TimeUp
from saage.spec.tool_allow_lists import Grant


def test_the_result_has_the_exit_code_and_both_streams(agent, work):
    agent.configure(variables=lambda: {"NOW": "set"})
    assert agent("run_command", command="pwd; echo $NOW") == f"exit code: 0\n{work}\nset"
    assert agent("run_command", command="printf a; echo b >&2; exit 3") == (
        "exit code: 3\na\nstderr:\nb"
    )
    assert agent("run_command", command=f"cat; echo {agent.secret}").endswith("[masked:TOKEN]")


@pytest.mark.parametrize("command", ["seq 200000; seq 100000 >&2", "seq 200; seq 100000 >&2"])
def test_long_output_keeps_the_end_of_each_stream(agent, command):
    result = agent("run_command", command=command)
    assert len(result) <= RESULT_CHARS
    assert "00\nstderr:\n1\n" in result and result.endswith("\n100000")


def test_a_timeout_stops_the_command(agent):
    result = agent("run_command", command="sleep 100", timeout="0.2")
    assert result.startswith("ERROR: timed out after 0.2 s")


def test_the_steps_own_time_limit_is_not_the_models_to_handle(agent):
    agent.effects = agent.effects.limited(TimeLimit("step", 0.2, agent.effects.recorder.clock()))
    with pytest.raises(TimeUp):
        agent("run_command", command="sleep 100")


def test_policy_and_grant_are_checked_first(agent, work):
    agent.configure(policy=CommandPolicy(deny=("^touch",)))
    assert agent("run_command", command="touch f").startswith("ERROR: refused")
    agent.configure(policy=CommandPolicy(), grant=Grant.of(["Bash(echo:*)"]))
    assert agent("run_command", command="echo a; touch f").startswith("ERROR: refused")
    assert agent("run_command", command="echo a") == "exit code: 0\na"
    assert os.listdir(work) == []


def start_and_die(agent, work, command):
    """An engine that is killed once its command has written `started`."""
    if (child := os.fork()) == 0:
        try:
            asyncio.run(agent.acall("run_command", at="call", command=command))
        finally:
            os._exit(0)
    while not (work / "started").exists() or not (work / "started").read_text():
        time.sleep(0.01)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    agent.resume()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_running_command_is_adopted(agent, work):
    command = "echo x >> started; until [ -e go ]; do sleep 0.02; done; echo done"
    start_and_die(agent, work, command)
    (work / "go").touch()
    assert agent("run_command", at="call", command=command) == "exit code: 0\ndone"
    assert (work / "started").read_text() == "x\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_lost_command_is_not_run_again(agent, work):
    command = "echo $$ >> started; sleep 60"
    start_and_die(agent, work, command)
    group = os.getpgid(int((work / "started").read_text()))
    assert group != os.getpgid(0)
    os.killpg(group, signal.SIGKILL)
    assert "outcome is unknown" in agent("run_command", at="call", command=command)
    assert len((work / "started").read_text().split()) == 1
