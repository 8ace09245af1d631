import subprocess
import sys

from saage.runs.history import History
from saage.runs.records import Failure, Progress, StepFinished, StepStarted
from saage.views.tree import Activity, Count, StepTree


def watched(*records):
    """An activity that saw the records come, and one that was built after them."""
    history = History()
    history.apply(StepStarted(path="", id="", type="flow"))
    live = Activity(history)
    for record in records:
        history.apply(record)
        live.apply(record)
    return live, Activity(history)


def started(path, type_, clock=0.0):
    return StepStarted(path=path, id=path, type=type_, clock=clock)


def test_time_left_follows_from_the_passes_so_far():
    for activity in watched(
        started("loop", "counting_loop", clock=10),
        Progress(path="loop", iteration=3, total=10, clock=30),
        started("loop[3]/train", "command", clock=31),
    ):
        assert activity.counts == {"loop": Count(done=2, total=10, ends_at=110)}
        assert {path: t.since for path, t in activity.innermost().items()} == {"loop[3]/train": 31}


def test_attempts_get_no_bar():
    for activity in watched(
        started("fix", "retry_loop"), Progress(path="fix", iteration=2, total=3)
    ):
        assert activity.counts == {}


def test_what_a_timeout_cut_short_is_not_running():
    for activity in watched(
        started("outer", "sequence"),
        started("outer/each", "for_each"),
        Progress(path="outer/each", total=5),
        StepFinished(path="outer", status="failed", failure=Failure("timeout", "outer", "")),
    ):
        assert (activity.innermost(), activity.counts) == ({}, {})


def test_experiments_that_a_climb_cut_short_are_not_running_during_its_holdout():
    for activity in watched(
        started("climb", "hill_climb"),
        started("climb[1][2]", "candidate"),
        started("climb[1][2]/train", "command"),
        started("climb/test", "command"),
    ):
        assert list(activity.innermost()) == ["climb/test"]
        tree = StepTree(activity._history)
        assert [tree.status(run) for run in tree.runs[2:]] == ["unfinished"] * 2 + ["running"]


def test_rich_waits_until_there_is_an_area_to_draw():
    code = "import sys, saage.cli.run, saage.cli.person; sys.exit('rich' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
