"""Kills, failures, cancels and rewinds of steps in worktrees."""

import os
import signal

import pytest
from support.project import finish, wait_until
from support.repos import git, make_dirty, run_until_killed, users_own, worktrees_left

FAN_OUT = """
    workflow:
      - id: each
        type: for_each
        over: [a, b]
        worktree:
          rework: 1
          keep: ['*.pt']
          verify: {id: check, type: command, run: 'echo check {{ item }} >> $HOME/ran'}
        body:
          id: edit
          type: command
          run: echo {{ item }} | tee -a log {{ item }}1 {{ item }}2 {{ item }}.pt $HOME/ran
    """

TWO_STEPS = """
    workflow:
      - id: job
        type: sequence
        worktree: true
        body:
          - {id: build, type: command, run: 'echo build | tee -a code out.bin $HOME/ran'}
          - {id: test, type: command, run: 'LAST'}
    """


def killed_fan_out(project, home, word, count):
    project.flow(FAN_OUT).write(".gitignore", "*.pt\n")
    make_dirty(project)
    before = users_own(project)
    if was_killed := run_until_killed(project, word, count):
        project.resume()
    assert project.lines("log") == ["a", "b"]
    assert [project.read(name) for name in ("a1", "a2", "a.pt", "b.pt")] == [*["a\n"] * 3, "b\n"]
    assert sorted((home / "ran").read_text().splitlines()) == ["a", "b", "b", "check a", "check b"]
    assert users_own(project) == before
    assert not worktrees_left(project) and not os.path.exists(".saage-landing")
    return was_killed


@pytest.mark.parametrize(("word", "count"), [("checkout-index", 1), ("_put", 2), ("rework", 4)])
def test_a_kill_repeats_nothing_and_loses_nothing(project, home, word, count):
    assert killed_fan_out(project, home, word, count)


def test_an_edit_to_a_half_landed_file_is_not_overwritten(project):
    project.flow("workflow: [{id: edit, type: command, worktree: true, run: echo step | tee a b}]")
    assert run_until_killed(project, "_put", 1)
    project.write("b", "user\n")
    assert project.resume(code=1).error["kind"] == "conflict"
    assert project.read("b") == "user\n"


def test_a_failed_step_resumes_with_its_files_and_the_users_mending(project, home):
    project.flow(TWO_STEPS.replace("LAST", "cat code out.bin mended && cat code out.bin > seen"))
    project.write(".gitignore", "*.bin\n")
    assert project.run(code=1).error["step"] == "job/test"
    assert not worktrees_left(project) and not os.path.exists("code")
    project.write("mended", "")
    project.resume()
    assert project.lines("seen") == ["build", "build"] and project.lines("code") == ["build"]
    assert (home / "ran").read_text() == "build\n"


def test_from_an_inner_step_of_one_that_landed(project, home):
    project.flow(TWO_STEPS.replace("LAST", "echo test >> code"))
    project.run()
    project.resume("--from", "test")
    assert project.lines("code") == ["build", "test", "test"]
    assert (home / "ran").read_text() == "build\n"


def test_a_command_is_adopted_in_its_worktree(project, home):
    last = "touch $HOME/begun; until [ -e $HOME/go ]; do sleep 0.01; done; echo test >> code"
    engine = project.flow(TWO_STEPS.replace("LAST", last)).spawn(*project.run_args())
    wait_until((home / "begun").exists)
    engine.kill()
    finish(engine)
    (home / "go").touch()
    project.resume()
    assert project.lines("code") == ["build", "test"]


def test_a_cancel_leaves_no_worktree(project, home):
    project.flow(TWO_STEPS.replace("LAST", "touch $HOME/begun; sleep 60"))
    make_dirty(project)
    before = users_own(project)
    engine = project.spawn(*project.run_args())
    wait_until((home / "begun").exists)
    project.saage("cancel", "r")
    assert finish(engine).json["status"] == "cancelled"
    assert not worktrees_left(project) and users_own(project) == before
    assert len(git("worktree", "list").splitlines()) == 1


def test_ctrl_c_keeps_the_worktree_for_the_resume(project, home):
    project.flow(
        TWO_STEPS.replace("LAST", "cp out.bin seen; mkdir $HOME/begun || exit 0; sleep 60")
    )
    project.write(".gitignore", "*.bin\n")
    engine = project.spawn(*project.run_args())
    wait_until((home / "begun").exists)
    engine.send_signal(signal.SIGINT)
    assert finish(engine).code == 130
    project.resume()
    assert project.lines("seen") == project.lines("code") == ["build"]
