"""What the two Hopper attention kernels share."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from dflash_jax.kernels.mosaic import MATRIX, ROWS, Ref, load, spread

KEYS = 128
STAGES = 2


def hide(
    scores: Float[Array, "a b"], ranges: Any, first_query: Array, first_key: Array, key_axis: int
) -> Float[Array, "a b"]:
    """-inf wherever a query does not see a key. `ranges` is a `KeyRanges` of references."""
    keys = plgpu.broadcasted_iota(jnp.int32, scores.shape, key_axis, layout=MATRIX) + first_key
    index = (first_key >= ranges.context).astype(jnp.int32), pl.ds(first_query, ROWS)

    def bound(ref: Ref) -> Array:
        values = load(ref.at[index], layout=MATRIX.reduce(key_axis), optimized=False)
        return spread(values, scores.shape, 1 - key_axis)

    scores = jnp.where(bound(ranges.start) <= keys, scores, -jnp.inf)
    return jnp.where(keys < bound(ranges.stop), scores, -jnp.inf)
