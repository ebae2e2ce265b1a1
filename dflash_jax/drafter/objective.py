"""From a pack and its anchors to drafted tokens, or to a loss."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dflash_jax.drafter.anchors import Labels
from dflash_jax.drafter.model import Drafter, MaskedBlocks
from dflash_jax.kernels.attention import Backend
from dflash_jax.kernels.vocabulary import Head, cross_entropy


class Frozen(NamedTuple):
    """The target's own matrices."""

    embedding: Float[Array, "V H"]
    head: Head


def default_gamma(block_size: int) -> float:
    """The paper's 4, 5 and 7 at blocks of 8, 10 and 16, and a power law through them elsewhere."""
    return float(round(4 * math.pow(block_size / 8, 0.807)))


def slot_weights(labels: Labels, gamma: float) -> Float[Array, "A B-1"]:
    """exp(-(k - 1) / γ) for slot k: a late slot only pays if all before it were accepted."""
    return labels.counted * jnp.exp(-jnp.arange(labels.counted.shape[-1]) / gamma)


def draft_states(
    drafter: Drafter,
    embedding: Float[Array, "V H"],
    features: Float[Array, "T F"],
    tokens: Int[Array, " T"],
    positions: Int[Array, " T"],
    anchors: Int[Array, " A"],
    backend: Backend,
    remat: bool = False,
) -> Float[Array, "A B-1 H"]:
    """The states from which slots 1 and up are predicted."""
    spec, dtype = drafter.spec, drafter.fc.weight.dtype
    ids = jnp.append(tokens.at[anchors].get(mode="clip"), spec.mask_token_id)
    blocks = MaskedBlocks((embedding[ids] * spec.embedding_scale).astype(dtype))
    features = features.astype(dtype)
    return drafter(features, positions, anchors, blocks, first_slot=1, backend=backend, remat=remat)


def block_loss(
    states: Float[Array, "A B-1 H"],
    head: Head,
    labels: Labels,
    weights: Float[Array, "A B-1"],
    backend: Backend,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The weighted sum of cross-entropies, and how many slots verification would accept."""
    loss, hit = cross_entropy(
        states.reshape(-1, states.shape[-1]), head, labels.tokens.ravel(), backend
    )
    accepted = jnp.cumprod(hit.reshape(weights.shape) & labels.counted, axis=1)
    return jnp.sum(loss * weights.ravel()), accepted.sum(dtype=jnp.float32)
