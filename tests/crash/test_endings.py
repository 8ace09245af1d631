"""Runs that end in two ways at once, or in a way that nobody planned for."""

import signal

import pytest
from support.project import finish, is_alive
from support.steps import agent, failure, gate, mark, save, sh, step, use

from saage.engine.steps import assign

TIDY = sh("tidy", "echo {{ run.status }} >> trace")
SURE = gate("sure", "Shut the box down?")


def waiting_at(outcome):
    return [gate["path"] for gate in outcome.json["gates"]]


@pytest.mark.parametrize(
    ("error", "kind"),
    [(OSError(24, "Too many open files"), "storage"), (KeyError("x"), "internal")],
)
def test_an_unforeseen_error_halts_the_run_and_finally_runs(project, monkeypatch, error, kind):
    async def broken(*_):
        raise error

    odd = step("assign", "odd", values={"x": 1}, on_failure="continue")
    save(project, mark("first"), step("parallel", "both", body=[odd]), finally_=[TIDY])
    with monkeypatch.context() as patch:
        patch.setattr(assign.Node, "perform", broken)
        outcome = project.run(code=1)
    assert failure(outcome) == (kind, "both/odd") and str(error) in outcome.error["message"]
    assert project.resume().shared["x"] == 1
    assert project.lines("trace") == ["first", "failed", "completed"]


def test_a_cancel_during_finally_runs_it_afresh(project, held):
    slow = sh("slow", "[ {{ run.status }} = cancelled ] || sh hold.sh")
    save(project, mark("work"), finally_=[slow, TIDY])
    engine = held()
    project.saage("cancel", "r")
    assert finish(engine).json["status"] == "cancelled" and not is_alive(engine.command)
    assert project.lines("trace") == ["work", "cancelled"]


def test_ctrl_c_during_finally_leaves_the_rest_of_it_to_a_resume(project, held):
    save(project, sh("bad", "false"), finally_=[mark("first"), sh("slow", "sh hold.sh"), TIDY])
    engine = held()
    engine.send_signal(signal.SIGINT)
    assert finish(engine).code == 130 and not is_alive(engine.command)
    project.write("go", "")
    assert failure(project.resume(code=1)) == ("exit", "bad")
    assert project.lines("trace") == ["first", "failed"]


def test_a_gate_in_finally_does_not_undo_a_cancel(project):
    save(project, gate(), mark("work"), finally_=[SURE, TIDY])
    project.run(code=3)
    project.saage("cancel", "r")
    assert project.saage("runs", "--json").json[0]["status"] == "cancelled"
    project.saage("approve", "r", code=2)
    assert project.lines("trace") == []


def test_a_gate_in_finally_does_not_hide_a_halt(project):
    work = [sh("long", "sleep 0.2"), mark("more")]
    save(project, *work, finally_=[SURE, TIDY], budget={"seconds": 0.1})
    outcome = project.run(code=1)
    assert (outcome.error["kind"], outcome.json["gates"]) == ("budget", [])
    assert "sure" in outcome.stderr


def test_a_cancel_does_not_accept_an_edited_flow(project):
    save(project, gate(), mark("old")).run(code=3)
    save(project, gate(), mark("new")).saage("cancel", "r")
    assert "--force" in project.resume(code=2).stderr
    assert "old" in (project.run_folder() / "definition/flow.yaml").read_text()


def test_protected_files_can_be_restored_after_a_failed_run_is_resumed(project):
    cheat = "[ -e again ] || sleep 600; echo mine > key"
    limited = step("sequence", "limited", body=[agent(protect=["key"])], timeout=2)
    save(project, limited, replies={"a": [use("run_command", command=cheat), "Done."]})
    project.write("key", "theirs\n")
    assert project.run(code=1).error["kind"] == "timeout"
    project.write("again", "")
    project.write("flow.yaml", project.read("flow.yaml").replace("timeout: 2", "timeout: 600"))
    assert project.resume("--force", code=1).error["kind"] == "protected"
    assert project.read("key") == "theirs\n"


def test_a_cancel_at_a_gate_in_finally_ends_the_run(project):
    save(project, mark("work"), finally_=[TIDY, SURE]).run(code=3)
    project.saage("cancel", "r")
    assert project.saage("runs", "--json").json[0]["status"] == "cancelled"
    assert project.lines("trace") == ["work", "completed", "cancelled"]


def test_a_step_that_times_out_takes_back_its_question(project):
    limited = step("parallel", "p", body=[gate("g"), sh("hung", "sleep 600")], timeout=0.3)
    save(project, limited | {"on_failure": "continue"}, gate("next"))
    assert waiting_at(project.run(code=3)) == ["next"]


def test_a_gate_that_force_takes_out_waits_no_more(project):
    save(project, gate("old")).run(code=3)
    assert waiting_at(save(project, gate("new")).resume("--force", code=3)) == ["new"]


def test_an_answer_reaches_a_gate_that_has_no_slot_yet(project):
    save(project, step("parallel", "p", body=[gate("a"), gate("b")], max_concurrency=1)).run(code=3)
    assert waiting_at(project.saage("approve", "r", "b", "--json", code=3)) == ["p/a"]


def test_work_in_a_worktree_that_force_takes_away_is_done_again(project):
    group = step("sequence", "group", body=[mark("edit"), gate()])
    save(project, group | {"worktree": True}).run(code=3)
    save(project, group).resume("--force", code=3)
    assert project.lines("trace") == ["edit"]
