"""Which tokens of a plain drafter's block are accepted, with little of the head's work.

A round ends at its first wrong token, and one token that outscores the true one shows a slot to be
wrong. So a few rivals sift the slots, and only those still standing meet the whole head.
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.drafter.scoring import dots
from dflash_jax.kernels.loss.head import greedy_tokens, wide_logits


def _rounded(logits: Float[Array, " rows"], dtype: DTypeLike) -> Float[Array, " rows"]:
    """The compiler would be free to skip a cast."""
    bits = jnp.finfo(dtype)
    return lax.reduce_precision(logits, bits.nexp, bits.nmant)


def accepted_slots(
    states: Float[Array, "A S H"],
    head: Float[Array, "V H"],
    labels: Int[Array, "A S"],
    wanted: Bool[Array, "A S"],
    rivals: Int[Array, " R"],
) -> Bool[Array, "A S"]:
    """Whether a slot and all before it are wanted, and have their label as the top row.

    `rivals` are rows of the head. They decide only how long this takes.
    """
    anchors, slots = labels.shape
    states, labels = states.reshape(anchors * slots, -1), labels.ravel()

    def unbroken(right: Bool[Array, " rows"]) -> Bool[Array, "A S"]:
        return jnp.cumprod(right.reshape(anchors, slots), axis=1).astype(bool)

    others = jnp.where(rivals == labels[:, None], -jnp.inf, wide_logits(states, head[rivals]))
    own = dots(states, head[labels, None])[:, 0]
    # Logits that round to the same number tie in the whole head too, where the first row wins.
    beaten = _rounded(others.max(-1), states.dtype) > _rounded(own, states.dtype)
    standing = unbroken(wanted.ravel() & ~beaten).ravel()
    queue = jnp.nonzero(standing, size=len(standing), fill_value=len(standing))[0]
    queue = queue.reshape(slots, anchors)

    def verify(turn: Int[Array, ""], right: Bool[Array, " rows"]) -> Bool[Array, " rows"]:
        own, label = (x.at[queue[turn]].get(mode="clip") for x in (states, labels))
        return right.at[queue[turn]].set(greedy_tokens(own, head) == label, mode="drop")

    turns = -(-standing.sum() // anchors)
    return unbroken(lax.fori_loop(0, turns, verify, jnp.zeros_like(standing)))
