import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_jax.drafter.anchors import draw_anchors, labels_at
from dflash_jax.drafter.objective import default_gamma
from dflash_jax.drafter.spec import default_taps
from dflash_jax.errors import UserError
from tests.numeric import spec_with

draw = jax.jit(draw_anchors, static_argnums=3)
label = jax.jit(labels_at, static_argnums=4)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    supervised=st.lists(st.booleans(), min_size=24, max_size=24).map(np.array),
    cuts=st.sets(st.integers(1, 23), max_size=5),
    count=st.sampled_from([3, 30]),
    seed=st.integers(0, 99),
)
def test_anchors_and_labels_follow_the_rules(supervised, cuts, count, seed):
    lengths = np.diff([0, *sorted(cuts), 24])
    document = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.concatenate([np.arange(n) for n in lengths])

    def counts(a, k):
        return a + k < 24 and supervised[a + k] and document[a + k] == document[a]

    allowed = {a for a in range(24) if counts(a, 0) and counts(a, 1)}
    anchors = draw(jax.random.key(seed), supervised, positions, count).tolist()
    real = anchors[: min(count, len(allowed))]
    assert real == sorted(set(real) & allowed) and set(anchors[len(real) :]) <= {24}
    labels = label(np.array(anchors), np.arange(24) + 100, supervised, positions, 4)
    for a, tokens, counted in zip(anchors, *map(np.asarray, labels[:2]), strict=True):
        assert counted.tolist() == [counts(a, k) for k in range(1, 5)]
        assert (tokens == 100 + a + np.arange(1, 5))[counted].all()


def test_anchors_are_uniform():
    keys = jax.random.split(jax.random.key(0), 4000)
    drawn = jax.vmap(lambda key: draw_anchors(key, jnp.ones(11, bool), jnp.arange(11), 3))(keys)
    np.testing.assert_allclose(np.bincount(np.ravel(drawn)) / 4000, [0.3] * 10, atol=0.03)


def test_defaults_are_the_papers():
    assert [default_gamma(block) for block in (16, 10, 8)] == [7, 5, 4]
    assert default_taps(36, 5) == (1, 9, 17, 25, 33)
    assert default_taps(64, 5) == (1, 16, 31, 46, 61)
    assert default_taps(36, 1) == (18,)


@pytest.mark.parametrize("depth", range(2, 9))
@pytest.mark.parametrize("count", [1, 2, 5])
def test_default_taps_suit_a_shallow_target(depth, count):
    taps = default_taps(depth, count)
    assert 1 <= len(spec_with(target_layers=taps, target_depth=depth).target_layers) <= count


@pytest.mark.parametrize("taps", [(3,), (-1,), (2, 0), (1, 1), ()])
def test_the_last_layer_and_disorder_are_refused(taps):
    with pytest.raises(UserError, match="target_layers"):
        spec_with(target_layers=taps)
