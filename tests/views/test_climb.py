import csv
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saage.runs.folder import RunFolder
from saage.views.chart import Scale, text_chart
from saage.views.climb import Climb, Experiment
from saage.views.climb_csv import as_csv
from saage.views.graph import RunGraph
from saage.views.report import Report
from saage.views.report_html import environment
from saage.views.tree import StepTree

CHART = environment().get_template("chart.html").module.chart


def climb_of(*outcomes):
    """Each is whether it was kept, and then its repeats."""
    experiments = [
        Experiment(
            n, n, 1, next(iter(scores), None), kept, summary='"<b>', scores=scores, parents=[0][:n]
        )
        for n, (kept, *scores) in enumerate(outcomes)
    ]
    return Climb("climb", "loss", "min", experiments)


def svg(climb):
    return ElementTree.fromstring(f"<div>{CHART(climb)}</div>").find("svg")


def test_a_diverged_score_does_not_flatten_the_chart():
    climb = climb_of((True, 4), (False, 5), (True, 3, 2, 4), (False,), (False, 1e9), (True, 2))
    assert climb.headline == "loss (min) from 4 to 2; 2 of 5 experiments kept"
    assert list(text_chart(climb, rows=4)) == [
        "1000000000 ~             o",
        "         5 |    o",
        "           | *     :",
        "           |       *",
        "         2 |       :        *",
        "           +----------x------",
        "             * kept   o dropped   : repeats   x no score   ~ off the scale",
    ]
    assert len(svg(climb).findall(".//path[@class='repeats']")) == 1
    assert len(svg(climb).findall(".//line[@class='parent']")) == 5


@pytest.mark.parametrize(
    ("kept", "scale"),
    [
        ((900, 0.31, 0.29), (0.29, 0.31)),
        ((900, 450, 0.31, 0.3, 0.295, 0.29), (0.29, 0.31)),
        ((900, 0.31), (0.31, 900)),
        ((10, 6, 4, 3, 2.5, 2.2), (2.2, 10)),
    ],
)
def test_only_an_outlying_start_is_off_the_scale(kept, scale):
    assert Scale.of(climb_of(*((True, score) for score in kept))) == scale


def test_scores_near_a_million_differ_wherever_they_are_shown():
    climb = climb_of((True, 1000009), (False, 1000005), (True, 1000001))
    assert "from 1000009 to 1000001" in climb.headline
    assert re.findall(r"\d+", "".join(text_chart(climb, rows=6))) == ["1000009", "1000001"]
    labels = [text.text for text in svg(climb).findall("text[@text-anchor='end']")]
    assert labels == [str(score) for score in range(1000001, 1000010)]


def test_the_best_is_the_last_that_was_judged_a_gain():
    order = [(0, 1.0), (7, 2.0), (3, 3.0)]
    climb = Climb("climb", "acc", "max", [Experiment(n, n, 1, score, True) for n, score in order])
    assert "from 1 to 3" in climb.headline
    assert [text.text for text in svg(climb).findall("text[@text-anchor='middle']")] == [*"073"]
    steps = svg(climb).findall("line[@class='best']")
    assert all(float(line.get("x1")[:-1]) <= float(line.get("x2")[:-1]) for line in steps)
    assert all(float(line.get("y1")) >= float(line.get("y2")) for line in steps)


REPEATS = st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=3)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.booleans(), REPEATS), min_size=1, max_size=8), st.sampled_from([1, 9]))
def test_any_scores_fit_both_charts(outcomes, times):
    climb = climb_of(*[(kept, *scores) for kept, scores in outcomes] * times)
    assert max(map(len, text_chart(climb, rows=6))) <= 100
    chart = svg(climb)
    places = [(float(p.get("x")[:-1]), float(p.get("y"))) for p in chart.findall("g/a/svg")]
    assert len(places) == len(climb.experiments)
    assert all(0 < x < 100 and 0 < y < float(chart.get("height")) for x, y in places)


def test_in_csv_text_stays_text_and_numbers_stay_numbers():
    texts = ["=1+1", " \t@SUM(A1)", "-2+3", "\x1b[0m+1", 'a;"=1', 'say "hi",\n=1']
    experiments = [
        Experiment(n, n, 1, -0.1 - 0.2, False, summary=text, metrics={"=m": [text], "d": [-1, -2]})
        for n, text in enumerate(texts)
    ]
    text = as_csv("run", [Climb("climb", "loss", "min", experiments)])
    rows = list(csv.DictReader(io.StringIO(text)))
    safe = ["'=1+1", "'@SUM(A1)", "'-2+3", "'+1", "a;'\"=1", 'say "hi", =1']
    assert [row["summary"] for row in rows] == [row["metrics.=m"] for row in rows] == safe
    assert (rows[0]["score"], rows[0]["metrics.d"]) == ("-0.30000000000000004", "-1.5")


def test_csv_of_a_run_with_no_climb_is_refused(project):
    project.flow("workflow: [{id: a, type: command, run: 'true'}]")
    project.run()
    refused = project.saage("report", "--format", "csv", code=2)
    assert "has none" in refused.stderr and not refused.stdout


CLIMB = """
    workspace: work
    workflow:
      - id: climb
        type: hill_climb
        propose: {id: idea, type: command, run: "sed -n {{ iteration }}p ideas > score"}
        evaluate:
          id: score
          type: command
          run: cp score model.pt; echo gain=$(cat score) size={{ repeat }}
          set: {gain: 'gain=(\\S+)', size: 'size=(\\S+)'}
        metric: gain
        max_iterations: 4
        repeats: 2
        keep: [model.pt]
        holdout: {id: test, type: command, run: echo 0.4242, set: {tested: '\\S+'}}
"""


@pytest.fixture
def climbing(project):
    project.write("work/score", "1.50\n")
    project.write("work/ideas", "2.0\nnan\n0.5\n3.25\n")
    project.write("work/.gitignore", "model.pt\n")
    return project


def report(project, format_):
    return project.saage("report", "--format", format_, code=0).stdout


def test_the_summary_and_the_report_show_a_real_climb(climbing):
    climbing.flow(CLIMB)
    headline = "gain (max) from 1.5 to 3.25; 2 of 4 experiments kept"
    said = (headline, "tested 0.4242", "model.pt, from repeat 2 of 2 (gain 3.25)")
    summary = climbing.run().stderr
    assert re.search(rf"{re.escape(headline)}\n +3.25 \| +\*\n", summary)
    assert all(part in summary for part in said) and "saage finish" not in summary

    data = json.loads(report(climbing, "json"))
    assert [t["name"].rpartition("/")[2] for t in data["totals"]] == [
        "climb",
        "score",
        "idea",
        "test",
    ]
    assert [step["path"] for step in data["steps"] if step["status"] == "failed"] == ["climb[2]"]
    (climb,) = data["climbs"]
    assert (climb["holdout"], climb["unlanded"]) == ({"tested": 0.4242}, None)
    best = climb["experiments"][-1]
    assert (best["scores"], best["metrics"], best["parents"]) == ([3.25] * 2, {"size": [1, 2]}, [1])
    pages = {format_: report(climbing, format_) for format_ in ("text", "markdown", "html")}
    for page in pages.values():
        assert all(part in page for part in (*said, "+nan", "+3.25", "size: 1, 2", "crashed"))
    points = re.findall(r'href="#(experiment[^"]+)"', pages["html"])
    assert sorted(points) == re.findall(r'id="(experiment[^"]+)"', pages["html"]) != []

    columns = ("experiment", "outcome", "score", "repeat.2", "metrics.size", "holdout.tested")
    rows = csv.DictReader(io.StringIO(report(climbing, "csv")))
    assert [",".join(row[name] for name in columns) for row in rows] == [
        "0,baseline,1.5,1.5,1.5,",
        "1,kept,2.0,2.0,1.5,",
        "2,crashed,,,,",
        "3,dropped,0.5,,1,",
        "4,kept,3.25,3.25,1.5,0.4242",
    ]


def test_each_stop_says_where_the_best_is_until_it_lands(climbing):
    gate = "{id: ask, type: gate, prompt: 'Go on?', when: iteration == 2}"
    climbing.flow(re.sub(r"propose: (.*)", rf"propose: [{gate}, \1]", CLIMB))
    said = [climbing.run(code=3).stderr, climbing.saage("cancel", "r", code=0).stderr]
    left = json.loads(report(climbing, "json"))["climbs"][0]["unlanded"]
    assert Path(left["files"], "model.pt").read_text() == "2.0\n"
    assert left["code"].startswith("saage/r")
    for text in (*said, *(report(climbing, format_) for format_ in ("text", "markdown", "html"))):
        assert "(experiment 1, gain 2) is not in the workspace" in text
        assert all(part in text for part in (left["code"], left["files"], "saage finish r"))


def test_a_best_that_landed_before_its_holdout_failed_is_not_called_missing(climbing):
    climbing.flow(CLIMB.replace("echo 0.4242", "exit 1").replace("iterations: 4", "iterations: 1"))
    assert "not in the workspace" not in climbing.run(code=1).stderr
    assert climbing.read("work/model.pt") == "2.0\n"


def test_the_graph_shows_one_experiment_with_its_stages_and_no_crash_is_green(project):
    project.write("work/score", "1\n")
    project.flow("""
        workspace: work
        workflow:
          - id: climb
            type: hill_climb
            propose: {id: idea, type: command, run: "echo {{ experiment * 5 }} > score"}
            evaluate: {id: score, type: command, run: "sed 's/^5/nan/' score", set: {gain: '\\S+'}}
            verify: {id: review, type: command, run: "true"}
            holdout: {id: test, type: command, run: "true"}
            metric: gain
            max_iterations: 1
            candidates: 2
            repeats: 2
    """)
    project.run()
    folder = RunFolder.find("r")
    run = Report(folder)
    for tree in (run.tree, StepTree(run.history, run.status)):
        graph = RunGraph(folder, run.history, tree)
        (climb,) = graph.nodes()
        windows = [passes.window for passes in climb.passes]
        assert windows == [{0: "ok", 1: "partial"}, {1: "failed", 2: "ok"}]

    def shown(selected):
        return [(node.id, node.status) for node in graph.nodes(selected)[0].inside]

    ids = ["idea", "score", "confirm[2]", "verify[2]", "test"]
    assert shown("climb[1][2]") == shown("climb[1]/verify[2]/review") == [(i, "ok") for i in ids]
    assert shown("climb[1][1]")[2:] == [("review", "pending"), ("test", "ok")]
    assert shown("climb[0]") == [("score", "ok"), ("score", "ok"), ("test", "ok")]
