"""How a climb chooses its experiments. The score is a function of the files named a to z."""

import random

import pytest
import yaml
from support.climbs import climb, fates, reasons
from support.repos import commit_all, git, worktrees_left
from support.steps import after, agent, sh, use

from saage.engine.search.policy import Experiment, Policy, Rules
from saage.engine.search.trial import Trial


def search(project, proposals, score, wait="", candidates=1, **keys):
    """Experiment n runs the n-th of `proposals`. In `score`, a is 1 if the file a is there."""
    cases = "".join(f"{number}) {run};; " for number, run in enumerate(proposals, 1))
    propose = sh("idea", "echo idea >>$HOME/ran; case {{ experiment }} in " + cases + "esac")
    evaluate = (
        'echo "eval" $(ls -d ? | tr -d "x\\n") >>$HOME/ran; '
        "a=0; b=0; c=0; d=0; for f in ?; do export $f=1; done; "
        f"{wait or ':'}; echo score=$(({score}))"
    )
    bounds = {"candidates": candidates, "max_iterations": len(proposals) // candidates}
    return climb(project, [], evaluate, propose=propose, **bounds | keys)


def ran(home, what):
    lines = (home / "ran").read_text().splitlines()
    return [line.removeprefix(what).strip() for line in lines if line.startswith(what)]


def experiments(outcome, key):
    return [each[key] for each in outcome.shared["results"]["climb"]["experiments"]]


def test_a_slow_experiment_holds_up_no_other(project):
    proposals = [f"{after('$HOME/last')}; touch a", "touch b", "touch c", "touch d $HOME/last"]
    outcome = search(project, proposals, "b", candidates=2).run()
    assert experiments(outcome, "path") == [f"climb[{r}][{c}]" for r in (1, 2) for c in (1, 2)]
    assert experiments(outcome, "parents") == [[0], [0], [2], [2]]
    assert experiments(outcome, "kept") == [False, True, False, False]


def test_a_gain_that_lost_a_race_is_merged_and_scored_again(project, home, in_turns):
    search(project, ["touch a", "touch b", "touch c"], "a + 2 * b - c", candidates=3)
    commit_all(project)
    outcome = project.run()
    assert fates(outcome) == [(1, True), (3, True), (-1, False)]
    assert experiments(outcome, "parents") == [[0], [1], [0]]
    assert ran(home, "eval") == ["", "a", "b", "ab", "c"] and len(ran(home, "idea")) == 3
    assert git("diff", "--name-only", "saage/r~", "saage/r") == "b"
    assert git("status", "--short").split() == ["??", "a", "??", "b"] and not worktrees_left(
        project
    )


@pytest.mark.parametrize(
    ("score", "best", "files"),
    [("a + 5*b - 9*a*b", 5, "b"), ("a + 5*b - 3*a*b", 5, "b"), ("5*a + b - 9*a*b", 5, "a")],
)
def test_gains_that_spoil_each_other_leave_the_better_one(project, in_turns, score, best, files):
    outcome = search(project, ["touch a", "touch b"], score, candidates=2).run()
    assert outcome.shared["score"] == best
    assert [name for name in "ab" if (project.folder / name).exists()] == [files]


def test_a_race_that_ends_in_a_conflict_says_so(project, in_turns):
    proposals = ["echo 9 >x", "echo 7 >x"]
    outcome = search(project, proposals, "$(cat x)", candidates=2).run()
    assert reasons(outcome) == ["", "worse; on top of experiment 1, it conflicts in x"]


def test_a_gain_whose_merge_is_not_verified_competes_alone(project, in_turns):
    verify = sh("tests", "! test -e a -a -e b")
    search(project, ["touch a", "touch b"], "a + 9*b", candidates=2, verify=verify).run()
    assert [name for name in "ab" if (project.folder / name).exists()] == ["b"]


def test_a_slow_gain_is_not_held_off_by_quick_ones():
    policy = Policy(Rules("max", None, 2, 1), Trial("", "", scores=[0]))
    slow, made = Trial("", "", parents=[0], scores=[1000]), []
    for score in range(1, 9):
        policy.begin(plan := policy.next_plan())
        policy.end(
            Experiment(plan, Trial("", "", parents=[plan.best], scores=[score]), "kept", "", 1)
        )
        if (move := policy.next_move(slow, made)) == ("kept", ""):
            break
        made.append(move)
        slow = Trial("", "", parents=[move.best], scores=[1000 + score])
    assert [move.action for move in made] == ["merge", "merge"]


VALLEY = "10*a*b - a - b - 2*c - 3*d"


@pytest.mark.parametrize(("explore", "best"), [({}, 8), ({"explore": 0}, 0)])
def test_it_builds_on_a_near_miss(project, explore, best):
    proposals = ["touch a", "touch c", "touch d", "touch c d", "touch b"]
    outcome = search(project, proposals, VALLEY, **explore).run()
    assert outcome.shared["score"] == best
    assert experiments(outcome, "parents")[-1] == ([0, 1] if best else [0])


def test_it_combines_near_misses_with_no_proposal(project, home):
    proposals = ["touch a", "touch b", "touch c", *[":"] * 5]
    outcome = search(project, proposals, VALLEY, target=1).run()
    assert fates(outcome)[-1] == (6, True) and sorted(experiments(outcome, "parents")[-1]) == [
        0,
        1,
        2,
        3,
    ]
    assert len(ran(home, "idea")) == len(fates(outcome)) - 1
    assert experiments(outcome, "summary")[-1].startswith("combined experiments")


def test_a_near_miss_that_only_harms_does_not_stay(project):
    proposals = ["touch a", ":", ":", ":", "touch b"]
    assert search(project, proposals, "5*b - a").run().shared["score"] == 5
    assert not (project.folder / "a").exists()


def test_the_same_files_are_not_evaluated_again(project, home):
    outcome = search(project, ["touch a", "touch a", "touch b", "rm b"], "b - a").run()
    assert fates(outcome) == [(-1, False), (-1, False), (1, True), (0, False)]
    assert reasons(outcome)[1::2] == [
        "it has the same files as experiment 1",
        "it has the same files as the baseline",
    ]
    assert ran(home, "eval") == ["", "a", "b"]


def test_max_concurrency_limits_evaluations_and_not_proposals(project):
    proposals = [f"touch {name} $HOME/{name}; {after('$HOME/c')}" for name in "abc"]
    alone = "mkdir $HOME/lock || exit; sleep 0.1; rmdir $HOME/lock"
    outcome = search(project, proposals, "-a - b - c", alone, 3, max_concurrency=1).run()
    assert fates(outcome) == [(-1, False)] * 3


def test_a_crash_goes_back_to_its_proposer_once(project):
    def writes(text, says):
        return [use("write_file", path="run.sh", content=text), says]

    replies = [
        *writes("ech score=9", "Nine."),
        *writes("echo score=9", "Nine, spelt right."),
        *writes("exit 3", "Three."),
        *writes("exit 4", "Four."),
    ]
    project.write("script.yaml", yaml.safe_dump({"replies": {"idea": replies}}))
    project.write("run.sh", "echo score=5")
    outcome = climb(project, [], "sh run.sh", propose=agent("idea"), max_iterations=2).run()
    assert fates(outcome) == [(9, True), (None, False)] and "exited with 4" in reasons(outcome)[1]
    assert experiments(outcome, "summary") == ["Nine, spelt right.", "Four."]
    assert experiments(outcome, "crashed") == [False, True]
    prompts = {r["step"]: r["value"] for r in project.ledger() if r.get("kind") == "opening"}
    again = prompts["climb[1]/fix[1]/idea"]
    assert "ech: not found" in again["task"] and "climb[1]/idea" in again.values()


def test_a_flows_test_ends_the_same_way_whichever_is_slow(project):
    proposals = ["sleep 0.3; echo 7 >x", "echo 9 >x", "echo 8 >x", "echo 6 >x"]
    kept = "results.climb.experiments | map(attribute='kept')"
    search(project, proposals, "$(cat x)", candidates=2, top={"outputs": {"kept": kept}})
    expect = {"outputs": {"kept": [True, True, False, False]}}
    project.write("script.yaml", yaml.safe_dump({"expect": expect}))
    project.saage("test", ".", code=0)


@pytest.mark.parametrize("explore", [0, 0.25, 0.5, 1])
def test_explore_is_the_share_of_a_stalled_climb(explore):
    scores = random.Random(explore)
    policy = Policy(Rules("max", None, 1, 1, explore=explore), Trial("", "", scores=[0]))
    for _ in range(204):
        policy.begin(plan := policy.next_plan())
        trial = Trial("", "", "start", parents=[0], scores=[-scores.random()])
        policy.end(Experiment(plan, trial, *policy.next_move(trial, []), policy.last_round))
    assert sum(bool(plan.near_misses) for plan in policy.plans) == pytest.approx(
        200 * explore, abs=1
    )
