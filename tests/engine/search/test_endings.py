"""A climb lands its best, however it ends or is rewound."""

import pytest
from support.climbs import SCORE, climb, fates
from support.marks import slow
from support.project import finish
from support.repos import commit_all, git, worktrees_left
from support.steps import gate, sh

HOLDOUT = sh("test", "cat model*", set={"held": r"\d+"})
KEEPING = {"evaluate": f"cp x model$(cat x); {SCORE}", "keep": ["model*"], "holdout": HOLDOUT}


def edit(project, old, new):
    project.write("flow.yaml", project.read("flow.yaml").replace(old, new))


@slow
def test_duration_is_a_normal_end_and_lifts_the_default_cap(project):
    climb(project, ["echo 6 >x", *[":"] * 10, "sleep 60"], duration=8, **KEEPING)
    edit(project, "max_iterations: 12", "max_iterations: null")
    shared = project.run().shared
    assert shared["step_metrics"]["climb"]["exit_reason"] == "duration"
    assert (shared["held"], project.read("x")) == (6, "6\n") and not worktrees_left(project)
    assert len(shared["results"]["climb"]["experiments"]) <= 11


@slow
def test_a_resume_after_a_conflict_does_not_begin_another_night(project):
    climb(project, ["echo 6 >x; echo mine >{{ flow_dir }}/x", "sleep 60", "echo 9 >x"], duration=8)
    assert project.run(code=1).error["kind"] == "conflict"
    project.write("x", "5\n")
    assert fates(project.resume()) == [(6, True)]


def test_a_lower_cap_lands_the_best_of_all_rounds(project):
    propose = [sh("idea", "echo $((5 + {{ iteration }})) >x"), gate(when="iteration == 4")]
    climb(project, [], propose=propose, max_iterations=9, **KEEPING).run(code=3)
    edit(project, "max_iterations: 9", "max_iterations: 1")
    outcome = project.resume("--force")
    assert fates(outcome) == [(6, True), (7, True), (8, True)] and outcome.shared["held"] == 8
    assert project.read("x") == project.read("model8") == "8\n"


def test_from_a_round_takes_back_its_gain_its_commit_and_its_checkpoint(project, home):
    climb(project, ["echo 6 >x", "cp $HOME/next x"], **KEEPING)
    commit_all(project)
    (home / "next").write_text("99\n")
    assert project.run().shared["held"] == 99
    (home / "next").write_text("0\n")
    shared = project.resume("--from", "climb[2]").shared
    assert (shared["score"], shared["held"], project.read("x")) == (6, 6, "6\n")
    assert [path.name for path in project.folder.glob("model*")] == ["model6"]
    assert git("rev-parse", "saage/r") == shared["results"]["climb"]["commit"]
    assert git("show", "saage/r:x") == "6"
    assert [path.read_text() for path in project.run_folder().glob("replaced/*/model99")] == [
        "99\n"
    ]


def test_from_one_of_several_candidates_redoes_all_that_began_later(project, home, in_turns):
    propose = sh(
        "idea", "echo {{ experiment }} >>$HOME/ran; cut -d, -f{{ experiment }} $HOME/next >x"
    )
    climb(project, [], propose=propose, candidates=2, max_iterations=2, repeats=2, **KEEPING)
    (home / "next").write_text("7,99,6,98")
    project.run()
    (home / "next").write_text("7,3,6,8")
    outcome = project.resume("--from", "climb[1][2]")
    assert fates(outcome) == [(7, True), (3, False), (6, False), (8, True)]
    assert (home / "ran").read_text().split() == list("1234234") and outcome.shared["held"] == 8


def test_from_leaves_the_users_own_commit_on_the_branch(project):
    climb(project, ["echo 6 >x"])
    commit_all(project)
    project.run()
    mine = git("commit-tree", "-p", "saage/r", "-m", "mine", "saage/r^{tree}")
    git("branch", "-f", "saage/r", mine)
    project.resume("--from", "climb[1]")
    git("merge-base", "--is-ancestor", mine, "saage/r")
    assert git("show", "saage/r:x") == "6"


def test_a_score_that_beats_the_best_counts_though_its_merge_was_cut_short(project, in_turns):
    evaluate = [
        sh("eval", "cat ? | sort -n | tail -n 1", set={"score": r"\d+"}),
        sh("count", "ls -d ? | wc -l", set={"files": r"\d+"}),
        gate(when="files == 3"),
    ]
    propose = sh("idea", "echo $((10 * {{ experiment }})) >{{ experiment }}")
    climb(project, [""], evaluate, propose=propose, candidates=2).run(code=3)
    assert fates(project.saage("finish", "r", "--json", code=0)) == [(10, True), (20, True)]
    assert project.read("2") == "20\n"


@pytest.mark.parametrize(("step", "score"), [("idea", 17), ("eval", 16)])
def test_from_inside_an_experiment_starts_from_clean_files(project, home, step, score):
    train = (
        "echo $(($(cat model || echo 0) + 10)) >model; echo score=$(($(cat model x | paste -sd+)))"
    )
    climb(project, ["echo $(($(cat x) + $(cat $HOME/gain))) >x"], train, keep=["model"])
    (home / "gain").write_text("1")
    project.write("flow.yaml", project.read("flow.yaml") + "- {id: ask, type: gate, prompt: Go?}\n")
    project.run(code=3)
    (home / "gain").write_text("2")
    project.resume("--from", f"climb[1]/{step}", code=3)
    assert fates(project.saage("approve", "r", "--json", code=0)) == [(score, True)]


def test_files_that_a_resume_protects_stay_where_they_are(project):
    evaluate = [
        sh("eval", SCORE, set={"score": r"\d+"}),
        sh("stop", "kill -9 $(cat $HOME/pid)", when="experiment == 2"),
    ]
    proposals = ["echo 6 >x; echo 2 >a.csv", "echo 7 >x", "echo 8 >x", "echo 9 >x; rm a.csv"]
    climb(project, proposals, evaluate, protect=["*.txt"]).write("a.csv", "1\n")
    project.write("mine.csv", "mine")
    engine = project.spawn(*project.run_args())
    (project.run_folder().parents[2] / "pid").write_text(str(engine.pid))
    assert finish(engine).code == -9
    edit(project, "'*.txt'", "'*.csv'")
    assert [kept for _, kept in fates(project.resume("--force"))] == [True, True, True, False]
    assert (project.read("a.csv"), project.read("mine.csv")) == ("2\n", "mine")
