"""The rule against noise, on simulated scores with a standard deviation of 1."""

import random

import pytest

from saage.engine.search import prompts
from saage.engine.search.noise import Judge, _t_tail


def gains(seed, repeats, rounds, candidates, planted=0.0):
    """The true score of each gain kept. In the middle round, a candidate is better by `planted`."""
    noise, judge, level, kept = random.Random(seed), Judge(), 0.0, []
    judge.crown([noise.gauss(0, 1) for _ in range(repeats)])
    for number in range(rounds):
        truths = [level + planted * (number == rounds // 2), *[level] * (candidates - 1)]
        first = [noise.gauss(truth, 1) for truth in truths]
        for index in judge.contenders(first):
            rest = [noise.gauss(truths[index], 1) for _ in range(repeats - 1)]
            if not judge.challenge([first[index], *rest]):
                level = truths[index]
                kept.append(level)
                break
    return kept


@pytest.mark.parametrize(("rounds", "candidates"), [(12, 1), (12, 4), (50, 1)])
def test_repeats_keep_under_a_tenth_of_the_false_gains(rounds, candidates):
    greedy, careful = (
        sum(len(gains(seed, repeats, rounds, candidates)) for seed in range(200))
        for repeats in (1, 3)
    )
    assert careful < greedy / 10


@pytest.mark.parametrize("candidates", [1, 4])
def test_a_planted_gain_is_still_found(candidates):
    assert sum(5 in gains(seed, 3, 12, candidates, planted=5) for seed in range(100)) >= 90


def test_one_wild_challenger_does_not_block_later_gains():
    judge = Judge()
    judge.crown([0.90, 0.91, 0.92])
    assert judge.challenge([0.93, 0.1, 0.92]) == "worse"
    assert not judge.challenge([0.97, 0.98, 0.99])


@pytest.mark.parametrize(("t", "freedom"), [(12.706, 1), (4.303, 2), (2.571, 5), (2.042, 30)])
def test_students_t_against_its_table(t, freedom):
    assert _t_tail(t, freedom) == pytest.approx(0.025, abs=1e-4)


def test_the_briefing_is_bounded():
    one = {"score": 1.0, "reason": "r" * 5000, "summary": "s" * 5000, "metric": "m", "goal": "max"}
    experiments = [{**one, "round": number, "kept": number % 2 == 0} for number in range(2000)]
    text = prompts.tried_so_far(experiments, 1.0, [])
    assert len(text) < 20_000 and "round 1999:" in text
