"""What a proposer learns of earlier experiments."""

from types import SimpleNamespace

import yaml
from support.climbs import climb
from support.steps import agent, sh, use

from saage.engine.search.policy import Experiment, Policy, Rules
from saage.engine.search.prompts import briefing
from saage.engine.search.trial import Trial

LONG = "Halved it, " + "for a reason " * 100 + "in the end."


def test_it_gets_metrics_output_summaries_notes_and_a_tool(project):
    reading = [use("read_experiment", **which) for which in ({"number": 1}, {}, {"number": 7})]
    replies = [use("write_file", path="x", content="4"), f"{LONG}\n**NOTE:** small x is bad"]
    project.write("script.yaml", yaml.safe_dump({"replies": {"idea": [*replies, *reading, "No."]}}))
    evaluate = "echo first line; seq 2000; echo case $(cat x) failed; echo score=$(cat x) loss=0.25"
    step = sh("eval", evaluate, set={"score": r"score=(\S+)", "loss": r"loss=(\S+)"})
    climb(project, [], step, propose=agent("idea"), max_iterations=2).run()
    task = [r["value"]["task"] for r in project.ledger() if r.get("kind") == "opening"][-1]
    assert f"experiment 1: {LONG} [4; worse] (loss 0.25)" in task and "do not repeat" not in task
    assert "The notebook:\n- small x is bad (experiment 1)" in task
    assert "case 4 failed" in task and "case 5 failed" in task and "first line" not in task
    *_, one, listing, error = (r["value"] for r in project.ledger() if r.get("kind") == "tool")
    assert all(part in one for part in (LONG, "-5\n+4", "Log of eval:\nfirst line", "loss: [0.25]"))
    assert "experiment 0: the baseline" in listing and "small x is bad" in listing
    assert "no experiment 7" in error


def test_it_is_bounded_and_the_notebook_outlasts_the_history():
    policy = Policy(Rules("max", None, 1, 1), Trial("", "", scores=[0], output="o" * 2000))
    for number in range(1, 2001):
        policy.begin(plan := policy.next_plan())
        summary = f"idea {number} " + "s" * 15_000 + "\nNOTE: the oldest" * (number == 1)
        metrics = {f"m{n}": [n] for n in range(200)}
        trial = Trial(
            "", "", parents=[0], scores=[1], summary=summary, metrics=metrics, output="o" * 2000
        )
        fate = ("kept", "missed", "discarded")[number % 3]
        policy.end(Experiment(plan, trial, fate, "r" * 5000, number))
    (text,) = briefing(
        policy, SimpleNamespace(metric="m", repeats=1, protect=[]), policy.next_plan(), ()
    )
    assert len(text) < 40_000 and "idea 2000" in text and "idea 1 " not in text
    assert "the oldest (experiment 1)" in text
