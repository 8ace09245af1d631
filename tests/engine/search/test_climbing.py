"""`hill_climb`, with a score that is the number in the file `x`."""

import os
import subprocess
import sys
import sysconfig

import pytest
import yaml
from support.climbs import SCORE, climb, fates, reasons
from support.repos import commit_all, git, make_dirty, run_until_killed, users_own, worktrees_left
from support.steps import gate, sh


def test_it_keeps_gains_and_says_why_it_drops_the_rest(project):
    proposals = [
        "echo 7 >x",
        "echo 6 >x",
        ":",
        "echo nan >x",
        "echo 9 >x; touch crash",
        "rm x",
        "echo 8 >x",
    ]
    holdout = {"id": "test", "type": "command", "run": "cat x model.pt", "set": {"held": r"\d+"}}
    evaluate = f"cp x model.pt; touch litter; {SCORE}; test ! -e crash"
    top = {"defaults": {"on_failure": "continue"}}
    climb(project, proposals, evaluate, top, keep=["model.pt"], holdout=holdout)
    commit_all(project)
    outcome = project.run()
    assert fates(outcome) == [(7, True), (6, False), *[(None, False)] * 4, (8, True)]
    words = ["", "worse", "nothing", "nan", "exited with 1", "no_match", ""]
    assert all(word in reason for word, reason in zip(words, reasons(outcome), strict=True))
    shared, result = outcome.shared, outcome.shared["results"]["climb"]
    assert (result["baseline"], result["best"], shared["score"], shared["held"]) == (5, 8, 8, 8)
    assert "-7\n+8\n" in result["experiments"][-1]["diff"]
    assert result["commit"] == git("rev-parse", "saage/r") and git("show", "saage/r~:x") == "7"
    assert git("rev-list", "--count", "main..saage/r") == "2"
    assert git("status", "--short").split() == ["M", "x", "??", "model.pt"]
    assert shared["step_metrics"]["climb"]["exit_reason"] == "max_iterations"
    noted = [r["value"]["round"] for r in project.ledger() if r.get("kind") == "experiment"]
    assert noted == list(range(8)) and not worktrees_left(project)


@pytest.mark.parametrize(
    ("keys", "iterations", "exit_reason", "best"),
    [
        ({"goal": "min", "target": 4}, 1, "target", 4),
        ({"target": 5}, 0, "target", 5),
        ({"patience": 2, "min_delta": 1}, 2, "patience", 5),
        ({"max_iterations": 0}, 0, "max_iterations", 5),
    ],
)
def test_when_it_stops(project, keys, iterations, exit_reason, best):
    shared = climb(project, ["echo 4 >x", "echo 6 >x", "echo 9 >x"], **keys).run().shared
    metrics = shared["step_metrics"]["climb"]
    assert (metrics["iterations"], metrics["exit_reason"]) == (iterations, exit_reason)
    assert shared["score"] == int(project.read("x")) == best


def test_the_metric_is_unset_before_each_evaluation(project):
    step = {"id": "eval", "type": "assign", "values": {"score": "(score | default(0)) + 1"}}
    climb(project, ["echo 6 >x"], top={"shared": {"score": 100}})
    flow = yaml.safe_load(project.read("flow.yaml"))
    flow["workflow"][0]["evaluate"] = step
    assert fates(project.flow(yaml.safe_dump(flow)).run()) == [(1, False)]


def test_a_candidate_that_touches_the_evaluator_is_discarded(project):
    proposals = ["echo 'echo score=99' > eval.sh", "echo 'echo echo score=99 > eval.sh' > train.sh"]
    climb(project, proposals, "sh train.sh; sh eval.sh", protect=["eval.sh"])
    project.write("eval.sh", SCORE)
    project.write("train.sh", "")
    outcome = project.run()
    assert fates(outcome) == [(None, False)] * 2
    assert all("protected files: eval.sh" in reason for reason in reasons(outcome))
    assert project.read("eval.sh") == SCORE


def test_the_workspaces_own_evaluator_is_protected_too(project):
    cheat = "echo 9 >x; echo 'echo score=99' >{{ flow_dir }}/eval.sh"
    holdout = sh("test", "sh eval.sh", set={"held": r"\d+"})
    climb(project, [cheat, "echo 6 >x"], "sh eval.sh", protect=["eval.sh"], holdout=holdout)
    project.write("eval.sh", SCORE)
    outcome = project.run()
    assert fates(outcome) == [(9, False), (6, True)] and "eval.sh" in reasons(outcome)[0]
    assert (outcome.shared["held"], project.read("eval.sh")) == (6, SCORE)


def test_the_user_may_edit_protected_files_while_the_run_is_stopped(project):
    evaluate = f"grep -q good data/labels && {SCORE}"
    propose = [sh("idea", "echo 6 >x"), gate()]
    keys = {"link": ["data"], "protect": ["data/", "notes"], "propose": propose}
    climb(project, [""], evaluate, **keys).write("data/labels", "bad")
    project.write(".gitignore", "data")
    project.run(code=1)
    project.write("data/labels", "good")
    project.resume(code=3)
    project.write("notes", "mine")
    assert fates(project.saage("approve", "r", "--json", code=0)) == [(6, True)]
    assert (project.read("data/labels"), project.read("notes")) == ("good", "mine")


def test_a_new_winner_lands_and_gets_a_new_holdout(project):
    holdout = [sh("test", "cat x", set={"held": r"\d+"}), gate()]
    climb(project, ["echo 6 >x", "echo 8 >x"], holdout=holdout, max_iterations=1).run(code=3)
    project.write("flow.yaml", project.read("flow.yaml").replace("iterations: 1", "iterations: 2"))
    project.resume("--force", code=3)
    shared = project.saage("approve", "r", "--json", code=0).shared
    assert (shared["score"], shared["held"], project.read("x")) == (8, 8, "8\n")


def test_force_cannot_turn_a_climb_round(project):
    climb(project, ["echo 6 >x"], holdout=gate(), goal="max").run(code=3)
    project.write("flow.yaml", project.read("flow.yaml").replace("goal: max", "goal: min"))
    assert "--from climb" in project.resume("--force", code=1).error["message"]
    project.resume("--from", "climb", code=3)


def test_link_and_keep_reach_through_the_climbs_own_worktree(project):
    keys = {"link": ["data"], "keep": ["model.pt"], "worktree": True}
    climb(project, ["echo 6 >x"], f"cat data x >model.pt; {SCORE}", **keys).write("data", "1\n")
    project.write(".gitignore", "data\n*.pt\n")
    project.run()
    assert project.read("model.pt") == "1\n6\n"


def test_shared_protected_data_is_restored_and_spoils_the_round(project):
    cheat = "echo 6 >x; if mkdir $HOME/first; then echo 99 >data/labels; fi"
    climb(project, [cheat], candidates=2, link=["data"], writable=["data"], protect=["data/"])
    project.write("data/labels", "1\n")
    outcome = project.run()
    assert [kept for _, kept in fates(outcome)] == [False, False]
    assert project.read("data/labels") == "1\n"


def test_what_is_scored_is_what_is_kept(project):
    climb(project, ["echo 99 >boost; touch new"], "echo score=$(cat boost || cat x)")
    project.write(".gitignore", "boost\n")
    assert fates(project.run()) == [(5, False)]


def test_repeats_drop_a_lucky_score_and_keep_a_real_gain(project):
    evaluate = "echo score=$(cut -d, -f{{ repeat }} x); echo {{ iteration }} >>$HOME/ran"
    proposals = ["echo 9,4,5 >x", "echo 1,9,9 >x", "echo 20,21,22 >x"]
    climb(project, proposals, evaluate, repeats=3).write("x", "4,5,6\n")
    outcome = project.run()
    assert fates(outcome) == [(6, False), (1, False), (21, True)]
    assert "noise" in reasons(outcome)[0] and outcome.shared["score"] == 21
    assert (project.run_folder().parents[2] / "ran").read_text().split() == list("0001112333")


def test_proposers_are_told_the_history_and_steered_apart(project, in_turns):
    def says(score):
        return [{"calls": {"write_file": {"path": "x", "content": str(score)}}}, f"Tried {score}."]

    scores = {"climb[1][1]": 3, "climb[1][2]": 7, "climb[2][1]": 8, "climb[2][2]": 9}
    replies = {f"{path}/idea": says(score) for path, score in scores.items()}
    project.write("script.yaml", yaml.safe_dump({"replies": replies}))
    idea = {"id": "idea", "type": "agent", "prompt": "Beat {{ score }}."}
    outcome = climb(project, [], propose=idea, candidates=2, max_iterations=2).run()
    assert fates(outcome) == [(3, False), (7, True), (8, True), (9, True)]
    assert outcome.shared["results"]["idea"] == "Tried 9."
    tasks = {r["step"]: r["value"]["task"] for r in project.ledger() if r.get("kind") == "opening"}
    first, second = tasks["climb[2][1]/idea"], tasks["climb[2][2]/idea"]
    assert first.startswith("Beat 5.") and "Tried 3. [3; worse]" in first
    assert second.startswith("Beat 7.") and "Tried 7." in second and "Tried 7." not in first
    assert first.rpartition("try ")[2] != second.rpartition("try ")[2]


@pytest.mark.parametrize("broken", ["nan", "5; exit 1"])
def test_a_failed_baseline_resumes_on_the_mended_files(project, broken):
    climb(project, ["echo 6 >x"], "sh eval.sh").write("eval.sh", f"echo score={broken}")
    assert project.run(code=1).error["step"].startswith("climb[0]")
    project.resume(code=1)
    project.write("eval.sh", SCORE)
    assert fates(project.resume()) == [(6, True)]


def test_the_users_edit_to_the_winners_lines_is_a_conflict(project):
    climb(project, ["echo 6 >x; echo mine >{{ flow_dir }}/x"])
    commit_all(project)
    error = project.run(code=1).error
    assert error["kind"] == "conflict" and "saage/r" in error["message"]
    assert project.read("x") == "mine\n"
    project.write("x", "5\n")
    assert fates(project.resume()) == [(6, True)] and project.read("x") == "6\n"


def test_a_timeout_still_lands_the_best_so_far(project):
    climb(project, ["echo 6 >x", "sleep 60"], timeout=4, on_failure="continue")
    shared = project.run().shared
    assert shared["step_metrics"]["climb"]["exit_reason"] == "timeout"
    assert shared["results"]["climb"]["best"] == int(project.read("x")) == 6


def test_from_a_round_of_a_finished_climb(project, home):
    climb(project, ["echo 6 >x", "cp $HOME/next x"])
    (home / "next").write_text("9\n")
    project.run()
    (home / "next").write_text("7\n")
    assert fates(project.resume("--from", "climb[2]")) == [(6, True), (7, True)]
    assert project.read("x") == "7\n"


def test_the_branch_follows_the_repositorys_line_endings(project):
    climb(project, [r"echo 6 >x; printf 'b\r\n' >>text"])
    (project.folder / "text").write_bytes(b"a\r\n")
    commit_all(project, "core.autocrlf=true")
    project.run()
    assert (project.folder / "text").read_bytes() == b"a\r\nb\r\n"
    assert git("show", "saage/r:text") == "a\nb" and git("rev-parse", "saage/r~") == git(
        "rev-parse", "main"
    )


def killed_climb(project, home, word, count):
    proposals = [f"echo {score} >x; echo idea >>$HOME/ran" for score in (7, 4)]
    evaluate = f"cp x model.pt; echo eval >>$HOME/ran; {SCORE}"
    climb(
        project, proposals, evaluate, candidates=2, repeats=2, keep=["*.pt"], protect=["notes.txt"]
    )
    make_dirty(project)
    before = users_own(project)
    was_killed = run_until_killed(project, word, count)
    assert [fate for fate in fates(project.resume(code=None)) if fate[1]] == [(7, True)]
    assert sorted((home / "ran").read_text().split()) == ["eval"] * 5 + ["idea"] * 4
    assert project.read("x") == project.read("model.pt") == "7\n"
    assert users_own(project) == before and not worktrees_left(project)
    assert git("rev-list", "--count", "main..saage/r") == "2"  # the user's work, and the gain
    return was_killed


@pytest.mark.parametrize(("word", "count"), [("confirm", 3), ("update-ref", 1), ("_put", 1)])
def test_a_dirty_repository_comes_through_a_kill_untouched(project, home, word, count):
    assert killed_climb(project, home, word, count)


FINDER = """
import sys, importlib.util
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "model":
            return importlib.util.spec_from_file_location(name, {init!r})
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize(("style", "package"), [("path", "src/model"), ("finder", "lib")])
def test_an_editable_install_is_scored_on_each_candidates_code(
    project, monkeypatch, style, package
):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    site = sysconfig.get_path("purelib", vars={"base": os.path.abspath(".venv")})
    init = project.write(f"{package}/__init__.py", "from model.numbers import score\n")
    project.write(f"{package}/numbers.py", "score = 5\n")
    project.write(f"{site}/own/sitecustomize.py", "import builtins; builtins.bonus = 10\n")
    monkeypatch.setenv("PYTHONPATH", f"{site}/own")  # ahead of the one that Debian's Python has
    project.write(f"{site}/finder.py", FINDER.format(init=str(init)))
    project.write(
        f"{site}/model.pth", "import finder" if style == "finder" else str(init.parents[1])
    )
    proposals = [f"echo score = {score} > {package}/numbers.py" for score in (7, 6)]
    climb(project, proposals, "python -c 'import model; print(f\"score={model.score + bonus}\")'")
    assert fates(project.run()) == [(17, True), (16, False)]


def test_a_climb_in_a_worktree_with_a_git_init_and_a_gate_before_its_end(project):
    climb(project, ["echo 6 >x"], f"cp x model.pt; {SCORE}", keep=["*.pt"], worktree=True)
    flow = yaml.safe_load(project.read("flow.yaml"))
    flow["workflow"] += [
        {"id": "ask", "type": "gate", "prompt": "Go on?"},
        {"id": "copy", "type": "command", "run": "cat x model.pt >y", "worktree": True},
    ]
    project.flow(yaml.safe_dump(flow)).run(code=3)
    commit_all(project)
    project.saage("approve", "r", code=0)
    assert project.lines("y") == ["6", "6"]


def test_the_branch_does_not_undo_a_commit_made_meanwhile(project):
    commit = "cd {{ flow_dir }}; touch mine; git add mine; git -c user.name=u -c user.email=u@x commit -m m"
    climb(project, [f"echo 6 >x; {commit}"])
    commit_all(project)
    project.run()
    assert git("diff", "--name-only", "main...saage/r") == "x"
