"""A softmax over a pack's labels and a sample of the other tokens, which stands for them all.

It is priority sampling (Duffield, Lund and Thorup, 2007). A token of weight w draws the priority
w / u, with u uniform, and the highest are kept. With t the highest that is not kept, a kept token
counts max(1, t / w) times, which makes any sum over the sample unbiased.

The gradient is still biased, since a token that is left out is not pushed down however likely the
drafter finds it. So a token's weight is its probability in this pack, as the drafter and
any teacher see it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dflash_jax.drafter.subset import Subset
from dflash_jax.kernels.loss.head import LogitTransform
from dflash_jax.kernels.products import einsum

OTHERS = 4096  # at least; places that the labels leave empty go to the others too
PROBES = 512  # at most, of the states that give the weights: each meets the whole head
_EVEN_SHARE = 0.01  # of the weights, so that any token can be drawn


class Sample(NamedTuple):
    """Some rows of a head that has `among`'s."""

    among: Subset
    rows: Int[Array, " K"]
    offsets: Float[Array, " K"]  # to add to their logits: the log of how often each counts

    def tokens_at(self, places: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return self.among.tokens_at(self.rows[places])


def row_weights(
    states: Float[Array, "A H"], head: Float[Array, "V H"], transform: LogitTransform
) -> Float[Array, " V"]:
    """Each row's mean probability after some of these states."""
    probes = jax.lax.stop_gradient(states[:: -(-len(states) // PROBES)])
    logits = transform(einsum("rh,vh->rv", probes, head).astype(jnp.float32))
    return jax.nn.softmax(logits).mean(0) + _EVEN_SHARE / len(head)


def draw_sample(
    key: Array, among: Subset, weights: Float[Array, " V"], labels: Int[Array, "*shape"], size: int
) -> tuple[Sample, Int[Array, "*shape"]]:
    """`size` rows, with all `labels` among them. Also returns the labels' places."""
    whole, weights = len(weights), weights.at[labels].set(jnp.inf)
    priorities, rows = jax.lax.top_k(weights / (1 - jax.random.uniform(key, (whole,))), size + 1)
    rows, threshold = rows[:-1], priorities[-1]
    places = jnp.zeros(whole, jnp.int32).at[rows].set(jnp.arange(size))
    return Sample(among, rows, jnp.log(jnp.maximum(threshold / weights[rows], 1))), places[labels]
