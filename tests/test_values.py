import pytest

from saage.values import figures


@pytest.mark.parametrize(
    ("scores", "shown"),
    [
        ((900, 0.31, 1 / 3), "900 0.31 0.333333"),
        ((1000001, 1000009), "1000001 1000009"),
        ((1000001.4, 1000001.6), "1000001.4 1000001.6"),
        ((1000001.016, 1000009.696), "1000001.02 1000009.7"),
        ((0.99999991, 0.99999992), "0.99999991 0.99999992"),
        ((0.1 + 0.2, 0.3), "0.3 0.3"),
        ((-25e6, 1e300), "-25000000 1e+300"),
    ],
)
def test_scores_get_the_digits_that_tell_them_apart(scores, shown):
    assert figures(*scores) == shown.split()
