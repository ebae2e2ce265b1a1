"""Where blocks start in a pack, and what their slots must predict."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray


class Labels(NamedTuple):
    """The S tokens that follow each anchor."""

    tokens: Int[Array, "A S"]
    counted: Bool[Array, "A S"]  # supervised, and in the anchor's document
    previous: Int[Array, "A S"]  # the token before each
    at: Int[Array, "A S"]  # the position of that one


def draw_anchors(
    key: PRNGKeyArray, supervised: Bool[Array, " T"], positions: Int[Array, " T"], count: int
) -> Int[Array, " A"]:
    """Distinct positions a, ascending, with a and a + 1 supervised. Unused ones equal T."""
    tokens = len(supervised)
    next_counts = jnp.pad(supervised[1:] & (positions[1:] > 0), (0, 1))
    candidates = jnp.where(supervised & next_counts, jnp.arange(tokens), tokens)
    lots = jnp.where(candidates < tokens, jax.random.bits(key, (tokens,)) >> 1, jnp.uint32(1 << 31))
    chosen = jax.lax.sort((lots, candidates), num_keys=1)[1][:count]
    return jnp.pad(jnp.sort(chosen), (0, count - len(chosen)), constant_values=tokens)


def labels_at(
    anchors: Int[Array, " A"],
    tokens: Int[Array, " T"],
    supervised: Bool[Array, " T"],
    positions: Int[Array, " T"],
    count: int,
) -> Labels:
    slots = jnp.arange(1, count + 1)
    at = anchors[:, None] + slots
    # A token k places after the anchor shares its document iff k tokens of its own precede it.
    same_document = positions.at[at].get(mode="clip") >= slots
    counted = supervised.at[at].get(mode="fill", fill_value=False) & same_document
    before = jnp.minimum(at - 1, len(tokens) - 1)
    return Labels(tokens.at[at].get(mode="clip"), counted, tokens[before], before)
