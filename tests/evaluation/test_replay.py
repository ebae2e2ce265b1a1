import numpy as np
import pytest

from dflash_jax.evaluation.acceptance import Acceptance, walk

PERFECT = np.ones((9, 3), bool)


def test_a_perfect_drafter_gains_a_block_and_the_last_round_is_cut():
    assert walk(PERFECT) == [4, 4, 1]


def test_a_useless_drafter_gains_one():
    assert walk(~PERFECT) == [1] * 9


def test_a_right_token_after_a_wrong_one_does_not_count():
    assert walk(PERFECT & [True, False, True]) == [2, 2, 2, 2, 1]


def test_the_statistics_of_a_few_rounds():
    assert walk(PERFECT[:0]) == []
    found = Acceptance([[4], [1, 2, 1], []])
    assert (found.length, found.mean_of_means) == pytest.approx((8 / 4, (4 + 4 / 3) / 2))
    assert found.histogram(3).tolist() == [2, 1, 0, 1]
    assert found.by_slot(3).tolist() == [0.5, 0.25, 0.25]


def test_the_interval_is_as_wide_as_theory_says_and_a_paired_one_is_narrower():
    gains = np.random.default_rng(0).integers(1, 8, 400)
    found, better = (Acceptance([[gain] * 5 for gain in each]) for each in (gains, gains + 1))
    margin = 1.96 * gains.std() / 400**0.5  # rounds of one answer are not independent
    assert found.interval() == pytest.approx(
        (found.length - margin, found.length + margin), abs=0.02
    )
    assert better.interval(found) == pytest.approx((1, 1))
