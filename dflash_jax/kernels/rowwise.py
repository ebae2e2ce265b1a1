"""The work between the matrix products: norms and RoPE.

Each function has a plain form, which is its definition, and a fused one for GPUs that reads and
writes every array once. XLA alone takes two to four passes over them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dflash_jax.kernels import rowwise_triton
from dflash_jax.kernels.attention import Backend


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


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * weight


def add_norm(
    x: Float[Array, "*rows H"],
    update: Float[Array, "*rows H"] | None,
    weight: Float[Array, " H"],
    eps: float,
    backend: Backend,
) -> tuple[Float[Array, "*rows H"], Float[Array, "*rows H"]]:
    """x + update, and its RMSNorm."""
    if backend == "xla":
        x = x if update is None else x + update
        return x, _rms_norm(x, weight, eps).astype(x.dtype)
    rows, updates = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), (x, update))
    total, normed = rowwise_triton.add_norm(rows, updates, weight, eps)
    return total.reshape(x.shape), normed.reshape(x.shape)


def norm_rotate(
    x: Float[Array, "*rows heads D"],
    weight: Float[Array, " D"],
    rotation: Rotation,
    eps: float,
    backend: Backend,
) -> Float[Array, "*rows heads D"]:
    """RMSNorm over each head, then RoPE."""
    dim = x.shape[-1]
    if backend == "xla" or dim.bit_count() != 1:  # Triton's tiles are powers of two
        a, b = jnp.split(_rms_norm(x, weight, eps), 2, axis=-1)
        cos, sin = (part[..., None, :] for part in rotation)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
    cos, sin = (part.reshape(-1, dim // 2) for part in rotation)
    return rowwise_triton.norm_rotate(x.reshape(-1, dim), weight, cos, sin, eps).reshape(x.shape)
