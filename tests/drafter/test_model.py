"""Training sees no more than serving, and the shortcuts change nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dflash_jax.drafter.anchors import labels_at
from dflash_jax.drafter.layers import lookup
from dflash_jax.drafter.objective import Objective, block_loss, draft_states
from dflash_jax.drafter.weights import build_drafter
from tests.numeric import (
    SPEC,
    assert_close,
    assert_equal,
    random_weights,
    weights_of,
    with_gradients,
)
from tests.steps import frozen_for

WEIGHTS, FROZEN = random_weights(SPEC), jax.device_put(frozen_for(SPEC))


def document(length, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(length, SPEC.feature_size)).astype(np.float32)
    return features, rng.integers(90, size=length), np.arange(length)


@jax.jit
def states(features, tokens, positions, anchors):
    drafter = build_drafter(SPEC, WEIGHTS)
    return draft_states(drafter, FROZEN.embedding, features, tokens, positions, anchors)


def test_a_block_sees_features_before_its_anchor_only():
    (features, tokens, positions), anchor = document(12), np.array([5])
    before = states(features, tokens, positions, anchor)
    features, later_tokens = features.copy(), np.r_[tokens[:6], tokens[6:] + 1]
    features[5:] = document(7, seed=1)[0]
    assert_equal(states(features, later_tokens, positions, anchor), before)
    features[4] += 1
    assert (np.abs(states(features, tokens, positions, anchor) - before).max(-1) > 1e-3).all()
    labels = labels_at(anchor, jnp.array(tokens), jnp.ones(12, bool), jnp.array(positions), 3)
    assert labels.tokens.tolist() == [tokens[6:9].tolist()] and labels.counted.all()


def test_each_block_equals_a_run_with_its_anchor_alone():
    pack = document(12)
    alone = np.concatenate([states(*pack, np.array([anchor])) for anchor in (3, 4, 5)])
    assert_close(states(*pack, np.array([3, 4, 5])), alone, 1e-5)


def test_a_document_has_the_same_loss_wherever_it_is_packed():
    @jax.jit
    def loss(documents, anchors):
        features, tokens, positions = map(jnp.concatenate, zip(*documents, strict=True))
        labels = labels_at(anchors, tokens, jnp.ones(len(tokens), bool), positions, 3)
        hidden = states(features, tokens, positions, anchors)
        drafter = build_drafter(SPEC, WEIGHTS)
        return block_loss(Objective(), drafter, hidden, FROZEN.head, labels, features)[0]

    b, anchors = document(12), np.array([0, 4, 9, 10])
    alone = loss([b], anchors)
    for seed in (1, 2):
        assert_close(loss([document(9, seed), b, document(5, seed)], anchors + 9), alone, 1e-5)


@pytest.mark.parametrize("remat", [False, True])
def test_the_shortcuts_equal_the_plain_model(kernels, remat):
    if kernels.name == "hopper":
        pytest.skip("it only takes bf16")
    features, tokens, positions = map(jnp.array, document(30))
    anchors = jnp.array([0, 7, 8, 28, 30])

    def fast(weights):
        drafter = build_drafter(SPEC, weights, kernels)
        pack = features, tokens, positions, anchors
        return draft_states(drafter, FROZEN.embedding, *pack, remat)

    def plain(weights):
        ids = jnp.full((5, 4), SPEC.mask_token_id).at[:, 0].set(tokens[jnp.minimum(anchors, 29)])
        drafter = build_drafter(SPEC, weights)
        return drafter(features, positions, anchors, FROZEN.embedding[ids])[:, 1:]

    cotangent = np.random.default_rng(0).normal(size=(5, 3, 32)).astype(np.float32)
    assert_close(*(with_gradients(f, cotangent, WEIGHTS) for f in (fast, plain)), 1e-4)


def test_draft_block_equals_training_and_checks_its_shapes():
    features, tokens, positions = document(12)
    drafter = build_drafter(SPEC, jax.device_put(WEIGHTS))
    assert_equal(weights_of(drafter), WEIGHTS)
    block = FROZEN.embedding[np.array([tokens[5], 96, 96, 96])]
    in_training = states(features, tokens, positions, np.array([5]))[0]
    assert_close(drafter.draft_block(features[:5], block)[1:], in_training, 1e-5)
    with pytest.raises(ValueError, match=r"features must be \[tokens, 64\]"):
        drafter.draft_block(features[:, :32], block)
    with pytest.raises(ValueError, match=r"block must be \[4, 32\]"):
        drafter.draft_block(features, block[:3])


def test_a_tables_gradient_counts_every_use_of_a_token_in_bf16():
    table, tokens = jnp.ones((3, 4), jnp.bfloat16), jnp.zeros(4096, int)
    assert jax.grad(lambda t: lookup(t, tokens).sum())(table)[:, 0].tolist() == [4096, 0, 0]
