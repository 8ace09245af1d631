"""`saage fork` and `saage compare`. tests/crash/test_files.py checks a fork's files at random."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.project import finish, wait_until
from support.repos import commit_all, git, run_until_killed
from support.trees import tree

import saage

PAID = {"input_tokens": 100, "output_tokens": 10, "cost_usd": 1}


def flow(project, *steps, replies=None, **keys):
    written = {"snapshots": True, "workflow": steps, **keys}
    project.flow(json.dumps(written), replies and json.dumps({"replies": replies}))


def command(id_, run, **keys):
    return {"id": id_, "type": "command", "run": run, **keys}


def appending(text, path="log"):
    return {"calls": [{"append_file": {"path": path, "content": f"{text}\n"}}], "usage": PAID}


def fork(project, place, *args, first="r", run_id="f", code=0):
    return project.saage("fork", first, place, "--run-id", run_id, "--json", *args, code=code)


def lines(result, name="log"):
    return Path(result.shared["workspace"], name).read_text().split()


def follow(project, refusal, start):
    """Do what a message advises."""
    advice = refusal.stderr[refusal.stderr.rindex(start) :].splitlines()[0]
    return project.saage(*advice.replace("'", "").split()[1:], code=0)


def until(path):
    return f"until [ -e {path} ]; do sleep 0.01; done"


def test_a_fork_takes_knobs_and_an_edited_flow_and_neither_run_needs_the_other(project, tmp_path):
    first = command("a", f"echo a >> log; echo ran >> {tmp_path}/count; seq 2000")
    here = command("here", "seq 2000; pwd", set={"folder": "(/.+)"})
    is_here = "test {{ results.here.stdout | lines | last }} = {{ folder }}"
    second = command("b", is_here + " && echo {{ word }} >> {{ folder }}/log")
    keys = {
        "shared": {"word": "one"},
        "outputs": {"size": "results.a.stdout | length", "w": "word"},
    }
    flow(project, first, here, second, **keys)
    original = project.run().json
    flow(project, first, here, second, command("c", "echo c >> log"), **keys)
    before = tree(project.folder), tree(project.run_folder())
    forked = fork(project, "b", "--set", "word=two")
    assert lines(forked) == ["a", "two", "c"]
    assert (tree(project.folder), tree(project.run_folder())) == before
    shown = project.saage("compare", "r", "f", code=0).stdout
    assert "-one\n+two\n+c\n" in shown
    assert ["output", "w", "one", "two"] in [line.split() for line in shown.splitlines()]
    compared = project.saage("compare", "r", "f", "--json", "--stat", code=0).json
    assert compared["files"] == {"log": "changed"}
    assert (compared["runs"][1]["forked_at"], "1 file changed" in compared["patch"]) == ("b", True)
    shutil.rmtree(project.run_folder())
    again = fork(project, "c", first="f", run_id="g")
    shutil.rmtree(project.run_folder("f"))
    assert lines(again) == ["a", "two", "c"]
    assert git("status", "--short", cwd=again.shared["workspace"]) == "M log"
    redone = saage.resume_run("g", from_step="b")
    assert lines(again) == ["a", "two", "c"]
    assert redone.outputs == {"size": original["outputs"]["size"], "w": "two"}
    assert (tmp_path / "count").read_text() == "ran\n"


def test_a_fork_at_a_turn_keeps_earlier_turns_and_pays_only_for_its_own(project):
    agent = {"id": "work", "type": "agent", "prompt": "Work.", "protect": ["tests"]}
    loop = {"id": "fix", "type": "counting_loop", "max_iterations": 2, "body": [agent]}
    said = [appending(1), "done", appending(2), appending(3), "done"]
    flow(project, loop, replies={"work": said}, budget={"usd": 3.5})
    project.write("tests/a", "x")
    project.run()
    other = project.write("other.yaml", json.dumps({"replies": {"work": [appending("x"), "over"]}}))
    forked = fork(project, "fix[2]/work/turn[2]", "--script", other, "--budget", "usd=1.5")
    assert lines(forked) == ["1", "2", "x"]
    assert forked.json["usage"]["cost_usd"] == 1
    assert lines(fork(project, "fix[2]", "--script", other, run_id="g")) == ["1", "x"]
    fork(project, "fix[2]/work/turn[3]", first="f", run_id="h")
    sides = saage.compare_runs("f", "h").runs
    assert [(s.inherited.cost_usd, s.result.usage.cost_usd) for s in sides] == [(2, 1), (3, 0)]
    for view in ("report", "logs"):
        assert "fix[2]/work" in project.saage(view, "h", code=0).stdout


def test_large_values_that_name_the_workspace_stay_whole(project):
    grow = {
        "id": "grow",
        "type": "assign",
        "values": {"text": "text ~ ' ' ~ workspace ~ ' %s'" % ("x" * 3000)},
    }
    loop = {"id": "loop", "type": "counting_loop", "max_iterations": 4, "body": [grow]}
    flow(project, loop, shared={"text": "y" * 5000})
    first, forked = project.run().shared, fork(project, "loop[4]").shared
    assert any("edit" in json.dumps(r.get("changes")) for r in project.ledger("f")[:12])
    assert forked["text"] == first["text"].replace(first["workspace"], forked["workspace"])


def test_apply_of_a_fork_advises_undoing_the_first_run(project):
    steps = command("a", "echo a >> log; echo a > a"), command("b", "echo {{ word }} >> log")
    flow(project, *steps, shared={"word": "one"})
    project.write("log", "mine\n")
    project.run()
    forked = fork(project, "b", "--set", "word=two")
    assert "saage apply f" in forked.stderr
    follow(project, project.saage("apply", "f", code=2), "saage undo")
    assert "-one\n+two\n" in saage.compare_runs("r", "f").patch
    assert saage.apply_run("f").notes == []
    assert tree(project.folder) == tree(forked.shared["workspace"])


def test_apply_says_when_the_first_runs_changes_are_there_too(project):
    flow(
        project,
        command("a", "echo a >> log"),
        command("b", "touch {{ word }}"),
        shared={"word": "one"},
    )
    project.run()
    forked = fork(project, "b", "--set", "word=two")
    for advice in saage.apply_run("f").notes[0].partition(": ")[2].split("; "):
        project.saage(*advice.split()[1:], code=0)
    assert tree(project.folder) == tree(forked.shared["workspace"])


def test_a_fork_of_a_failed_run_applies_over_what_they_share(project):
    flow(project, command("a", "echo a >> log"), command("b", "exit 1"))
    project.run(code=1)
    flow(project, command("a", "echo a >> log"), command("b", "echo b >> log"))
    fork(project, "b")
    assert saage.apply_run("f").files == ["log"]
    assert project.lines("log") == ["a", "b"]


def test_a_fork_has_the_commit_and_the_ignored_files_of_its_time(project):
    commit = "git add -A; git -c user.name=t -c user.email=t@example.com commit -qm"
    look = "git log --format=%s; ls out; git status --short"
    flow(
        project,
        command("a", f"mkdir out; echo a | tee a out/a out/both; {commit} a"),
        command("b", f"{look}; echo b | tee -a b out/b out/both > /dev/null; {commit} b"),
    )
    project.write(".gitignore", "out/\n.env\n")
    project.write(".env", "TOKEN=sk-abcdefghijklmnopqrstuvwx\n")
    commit_all(project)
    seen = project.run().shared["results"]["b"]["stdout"]
    before = tree(project.folder, skipped=())
    forked = fork(project, "b")
    assert forked.shared["results"]["b"]["stdout"] == seen
    assert "unreadable: out/both" in forked.stderr
    assert lines(forked, ".env") == project.lines(".env")
    assert tree(project.folder, skipped=()) == before
    assert fork(project, "b", first="f", run_id="g").shared["results"]["b"]["stdout"] == seen


def test_a_fork_commits_only_what_came_after_the_commit_that_it_took_over(project):
    def save(id_):
        return {"id": id_, "type": "commit", "message": id_}

    edits = command("a", "echo a > file"), command("b", "echo {{ word }} > file")
    flow(project, edits[0], save("one"), edits[1], save("two"), shared={"word": "b"})
    project.write("file", "start\n")
    commit_all(project)
    project.write("mine", "untracked\n")
    project.run()
    for place in ("one", "b"):
        for file in project.folder.glob(".git/objects/??/*") if place == "b" else ():
            file.touch()  # as git does to an object that a fork makes again
        own = fork(project, place, "--set", "word=c", run_id=place).shared["workspace"]
        assert git("log", "-2", "--format=%s", cwd=own).split() == ["two", "one"]
        assert [git("show", f"{at}:file", cwd=own) for at in ("HEAD^", "HEAD")] == ["a", "c"]
        assert git("status", "--short", cwd=own) == "?? mine"


def test_a_venv_that_a_worktree_run_made_is_the_forks_own(project):
    script = 'echo "#!$PWD/.venv/bin/python\nimport sys; print(sys.prefix)" > .venv/bin/tool'
    make = f"{sys.executable} -m venv --without-pip .venv\n{script}\nchmod +x .venv/bin/tool"
    flow(
        project,
        command("a", make),
        {"id": "g", "type": "gate", "prompt": "?"},
        command("b", "tool"),
    )
    project.run("--worktree", code=3)
    fork(project, "g", code=3)
    shutil.rmtree(project.run_folder())
    shared = saage.answer_gate("f", True).shared
    assert shared["results"]["b"]["stdout"].strip() == f"{shared['workspace']}/.venv"


def test_compare_masks_secrets(project):
    flow(project, command("a", "echo API_TOKEN=sk-$$-abcdefghijklmnopqrstuvwx > .env"))
    project.run("--worktree")
    fork(project, "a")
    compared = saage.compare_runs("r", "f")
    assert "API_TOKEN" in compared.patch
    assert "abcdefghijkl" not in compared.patch


def test_a_live_runs_branch_that_was_under_way_is_done_once_in_the_fork(project, tmp_path):
    slow = command("slow", f"echo slow >> log; touch {tmp_path}/began; {until(tmp_path / 'go')}")
    steps = [
        {"id": "ask", "type": "gate", "prompt": "?"},
        command("late", f"touch {tmp_path}/late", needs=["ask"]),
    ]
    flow(project, {"id": "both", "type": "parallel", "body": [slow, *steps]})
    first = project.spawn(*project.run_args())
    try:
        wait_until((tmp_path / "began").exists)
        saage.answer_gate("r", True)
        wait_until((tmp_path / "late").exists)
        forked = saage.fork_run("r", "late", on_open=lambda _: (tmp_path / "go").touch())
    finally:
        (tmp_path / "go").touch()
    assert finish(first).code == 0
    assert (forked.status, lines(forked), project.lines("log")) == ("completed", ["slow"], ["slow"])
    assert "both/slow" in forked.warnings[0]


def test_changes_that_cannot_be_told_apart_are_refused_with_a_place_that_works(project):
    steps = [
        command("slow", f"echo slow >> log; {until('late')}"),
        command("quick", f"{until('log')}; touch quick"),
        command("late", "touch late", needs=["quick"]),
    ]
    flow(project, {"id": "both", "type": "parallel", "body": steps})
    project.run()
    follow(project, fork(project, "late", code=2), "saage fork")
    assert len(saage.list_runs()) == 2


def test_a_fan_out_of_worktrees_forks_at_an_item_but_not_inside_one(project):
    body = [command("make", "echo {{ item }} > {{ item }}")]
    each = {"id": "each", "type": "for_each", "over": ["x", "y", "z"], "body": body}
    flow(project, {**each, "worktree": True, "max_concurrency": 2})
    project.run()
    assert "saage fork r 'each[2]'" in fork(project, "each[2]/make", code=2).stderr
    assert tree(fork(project, "each[2]").shared["workspace"]) == tree(project.folder)


def test_a_run_without_snapshots_forks_only_where_its_files_are_known(project):
    review = {"id": "review", "type": "agent", "prompt": "Look.", "tools": ["read_file"]}
    steps = command("a", "echo a >> log"), review
    flow(project, *steps, replies={"review": ["fine"]}, snapshots=None)
    project.run()
    assert lines(fork(project, "review")) == ["a"]
    assert "no snapshots" in saage.compare_runs("r", "f").notes[0]
    follow(project, fork(project, "a", run_id="g", code=2), "saage resume")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nope"], "no step 'nope'"),
        (["b/turn[3]"], "never reached b/turn[3]"),
        (["b", "--set", "nope=1"], "never mentions"),
        (["b", "--set", "n=2"], "Fork at a"),
        (["b", "--run-id", "r"], "already exists"),
    ],
)
def test_a_refusal_leaves_no_run_behind(project, args, message):
    flow(project, command("a", "echo 1", set={"n": "(1)"}), command("b", "echo {{ n }}"))
    project.run()
    before = tree(project.run_folder().parent)
    assert message in project.saage("fork", "r", *args, code=2).stderr
    assert tree(project.run_folder().parent) == before


def test_a_fork_that_is_killed_as_it_is_made_is_no_run_and_then_a_whole_one(project):
    steps = command("a", "echo a >> log"), command("b", "echo {{ word }} >> log")
    flow(project, *steps, shared={"word": "one"})
    project.run()
    args = ("fork", "r", "b", "--run-id", "f", "--set", "word=two")
    assert run_until_killed(project, '"opened"', 1, *args)
    assert len(saage.list_runs()) == 1
    assert run_until_killed(project, '"intent"', 1, *args)
    assert lines(saage.resume_run("f")) == ["a", "two"]


def test_a_fork_from_before_the_first_commit_makes_that_commit_itself(project):
    save = {"id": "b", "type": "commit", "message": "{{ word }}"}
    flow(project, command("a", "echo {{ word }} > file"), save, shared={"word": "one"})
    git("init", "-q")
    project.run()
    own = fork(project, "a", "--set", "word=two").shared["workspace"]
    assert git("log", "--format=%s", cwd=own) == "two"


def test_a_fork_of_a_sparse_checkout_shows_no_deletions(project):
    flow(project, command("a", "echo a > file"), {"id": "b", "type": "commit", "message": "b"})
    project.write("absent/file", "x")
    commit_all(project)
    git("sparse-checkout", "set", "--cone", "other")
    project.run()
    assert git("status", "--short", cwd=fork(project, "a").shared["workspace"]) == ""


def test_prune_removes_what_a_killed_fork_left(project):
    flow(project, command("a", "mkdir d; touch d/file; chmod 555 d"), command("b", "true"))
    project.run()
    assert run_until_killed(project, '"opened"', 1, "fork", "r", "b", "--run-id", "f")
    assert saage.prune_runs(3600) == []
    assert saage.prune_runs(0, dry_run=True) == saage.prune_runs(0) == ["r", "f"]
    assert not any(project.run_folder().parent.iterdir())


def test_prune_removes_a_copy_with_a_read_only_folder(project):
    flow(project, command("a", "mkdir d; touch d/file; chmod 555 d"))
    project.run("--worktree")
    assert saage.prune_runs(0, force=True) == ["r"]
    assert not project.run_folder().exists()
