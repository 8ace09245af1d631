import math
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from saage.views.climb import Climb, Experiment, text_chart
from saage.views.climb_svg import svg_chart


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


@settings(max_examples=60)
@given(st.lists(st.tuples(SCORES, st.booleans()), min_size=1, max_size=8), st.sampled_from([1, 30]))
def test_any_scores_fit_both_charts(outcomes, times):
    climb = climb_of(*outcomes * times)
    assert max(map(len, text_chart(climb, rows=6))) <= 80
    points = ElementTree.fromstring(svg_chart(climb)).findall("a/path")
    places = [[float(n) for n in p.get("transform")[10:-1].split()] for p in points]
    assert len(places) == len(climb.experiments)
    assert all(math.isfinite(y) and 0 < x < 860 and 0 < y < 280 for x, y in places)
