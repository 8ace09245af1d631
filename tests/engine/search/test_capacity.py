"""A climb runs no more evaluations at once than the machine holds."""

import re
import shlex
import sys

import pytest
import yaml
from support.project import wait_until

from saage.shell import capacity

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses affinity and /proc")

PINNED = """
    import os, time
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    while time.process_time() < 0.25: pass
"""
BENCH = f"{shlex.quote(sys.executable)} -S bench.py"
LIMITED = "climb: 1 evaluation at a time, since each keeps 1 core busy, of 1 that it is pinned to"


def climb(project, work, evaluate=None, **keys):
    """Two candidates that lose. An evaluation fails if `work` does."""
    step = {
        "id": "climb",
        "type": "hill_climb",
        "propose": {"id": "idea", "type": "command", "run": "echo -{{ experiment }} >x"},
        "evaluate": {
            "id": "eval",
            "type": "command",
            "run": f"out={shlex.quote(str(project.folder.parent))}\n{work}\necho score=$(cat x)",
            "set": {"score": r"score=(\S+)"},
            **(evaluate or {}),
        },
        "metric": "score",
        "max_iterations": 1,
        "candidates": 2,
        **keys,
    }
    project.write("flow.yaml", yaml.safe_dump({"workflow": [step]}))
    project.write("bench.py", PINNED)
    project.write("x", "0\n")
    return project


def alone(work):
    return f'mkdir "$out/busy"\n{work}\nrmdir "$out/busy"'


def together(baseline):
    """Each candidate waits for the other to begin."""
    both = 'until [ -e "$out/1" -a -e "$out/2" ]; do sleep 0.02; done'
    return f'n={{{{ experiment }}}}; if [ $n = 0 ]; then {baseline}; else : >"$out/$n"; {both}; fi'


def scores(outcome):
    return [each["score"] for each in outcome.shared["results"]["climb"]["experiments"]]


def test_evaluations_that_want_the_same_core_take_turns_also_after_a_resume(project):
    ask = {"id": "ask", "type": "gate", "prompt": "go on?", "when": "experiment == 1"}
    idea = {"id": "idea", "type": "command", "run": "echo -{{ experiment }} >x"}
    first = climb(project, alone(BENCH), propose=[ask, idea], candidates=3).run(code=None)
    assert first.stderr.count(LIMITED) == 1 and "max_concurrency" in first.stderr
    project.saage("approve", "r", code=None)
    outcome = project.resume()
    assert scores(outcome) == [-1, -2, -3]
    assert sum(LIMITED in record.get("text", "") for record in project.ledger()) == 1
    assert sum(record.get("kind") == "load" for record in project.ledger()) == 1


def test_a_baseline_that_ended_while_no_engine_ran_leaves_the_next_to_be_measured(project):
    out = project.folder.parent
    work = f'touch "$out/begun"; until [ -e "$out/go" ]; do sleep 0.02; done\n{alone(BENCH)}'
    engine = climb(project, work + '\ntouch "$out/ended"').spawn(*project.run_args())
    wait_until((out / "begun").exists)
    engine.kill()
    engine.wait()
    (out / "go").touch()
    wait_until((out / "ended").exists)
    outcome = project.resume()
    assert scores(outcome) == [-1, -2] and LIMITED in outcome.stderr


@pytest.mark.parametrize(("baseline", "keys"), [("sleep 0.2", {}), (BENCH, {"max_concurrency": 2})])
def test_no_limit_is_set_for_one_that_waits_or_against_the_flows_word(project, baseline, keys):
    outcome = climb(project, together(baseline), {"timeout": 30}, **keys).run()
    assert scores(outcome) == [-1, -2] and "at a time" not in outcome.stderr


@pytest.mark.parametrize("gpus", [{}, {"gpus": 1}])
def test_a_gpu_is_shared_out_only_by_gpus(project, monkeypatch, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(capacity, "GPU_DEVICE", re.compile(".*/a-gpu"))
    seen = project.folder.parent / "seen"
    has_gpu_open = capacity._has_gpu_open
    monkeypatch.setattr(capacity, "_has_gpu_open", lambda p: has_gpu_open(p) and not seen.touch())
    use = 'exec 7>"$out/a-gpu"; until [ -e "$out/seen" ]; do sleep 0.02; done'
    outcome = climb(project, together(use) if gpus else alone(use), {"timeout": 30, **gpus}).run()
    assert scores(outcome) == [-1, -2]
    assert ("since each uses a GPU without `gpus`" in outcome.stderr) != bool(gpus)
