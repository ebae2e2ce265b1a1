"""The order in which batches are reused."""

import collections
import itertools

import numpy as np
import pytest

from dflash_jax.data.echo import uses


def first(count, reuse, window, batches):
    return list(itertools.islice(uses(reuse, window, lambda n: n < batches), count))


def test_without_reuse_a_step_takes_the_batch_of_its_number():
    assert [use.batch for use in first(25, 1, 0, 7)] == list(range(25))


@pytest.mark.parametrize("seed", range(20))
def test_a_pass_uses_each_batch_so_often_and_never_holds_more_than_the_window(seed):
    dice = np.random.default_rng(seed)
    batches, window = dice.integers(1, 200, 2).tolist()
    reuse = [6, 2, dice.uniform(1, 6)][seed % 3]
    *one_pass, next_pass = first(int(batches * reuse) + 1, reuse, window, batches)
    counts = collections.Counter(use.batch for use in one_pass)
    assert sorted(counts) == list(range(batches)) and next_pass.batch == batches
    assert set(counts.values()) <= {np.floor(reuse), np.ceil(reuse)}
    held = set()
    for batch, is_last in one_pass:
        held.add(batch)
        counts[batch] -= 1
        assert len(held) <= window and is_last == (not counts[batch])
        held -= {batch} if is_last else set()


def test_uses_lie_a_window_apart_and_new_batches_enter_evenly():
    steps = collections.defaultdict(list)
    for step, use in enumerate(first(6000, 6, 101, 1000)):
        steps[use.batch].append(step)
    assert np.diff([steps[batch] for batch in range(200, 800)]).min() > 100
    assert set(np.diff([steps[batch][0] for batch in range(200, 800)])) == {6}


def test_a_batch_is_asked_for_only_when_it_is_next():
    asked = []
    for use in itertools.islice(uses(3, 9, lambda n: asked.append(n) or True), 100):
        assert use.batch <= asked[-1] and asked == list(range(len(asked)))
    assert len(asked) == 1 + max(use.batch for use in first(100, 3, 9, 1000))
