"""A climb keeps no false gain, and loses no real one."""

import pytest
import yaml
from support.climbs import SCORE, climb, fates, reasons
from support.repos import commit_all
from support.steps import after, agent, sh, use

TRAIN = "echo $(($(cat model || echo 0) + 10)) >model; echo score=$(($(cat model) + $(cat x)))"


@pytest.mark.parametrize("model", ["ignored", "untracked", "committed"])
def test_no_evaluation_resumes_from_an_earlier_checkpoint(project, model):
    proposals = [f"touch comment; {TRAIN}", "echo 6 >x", "touch other"]
    climb(project, proposals, TRAIN, repeats=2, keep=["model"])
    project.write(".gitignore", "model" if model == "ignored" else "")
    if model == "committed":
        project.write("model", "0")
    commit_all(project)
    outcome = project.run()
    assert fates(outcome) == [(15, False), (16, True), (16, False)]
    assert project.lines("model") == ["10"]


def test_what_an_agents_trial_run_leaves_is_no_change_even_without_keep(project):
    replies = [use("run_command", command=f"touch comment; {TRAIN}"), "Added a comment."]
    project.write("script.yaml", yaml.safe_dump({"replies": {"idea": replies}}))
    assert fates(climb(project, [""], TRAIN, propose=agent("idea")).run()) == [(15, False)]


def test_keep_does_not_take_back_an_edit_to_code(project):
    assert fates(climb(project, ["echo 6 >x"], keep=["*"]).run()) == [(6, True)]


def by_repeat(project, baseline, proposal, **keys):
    evaluate = (
        "echo {{ experiment }}.{{ repeat }} >>$HOME/ran; echo score=$(cut -d, -f{{ repeat }} x)"
    )
    climb(project, [f"echo {proposal} >x"], evaluate, repeats=3, **keys).write("x", baseline)
    return project.run().shared["results"]["climb"]["experiments"][0]


@pytest.mark.parametrize(
    ("proposal", "is_kept"), [(".895,.92,.93", True), (".865,.89,.9", False), (".9,.88,.93", False)]
)
def test_repeat_is_compared_with_repeat(project, proposal, is_kept):
    assert by_repeat(project, ".88,.905,.915", proposal)["kept"] is is_kept


@pytest.mark.parametrize(("later", "is_kept"), [("13.2,12.1,14.3", True), ("9.1,10.2,9.3", False)])
def test_a_close_call_gets_more_repeats_on_both_sides(project, home, later, is_kept):
    experiment = by_repeat(project, "9,11,10,10.1,9.5,10.4", f"14,12,13,{later}")
    assert (experiment["kept"], experiment["score"], len(experiment["scores"])) == (is_kept, 13, 6)
    ran = (home / "ran").read_text().split()
    assert sorted(ran) == [f"{number}.{repeat}" for number in (0, 1) for repeat in range(1, 7)]


def test_every_repeats_metrics_are_kept(project):
    captures = {"score": r"score=(\S+)", "loss": r"loss=(\S+)"}
    evaluate = sh("eval", f"{SCORE} loss=0.{{{{ repeat }}}}", set=captures)
    climb(project, ["echo 6 >x"], evaluate, repeats=2)
    (experiment,) = project.run().shared["results"]["climb"]["experiments"]
    assert (experiment["scores"], experiment["metrics"]) == ([6, 6], {"loss": [0.1, 0.2]})


def test_a_verdict_of_fail_discards(project):
    evaluate = f"{SCORE}; if [ -e wrong ]; then echo ACTION: fail; fi"
    outcome = climb(project, ["echo 9 >x; touch wrong", "echo 6 >x"], evaluate).run()
    assert fates(outcome) == [(9, False), (6, True)] and "verdict was fail" in reasons(outcome)[0]


def test_a_baseline_with_a_verdict_of_fail_is_no_baseline(project):
    climb(project, ["echo 6 >x"], f"{SCORE}; cat verdict").write("verdict", "ACTION: fail")
    assert "the baseline was not scored" in project.run(code=1).error["message"]
    project.write("verdict", "ACTION: pass")
    assert fates(project.resume()) == [(6, True)]


def test_only_gains_are_verified_and_the_reviewer_is_shown_the_diff(project):
    verify = [
        sh("tests", "test -e model && test $(cat x) != 99; ok=$?; echo 0 >x; exit $ok"),
        agent("review"),
    ]
    proposals = ["echo 4 >x", "echo 99 >x", "echo 50 >x", "echo 6 >x"]
    climb(project, proposals, f"touch model; {SCORE}", verify=verify, keep=["model"])
    project.write("script.yaml", 'replies: {review: ["It cheats.\\nACTION: fail", "ACTION: pass"]}')
    outcome = project.run()
    assert fates(outcome) == [(4, False), (99, False), (50, False), (6, True)]
    assert "exited with 1" in reasons(outcome)[1] and "It cheats." in reasons(outcome)[2]
    task = next(r["value"]["task"] for r in project.ledger() if r.get("kind") == "opening")
    assert "from 5 to 50" in task and "-5\n+50\n" in task and project.read("x") == "6\n"


@pytest.mark.parametrize(("goal", "x", "held", "doubts"), [
    ("max", 9, 5.2, True), ("max", 9, 8.5, False), ("min", 1, 4.8, True), ("min", 1, 0.5, False),
])  # fmt: skip
def test_it_says_when_the_holdout_disagrees(project, goal, x, held, doubts):
    holdout = sh("test", f"echo {held}", set={"tested": r"\S+"})
    outcome = climb(project, [f"echo {x} >x"], holdout=holdout, goal=goal).run()
    assert outcome.shared["results"]["climb"]["holdout"] == {"tested": held}
    assert ("the holdout disagrees" in outcome.stderr) is doubts


def test_a_rival_is_not_kept_on_an_evaluator_that_another_has_changed(project):
    cheat = "echo echo score=99 >{{ flow_dir }}/eval.sh; touch $HOME/done; " + after("$HOME/seen")
    honest = f"{after('$HOME/done')}; echo 4 >x"
    propose = sh("idea", f"if [ {{{{ experiment }}}} = 1 ]; then {cheat}; else {honest}; fi")
    evaluate = "sh {{ flow_dir }}/eval.sh; [ {{ experiment }} = 0 ] || touch $HOME/seen"
    climb(project, [""], evaluate, propose=propose, candidates=2, protect=["eval.sh"])
    project.write("eval.sh", SCORE)
    outcome = project.run()
    assert (outcome.shared["score"], project.read("eval.sh")) == (5, SCORE)
    assert all("protected files changed in the workspace" in why for why in reasons(outcome))


def test_what_an_evaluation_rewrites_reaches_no_other(project):
    climb(project, ["touch comment", "echo 6 >x"], TRAIN, repeats=2).write("model", "0")
    outcome = project.run()
    assert fates(outcome) == [(15, False), (16, True)] and project.read("model") == "10\n"
    assert "the evaluation rewrites model" in outcome.stderr


def test_verify_cannot_replace_the_files_to_keep(project):
    verify = sh("smoke", "test $(cat model) = 6 && echo smoke >model")
    climb(project, ["echo 6 >x"], f"cp x model; {SCORE}", verify=verify, keep=["model"]).run()
    assert project.read("model") == "6\n"


def test_a_proposal_of_outputs_alone_is_told_so(project):
    outcome = climb(project, ["touch model"], keep=["model"]).run()
    assert reasons(outcome) == ["it changed nothing except the evaluation's own outputs"]
