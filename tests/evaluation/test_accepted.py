"""Sifting slots by a few rivals, against the whole head's top token in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dflash_jax.drafter.variants import VARIANTS
from dflash_jax.evaluation import accepted
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.kernels.loss.head import greedy_tokens

ANCHORS, SLOTS, VOCABULARY = 24, 7, 300


def case(seed, right):
    """Whole numbers, whose logits are exact in bf16 and often tie."""
    random = np.random.default_rng(seed)
    states = random.integers(-2, 3, (ANCHORS, SLOTS, 16)).astype(np.float64)
    head = random.integers(-2, 3, (VOCABULARY, 16)).astype(np.float64)
    order = np.argsort(-states @ head.T, kind="stable")
    labels = np.where(random.random((ANCHORS, SLOTS)) < right, order[..., 0], order[..., 1])
    wanted = np.arange(SLOTS) < random.integers(0, 2 * SLOTS, (ANCHORS, 1))
    return states, head, labels, wanted, np.cumprod(wanted & (labels == order[..., 0]), 1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("seed", "right"), list(enumerate([0, 0.4, 0.7, 0.9, 1])))
def test_any_rivals_give_the_whole_heads_verdict(seed, right, dtype):
    states, head, labels, wanted, expected = case(seed, right)
    numbers = jnp.array(states, dtype), jnp.array(head, dtype), labels, wanted
    for rivals in (np.zeros(1, int), labels.ravel(), np.arange(VOCABULARY)):
        np.testing.assert_array_equal(jax.jit(accepted.accepted_slots)(*numbers, rivals), expected)


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_label_that_wins_by_rounding_is_not_sifted_out(where):
    states, head, *_ = case(0, 1)
    states[..., 0], head[:, 0] = 32, 32  # bf16 rounds logits above 1,024 to multiples of 8
    exact = (states @ head.T).argmax(-1)
    states, head = jnp.array(states, jnp.bfloat16), jnp.array(head, jnp.bfloat16)

    def run(function, *arrays):
        return compile_for(jax.jit(function).lower(*arrays), jax.devices(where)[0])(*arrays)

    labels = run(greedy_tokens, states.reshape(-1, 16), head).reshape(exact.shape)
    assert (labels != exact).mean() > 0.1
    wanted, rivals = np.ones(exact.shape, bool), np.arange(VOCABULARY)
    assert run(accepted.accepted_slots, states, head, labels, wanted, rivals).all()


def test_only_slots_that_no_rival_beats_meet_the_whole_head(monkeypatch):
    states, head, labels, wanted, _ = case(0, 0.5)
    rows = []
    monkeypatch.setattr(
        accepted,
        "greedy_tokens",
        lambda own, head: rows.append(len(own)) or greedy_tokens(own, head),
    )
    with jax.disable_jit():
        accepted.accepted_slots(
            *map(jnp.array, (states, head, labels, wanted)), jnp.arange(VOCABULARY)
        )
    assert 0 < sum(rows) <= 2 * ANCHORS


@pytest.mark.parametrize("kind", VARIANTS)
def test_a_kind_with_its_own_draft_is_not_sifted(kind):
    """Sifting takes each slot's top token, and would never call that `choose`."""
    variant = VARIANTS[kind]
    assert variant.independent_slots == (variant.choose is VARIANTS["dflash"].choose)
