"""Attention with a queries × keys matrix. For checks and pictures only: no back end runs this."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dflash_jax.kernels.attention import Keys
from dflash_jax.kernels.products import einsum
from dflash_jax.kernels.ranges import KeyRanges


def dense_weights(q: Float[Array, "Q N D"], keys: Keys, ranges: KeyRanges) -> Float[Array, "N Q K"]:
    """Attention's weights as a queries × keys matrix."""
    k = jnp.repeat(jnp.concatenate(keys), q.shape[1] // keys[0].shape[1], axis=1)
    scores = einsum("qnd,knd->nqk", q, k) * q.shape[-1] ** -0.5
    return jax.nn.softmax(scores, where=ranges.sees(jnp.arange(len(k))))


def dense_attention(
    q: Float[Array, "Q N D"], keys: Keys, values: Keys, ranges: KeyRanges
) -> Float[Array, "Q N D"]:
    """What every back end computes, from `dense_weights`."""
    v = jnp.repeat(jnp.concatenate(values), q.shape[1] // values[0].shape[1], axis=1)
    return einsum("nqk,knd->qnd", dense_weights(q, keys, ranges), v)
