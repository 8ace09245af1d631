"""What `saage run` prints, and its exit codes."""

import json

import pytest
from support.project import finish
from support.steps import assign, mark, save, sh, step


def test_json_is_one_strict_object_on_stdout(project):
    steps = sh("c", "echo noise inf", set={"x": r"noise (\S+)"}), assign("s", y="[x - x]")
    save(project, *steps, outputs={"y": "y"})
    outcome = finish(project.spawn(*project.run_args("-v")))
    report = json.loads(outcome.stdout, parse_constant=pytest.fail)
    assert (outcome.code, report["run_id"], report["status"]) == (0, "r", "completed")
    assert (report["shared"]["x"], report["outputs"]) == ("inf", {"y": ["nan"]})
    assert (report["tolerated"], report["error"]) == ([], None)
    assert report["usage"].items() >= {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0}.items()


@pytest.mark.parametrize(
    ("flags", "shows_steps", "shows_output"),
    [([], True, False), (["-v"], True, True), (["-q"], False, False)],
)
def test_how_much_progress_is_shown(project, flags, shows_steps, shows_output):
    stderr = save(project, sh("compute", "echo $((111 * 1111))")).run(*flags).stderr
    assert ("compute" in stderr, "123321" in stderr) == (shows_steps, shows_output)


@pytest.mark.parametrize(
    "failing",
    [
        sh("culprit", "false"),
        step("retry_loop", "culprit", action=mark("a"), check=sh("c", "false"), max_iterations=1),
        step("polling_loop", "culprit", poll=mark("p"), max_wait_seconds=0.05),
    ],
    ids=lambda failing: failing["type"],
)
def test_a_stopped_run_says_what_to_do_next(project, failing):
    stderr = save(project, failing).run("-q", code=1).stderr
    for words in ("culprit", "saage resume r", "on_failure: continue"):
        assert words in stderr


def test_every_problem_is_reported_at_its_line(project):
    project.flow("""
        workflow:
          - {id: a, type: command, run: touch ran, timout: 3}
          - {id: a, type: command, run: "{{ 1 + }}"}
          - {id: b, type: agent, skill: absent}
    """)
    for command in ("validate", "run"):
        stderr = project.saage(command, "flow.yaml", code=2).stderr
        for words in ("flow.yaml:2:", "timeout", "flow.yaml:3:", "flow.yaml:4:"):
            assert words in stderr
    assert not (project.folder / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--budget", "euros=5"], "usd"),
        (["--budget", "usd=-1"], "usd"),
        (["--budget", "usd=nan"], "usd"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--workspace", "flow.yaml"], "flow.yaml"),
        (["--run-id", "../up"], "../up"),
        (["--mode", "loud"], "plan"),
    ],
)
def test_bad_usage_exits_2(project, flags, word):
    assert word in save(project, mark("c")).run(*flags, code=2).stderr
    assert not project.lines("trace")


def test_a_run_id_is_used_once(project):
    save(project, mark("c")).run()
    project.run(code=2)
    assert project.lines("trace") == ["c"]
