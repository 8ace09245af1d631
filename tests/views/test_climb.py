import json
import math
import re
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from saage.views.climb import Climb, Experiment, text_chart
from saage.views.report_html import svg_chart


def climb_of(*outcomes):
    experiments = [
        Experiment(n, n, 0, score, kept, "", '"<b>', None, "")
        for n, (score, kept) in enumerate(outcomes)
    ]
    return Climb("climb", "loss", "min", experiments)


def test_a_diverged_score_does_not_flatten_the_chart():
    climb = climb_of((4, True), (5, False), (3, True), (None, False), (1e9, False), (2, True))
    assert climb.headline == "loss (min) from 4 to 2; 2 of 5 experiments kept"
    assert list(text_chart(climb, rows=4)) == [
        "5 |    o        !",
        "  | *",
        "  |       *",
        "2 |                *",
        "  +----------x------",
        "    * kept   o dropped   ! dropped, off the scale   x no score",
    ]


SCORES = st.none() | st.floats(allow_nan=False, allow_infinity=False)


@settings(max_examples=30)
@given(st.lists(st.tuples(SCORES, st.booleans()), min_size=1, max_size=8), st.sampled_from([1, 30]))
def test_any_scores_fit_both_charts(outcomes, times):
    climb = climb_of(*outcomes * times)
    assert max(map(len, text_chart(climb, rows=6))) <= 80
    points = ElementTree.fromstring(svg_chart(climb)).findall("a/path")
    places = [[float(n) for n in p.get("transform")[10:-1].split()] for p in points]
    assert len(places) == len(climb.experiments)
    assert all(math.isfinite(y) and 0 < x < 860 and 0 < y < 280 for x, y in places)


def test_the_summary_and_the_report_show_a_real_climb(project):
    project.write("work/score", "1.50\n")
    project.write("work/ideas", "2.0\nnan\n0.5\n3.25\n")
    project.flow("""
        workspace: work
        workflow:
          - id: climb
            type: hill_climb
            propose: {id: idea, type: command, run: "sed -n {{ iteration }}p ideas > score"}
            evaluate: {id: score, type: command, run: cat score, set: {gain: '\\S+'}}
            metric: gain
            goal: max
            max_iterations: 4
            repeats: 2
    """)
    headline = "gain (max) from 1.5 to 3.25; 2 of 4 experiments kept"
    assert re.search(rf"{re.escape(headline)}\n +3.25 \| +\*\n", project.run().stderr)

    def report(format_):
        return project.saage("report", "--format", format_, code=0).stdout

    data = json.loads(report("json"))
    assert [total["name"] for total in data["totals"]] == ["climb", "climb/score", "climb/idea"]
    (climb,) = data["climbs"]
    outcomes = [(e["score"], e["kept"]) for e in climb["experiments"]]
    assert outcomes == [(1.5, True), (2, True), (None, False), (0.5, False), (3.25, True)]
    for format_ in ("text", "markdown", "html"):
        assert all(part in report(format_) for part in (headline, "+nan", "+3.25"))
    html = report("html")
    points = re.findall(r'href="#(experiment[^"]+)"', html)
    assert len(points) == 5 and points == re.findall(r'id="(experiment[^"]+)"', html)
