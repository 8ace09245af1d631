"""A run that is killed at any record of its ledger resumes to the same end as an unbroken one.

By default each flow is killed at a fixed sample of its records. SAAGE_CRASH_STRIDE=1 tries them all.
"""

import json
import os
import random
import re
import shutil
import signal
import traceback
from collections import Counter
from itertools import count

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from support.generated import SHARED, Builder, Model, shapes
from support.marks import IS_LONG, slow
from support.project import wait_until
from support.repos import git
from support.trees import tree as files_in

import saage
from saage.runs.folder import runs_root
from saage.values import plain

FLOWS = int(os.environ.get("SAAGE_CRASH_FLOWS", 2))
STRIDE = int(os.environ.get("SAAGE_CRASH_STRIDE", 0))

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.timeout(max(60 * FLOWS, 7200 // STRIDE if STRIDE else 180)),
    pytest.mark.usefixtures("in_turns"),  # else which experiment wins is a race
]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A killed process loses nothing that it has written."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def leaf(kind, variant=True):
    return kind, variant, ()


class Trial:
    def __init__(self, folder, tree):
        self.state = folder / "state"
        self.flow = folder / "flow.yaml"
        builder = Builder(self.state / "marks")
        builder.flow(tree)
        for name, content in builder.files.items():
            (folder / name).write_text(json.dumps(content))
        self.model = Model(self.state / "marks", self.state / "calls")
        self.work, self.first = self.state / "work", folder / "first"
        self.first.mkdir()
        self.commits = "commit" in repr(tree)
        self._add_users_work()

    def _add_users_work(self):
        """Committed, staged and unstaged, in a file that the run may add to."""
        shared, lines = self.first / SHARED, "".join(f"{n}\n" for n in range(12))
        shared.write_text(lines)
        if self.commits:
            git("init", "-q", "--template=", cwd=self.first)
            git("add", SHARED, cwd=self.first)
            git("commit", "-qm", "first", cwd=self.first)
            shared.write_text(lines.replace("3", "staged"))
            git("add", SHARED, cwd=self.first)
        shared.write_text(lines.replace("3", "staged").replace("7", "unstaged"))

    def reset(self):
        for folder in (self.state, runs_root()):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.first, self.work)

    def carry_on(self, on_event=None):
        """From wherever the run stands to its end, answering each gate as its prompt says."""
        options = {"provider": self.model, "on_event": on_event}
        if not saage.list_runs():
            result = saage.run_flow(self.flow, run_id="r", workspace=self.work, **options)
        elif (result := saage.get_run("r")).status == "interrupted":
            result = saage.resume_run("r", **options)
        while result.status == "waiting":
            gate = result.gates[0]
            result = saage.answer_gate("r", gate.prompt == "yes", gate.path, **options)
        return result

    def killed_at(self, number):
        """Run in a child that is killed on writing that record. False if it ended before."""
        if (child := os.fork()) == 0:
            records = count()
            try:
                self.carry_on(lambda _: next(records) == number and os.kill(os.getpid(), 9))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        # A child that it had just forked holds the run's lock for the instant until its exec.
        wait_until(lambda: all(run.status != "running" for run in saage.list_runs()))
        return code != 0

    def end_state(self):
        text = json.dumps(plain(self.carry_on().as_json()))
        result = json.loads(re.sub(r"\b[0-9a-f]{40}\b", "COMMIT", text))  # it holds the time
        for metrics in result["shared"]["step_metrics"].values():
            del metrics["wall_seconds"]
        files = [self.state / "marks", *self.work.iterdir()]
        # Sorted, since branches that run at once append in any order.
        lines = {str(f): sorted(f.read_text().splitlines()) for f in files if f.is_file()}
        views = (("log", "--patch", "--format=%s"), ("diff", "--cached")) if self.commits else ()
        return result, lines, [git(*view, cwd=self.work) for view in views]

    def undoes_to_first_files(self):
        saage.undo_run("r")
        return files_in(self.work) == files_in(self.first)

    def model_calls(self):
        calls = self.state / "calls"
        return Counter(calls.read_text().splitlines() if calls.exists() else ())


def sample(records, stride, seed):
    """One number from each `stride` in a row, so that no pattern in the records is missed."""
    pick = random.Random(seed).choice
    return [pick(range(records)[start : start + stride]) for start in range(0, records, stride)]


def check(folder, tree, stride=5 if IS_LONG else 10):
    trial = Trial(folder, tree)
    trial.reset()
    unbroken, calls = trial.end_state(), trial.model_calls()
    may_be_in_flight = any(kind in repr(tree) for kind in ("parallel", "for_each", "climb"))
    records, kills = (runs_root() / "r/ledger.jsonl").read_bytes().count(b"\n"), 0
    for number in sample(records, STRIDE or stride, repr(tree)):
        trial.reset()
        kills += trial.killed_at(number)
        assert trial.end_state() == unbroken, f"killed at record {number}"
        assert trial.undoes_to_first_files(), f"killed at record {number}"
        repeated = trial.model_calls() - calls
        assert set(trial.model_calls()) == set(calls)
        assert max(repeated.values(), default=0) <= may_be_in_flight, f"killed at record {number}"
    assert records > 5 and kills


@pytest.mark.parametrize(
    "tree",
    [
        [("counting_loop", True, [("retry_loop", True, [leaf("command")])]), leaf("skipped")],
        [("polling_loop", True, [leaf("failing", False)]), leaf("agent")],
        [("parallel", False, [leaf("agent", False), ("counting_loop", False, [leaf("gate")])])],
        [("for_each", True, [("flow", True, [leaf("command", False)]), leaf("failing", False)])],
        [("sequence", True, [("parallel", True, [leaf("failing", False), leaf("command")])])],
        [("worktree", True, [leaf("assign")])],
        pytest.param([("hill_climb", False, [leaf("assign")])], marks=slow),
        [("counting_loop", False, [leaf("assign"), ("flow", True, [leaf("assign", False)])])],
        [leaf("commit")],
        [("retry_loop", True, [leaf("team")])],
        [leaf("team", False)],
    ],
    ids=[
        "loops",
        "poll",
        "gate in a branch",
        "fan-out",
        "blocked branch",
        "worktree",
        "climb",
        "growth",
        "commit",
        "team",
        "out of steps",
    ],
)
def test_each_step_type(tmp_path, tree):
    check(tmp_path, tree)


@slow
def test_a_climbs_search(tmp_path):
    check(tmp_path, [leaf("search")], stride=211)
    climb = saage.get_run("r").shared["results"]["s0"]
    valley, first, second = (each for each in climb["experiments"] if each["kept"])
    assert sorted(valley["parents"]) == [0, 1, 2] and second["parents"] == [first["number"]]
    assert len(second["scores"]) > 2


@slow
def test_a_climb_whose_experiments_race(tmp_path, monkeypatch):
    """The order is a matter of timing, but a resume keeps what there was of it."""
    monkeypatch.setattr("saage.engine.search.search.must_be_repeatable", lambda scope: False)
    trial = Trial(tmp_path, [leaf("search")])
    trial.reset()
    for number in count(0, 13):
        if not trial.killed_at(20 + number % 61):  # each time it goes on from the last kill
            break
    result = trial.carry_on()
    climb = result.shared["results"]["s0"]
    assert result.status == "completed" and len(climb["experiments"]) == 10 and climb["best"] > 1100
    winner = max((e for e in climb["experiments"] if e["kept"]), key=lambda e: e["score"])
    assert result.shared["held"] == winner["number"]
    ledger = (runs_root() / "r/ledger.jsonl").read_text().splitlines()
    ran = [r for r in map(json.loads, ledger) if r["t"] == "effect" and r["kind"] == "command"]
    assert len((trial.state / "marks").read_text().splitlines()) == len(ran)
    assert len({record["step"] for record in ran}) == len(ran)
    assert sum('"kind":"ended"' in line for line in ledger) == 10


@settings(max_examples=FLOWS, phases=[Phase.explicit, Phase.generate])
@given(tree=st.lists(shapes(), min_size=1, max_size=2))
@example(tree=[("retry_loop", False, [leaf("gate", False)])])
def test_generated_flows(tmp_path_factory, tree):
    check(tmp_path_factory.mktemp("flow"), tree)
