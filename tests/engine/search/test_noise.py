"""The rule against noise, on simulated scores with a standard deviation of 1."""

import random

import pytest

from saage.engine.search.noise import MOST_BATCHES, Judge, _t_tail


def gains(seed, repeats, experiments, planted=0.0, by_seed=0.0, digits=9):
    """The true score of each gain kept. The middle experiment is better by `planted`.

    `by_seed` is the spread of what a repeat's seed adds to every experiment's score.
    """
    noise, level, kept, rivals = random.Random(seed), 0.0, [], []
    seeds = [noise.gauss(0, by_seed) for _ in range(repeats * MOST_BATCHES)]

    def up_to(size, scores, truth):
        return scores + [
            round(noise.gauss(truth + s, 1), digits) for s in seeds[len(scores) : size]
        ]

    best = up_to(repeats, [], level)
    for number in range(experiments):
        truth = level + planted * (number == experiments // 2)
        scores = up_to(1, [], truth)
        while (ruling := Judge(best, rivals, repeats, len(seeds)).rule(scores)).action == "repeat":
            size = (len(scores) // repeats + 1) * repeats
            best, scores = up_to(size, best, level), up_to(size, scores, truth)
        rivals.append(scores)
        if ruling.action == "keep":
            best, level, rivals = scores, truth, []
            kept.append(level)
    return kept


@pytest.mark.parametrize("noise", [{}, {"by_seed": 5}, {"digits": 0}])
def test_repeats_keep_under_a_tenth_of_the_false_gains(noise):
    greedy, careful = (
        sum(len(gains(seed, repeats, 24, **noise)) for seed in range(100)) for repeats in (1, 3)
    )
    assert careful < greedy / 10


@pytest.mark.parametrize("by_seed", [0, 5])
def test_a_planted_gain_is_still_found(by_seed):
    assert sum(4 in gains(seed, 3, 12, 4, by_seed) for seed in range(100)) >= 90


def test_one_wild_challenger_does_not_block_later_gains():
    judge = Judge([0.90, 0.91, 0.92], [[0.93, 0.1, 0.92]], 3, 9)
    assert judge.rule([0.98, 0.97, 0.99]).action == "keep"


@pytest.mark.parametrize(("t", "freedom"), [(12.706, 1), (4.303, 2), (2.571, 5), (2.042, 30)])
def test_students_t_against_its_table(t, freedom):
    assert _t_tail(t, freedom) == pytest.approx(0.025, abs=1e-4)
