import numpy as np
import pytest

from dflash_jax.evaluation.replay import Acceptance, walk

ANSWER = list(range(10))
PERFECT = np.arange(9)[:, None] + np.arange(1, 4)


def test_a_perfect_drafter_gains_a_block_and_the_last_round_is_cut():
    assert walk(ANSWER, PERFECT) == [4, 4, 1]


def test_a_useless_drafter_gains_one():
    assert walk(ANSWER, -PERFECT) == [1] * 9


def test_a_right_token_after_a_wrong_one_does_not_count():
    assert walk(ANSWER, PERFECT * [1, 0, 1]) == [2, 2, 2, 2, 1]


def test_tau_is_pooled_over_rounds():
    assert walk([5], PERFECT[:0]) == []
    assert Acceptance([[4], [1, 1, 1], []]).length == pytest.approx(7 / 4)
