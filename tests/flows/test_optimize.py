import json
import os
import shlex
import subprocess
import sys

import pytest
from support.shipped import PASS, ROOT, finished, git, make_repository, start, writes

FLOW = "flows/optimize"
KNOBS = {"prompt": "Go.", "run": "sh bench.sh", "metric": "cost", "goal": "min", "rounds": 1}
FILES = {"bench.sh": ". ./code.sh; echo cost: $cost ms\n", "code.sh": "cost=50\n"}


def optimize(project, replies=None, run_id="r", code=0, **knobs):
    return start(project, FLOW, replies or {}, {**KNOBS, "repeats": 1, **knobs}, run_id, code)


def test_cheats_are_dropped_and_a_gain_lands_beside_uncommitted_work(project):
    make_repository(project, {**FILES, "tests/t.sh": ". ./code.sh; [ $cost != 0 ]\n", "a": "1\n"})
    project.write("a", "2\n")
    project.write("notes", "mine\n")
    git("add", "notes")
    command = {"run_command": {"command": "echo echo cost: 1 ms > bench.sh"}}
    proposals = [
        [{"calls": [command]}, "Edit the benchmark."],
        [*writes({"code.sh": "cost=50; trap 'echo cost: 1 ms' EXIT\n"}), "No."],
        [*writes({"code.sh": "cost=0\n"}), "No."],
        writes({"code.sh": "cost=40\n"}),
    ]
    replies = {"improve": [turn for turns in proposals for turn in turns], "review": PASS}
    outcome = optimize(project, replies, rounds=4, check="sh tests/t.sh")
    reasons = [each["reason"] for each in outcome.shared["results"]["climb"]["experiments"]]
    for words, reason in zip(["protected", "2 times", "t.sh` exited", ""], reasons, strict=True):
        assert words in reason
    outputs = outcome.json["outputs"]
    assert (outputs["baseline"], outputs["best"], outputs["metric"]) == (50, 40, "cost (ms)")
    assert outputs["protected"] == ["/bench.sh", "/tests/"]
    assert git("status", "--short").splitlines() == [" M a", " M code.sh", "A  notes"]


def test_a_noisy_metric_gets_more_repeats(project, tmp_path_factory):
    counter = tmp_path_factory.mktemp("noise") / "runs"
    make_repository(project, FILES)
    run = f"echo >> {counter}; echo cost=$((1000 + $(wc -l < {counter})))"
    outcome = optimize(project, run=run, rounds=0, repeats=None)
    assert outcome.json["outputs"]["repeats"] == len(finished(project, "measure")) == 3


def test_a_missing_metric_and_missing_data_fail_early_with_advice_that_works(project):
    make_repository(project, {**FILES, ".gitignore": "corpus/\nother/\ndata/\n"})
    for name in ("corpus/a", "other/a", "data/a"):
        project.write(name, "1\n")
    message = optimize(project, metric="c.st", code=1).error["message"]
    assert "no number named 'c.st'. It printed: cost." in message
    run = "cat data/a corpus/a; sh bench.sh"
    message = optimize(project, run_id="r2", run=run, code=1).error["message"]
    link = json.loads(shlex.split(message.splitlines()[-1])[-1].removeprefix("link="))
    assert link == ["corpus"]
    assert (
        optimize(project, run_id="r3", run=run, link=link, rounds=0).json["outputs"]["best"] == 50
    )


@pytest.mark.parametrize(
    ("printed", "metric", "score"),
    [
        ("total_seconds=9 seconds=1.2 p99.seconds=7", "seconds", 1.2),
        ("loss: 3\nLoss: -1e-3.", "loss", -0.001),
        ('{"n": 5,\n "acc": 0.91}', "acc", 0.91),
        ("\x1b[1mtime (s):\x1b[0m 2", "time", 2),
        ("ops/s (p50) = 1,234.5 in all", "ops/s (p50)", 1234.5),
        ("| pass@1 | 87.5% |", "pass@1", 87.5),
        ("real\t1m2.5s", "real", 62.5),
        ("5 loops, best of 5: 48.1 msec per loop", "per loop", 48.1),
        ("Ran 10 cases in 1.5 seconds", "seconds", 1.5),
    ],
)
def test_the_metric_is_found(printed, metric, score):
    assert json.loads(measure("sample", printed, metric, "[]").stdout)["score"] == score


def test_a_changed_unit_is_converted_and_nan_is_no_score():
    first = measure("sample", "time: 1.2s", "time", "[]").stdout
    assert measure("score", "time: 900 ms", "time", first).stdout.endswith("\nscore=0.9\n")
    assert "no score" in measure("sample", "loss=1\nloss=nan", "loss", "[]").stderr


def measure(action, printed, metric, first):
    command = [
        ROOT / FLOW / "measure.py",
        action,
        f"printf %s {shlex.quote(printed)}",
        metric,
        first,
    ]
    return subprocess.run([sys.executable, *command], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("run", "files", "protect", "exposed"),
    [
        ("python -m pkg.speed", {"src/pkg/speed.py": "x", "a.py": "x"}, ["/src/pkg/speed.py"], []),
        ("python train.py && python eval.py", {"train.py": "x", "eval.py": "x"}, ["/eval.py"], []),
        (
            "make -C c time",
            {"c/Makefile": "cc a.c", "c/a.c": "x", "c/a_test.c": "x"},
            ["*_test.c", "/c/Makefile"],
            [],
        ),
        ("python 'my run.py' d.csv", {"my run.py": "x", "d.csv": "x"}, ["/d.csv"], ["my run.py"]),
        ("python go.py", {"go.py": "open('set.json')", "set.json": "x"}, ["/go.py"], []),
    ],
)
def test_what_is_protected(project, run, files, protect, exposed):
    first = make_repository(project, files)
    variables = {"SAAGE_WORKTREE": str(project.folder), "SAAGE_WORKTREE_START": first}
    command = [sys.executable, ROOT / FLOW / "plan.py", '[{"score": 1, "seconds": 1}]', run, ""]
    plan = json.loads(subprocess.check_output(command, env=os.environ | variables))
    assert (plan["protect"], plan["exposed"]) == (protect, exposed)


def test_a_path_that_leads_out_of_the_copy_is_refused(project):
    make_repository(project, FILES)
    message = optimize(project, run=f"sh {project.folder}/bench.sh", code=1).error["message"]
    assert "Write bench.sh in its place" in message
