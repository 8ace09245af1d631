import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.shipped import PASS, ROOT, finished, git, make_repository, start, writes

PLAIN, GUIDED = "contrib/lewm_hillclimb", "contrib/lewm_hillclimb_guided"
CONFIG = "config/train/lewm.yaml"


@pytest.fixture
def swm(project, tmp_path, monkeypatch):
    shutil.copytree(ROOT / PLAIN / "standin", project.folder, dirs_exist_ok=True)
    make_repository(project, {})
    monkeypatch.setenv("STABLEWM_HOME", str(folder := tmp_path / "stable [wm]"))
    return folder


def climb(project, flow, replies, code=0, **knobs):
    return start(project, flow, replies, {"train_epochs": 2, "gpus": 0, **knobs}, code=code)


def settings(lr="5e-5", luck=0):
    return writes({CONFIG: f"lr: {lr}\nluck: {luck}\n"}, f"Set lr {lr} and luck {luck}.")


def test_candidates_train_apart_and_only_the_winners_checkpoint_is_added(project, swm):
    theirs = ["checkpoints/lewm", "checkpoints/saage_r_000000_round0_00000000", "ogbench"]
    for name in theirs:
        (swm / name).mkdir(parents=True)
    at = "climb[1][{}]/vetted[{}]/{}".format
    replies = {
        at(1, 1, "propose"): settings("1e-4"),
        at(2, 1, "propose"): settings("2e-4"),
        at(3, 1, "propose"): writes({"eval.py": "print({'success_rate': 99.0})"}),
        at(3, 2, "propose"): settings("9e-1"),
        at(3, 2, "critic"): "That rate diverges. ACTION: fail",
        "critic": [PASS, PASS],
    }
    outcome = climb(project, PLAIN, replies, candidates=3, rounds=1)
    experiments = outcome.shared["results"]["climb"]["experiments"]
    assert [each["score"] for each in experiments] == [67, 77, None]
    assert "diverges" in experiments[2]["reason"] and len(finished(project, "train")) == 3
    checkpoint = Path(outcome.json["outputs"]["checkpoint"])
    assert json.loads(checkpoint.read_text())["lr"] == 2e-4
    left = {str(p.relative_to(swm)) for p in (*swm.glob("*"), *swm.glob("checkpoints/*"))}
    winner = checkpoint.parent.name
    assert left == {*theirs, "checkpoints", winner, f"checkpoints/{winner}"}
    assert git("status", "--porcelain") == f" M {CONFIG}"


def test_a_training_that_runs_again_does_not_resume_a_stale_checkpoint(project, swm):
    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True).strip()

    def trained_rate(name):
        names = (f"output_model_name={name}", f"subdir={name}")
        python("train.py", "data=ogb", *names, "trainer.max_epochs=1", "wandb.enabled=False")
        return json.loads((swm / "checkpoints" / name / "weights_epoch_1.pt").read_text())["lr"]

    fresh = (ROOT / PLAIN / "checkpoints.py", "fresh", "saage_r_abc", "0")
    assert trained_rate(name := python(*fresh)) == 5e-5
    project.write(CONFIG, "lr: 1e-4\nluck: 0\n")
    assert trained_rate(name) == 5e-5
    assert trained_rate(python(*fresh)) == 1e-4


def test_a_winner_that_was_lucky_is_not_confirmed(project, swm):
    outcome = climb(project, GUIDED, {"propose": settings(luck=20), "critic": PASS})
    outputs = outcome.json["outputs"]
    assert (outputs["best"], outputs["baseline_on_seed"], outputs["winner_on_seed"]) == (82, 60, 60)
    assert not outputs["confirmed"] and not outputs["reached_target"]
    tasks = json.dumps([r for r in project.ledger() if r.get("step", "").endswith("/propose")])
    assert "the loss is still falling" in tasks


@pytest.mark.parametrize(
    ("knobs", "complaint"),
    [
        ({"ideas_file": "none.md"}, "No ideas in none.md"),
        ({"confirm_seed": 42}, "itself uses seed 42"),
        ({"stablewm_home": "store"}, "Have git ignore it"),
    ],
)
def test_bad_knobs_are_refused_before_any_training(project, swm, knobs, complaint):
    assert complaint in climb(project, GUIDED, {}, code=1, **knobs).error["message"]


def test_a_folder_that_is_no_checkout_is_refused(project):
    assert "checkout with --set repo=" in climb(project, PLAIN, {}, code=1).error["message"]
