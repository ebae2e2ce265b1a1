"""The norms in plain JAX: their definition, and what the `xla` back end runs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dflash_jax.kernels.norm import Rotation


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * weight


def add_norm(
    x: Float[Array, "*rows H"],
    update: Float[Array, "*rows H"] | None,
    weight: Float[Array, " H"],
    eps: float,
) -> tuple[Float[Array, "*rows H"], Float[Array, "*rows H"]]:
    """x + update, and its RMSNorm."""
    x = x if update is None else x + update
    return x, _rms_norm(x, weight, eps).astype(x.dtype)


def norm_rotate(
    x: Float[Array, "*rows heads D"], weight: Float[Array, " D"], rotation: Rotation, eps: float
) -> Float[Array, "*rows heads D"]:
    """RMSNorm over each head, then RoPE."""
    a, b = jnp.split(_rms_norm(x, weight, eps), 2, axis=-1)
    cos, sin = (part[..., None, :] for part in rotation)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
