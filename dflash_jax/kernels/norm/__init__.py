"""The work between the matrix products: RMSNorm, with a residual sum before it or RoPE after it.

A back end is a module with the `add_norm` and `norm_rotate` of `reference.py`. The fused ones read
and write every array once, where XLA alone takes two to four passes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


class Rotation(NamedTuple):
    """Half-split RoPE at some positions. Angles are float32 whatever the model's precision."""

    cos: Float[Array, "*rows half"]
    sin: Float[Array, "*rows half"]

    @classmethod
    def at(
        cls, positions: Int[Array, "*rows"], frequencies: Float[np.ndarray, " half"], gain: float
    ) -> "Rotation":
        angles = positions[..., None].astype(jnp.float32) * frequencies.astype(np.float32)
        return cls(gain * jnp.cos(angles), gain * jnp.sin(angles))
