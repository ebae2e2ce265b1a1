"""The pieces of a Qwen3 layer. Weights have torch's names and its [out, in] layout."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dflash_jax.kernels import fp8
from dflash_jax.kernels.products import einsum


def initial_weight(shape: tuple[int, ...], key: PRNGKeyArray) -> Float[Array, "..."]:
    """Qwen3's initialisation: small normal matrices and unit norm weights."""
    return 0.02 * jax.random.normal(key, shape) if len(shape) == 2 else jnp.ones(shape)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(initial_weight((outputs, inputs), rngs.params()))
        self.quantized: fp8.Quantized | None = nnx.data(None)

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        rows = x.reshape(-1, x.shape[-1])
        if self.quantized is None:
            out = einsum("ri,oi->ro", rows, self.weight[...])
        else:
            out = fp8.linear(rows, self.weight[...], self.quantized)
        return out.reshape(*x.shape[:-1], -1)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.ones(size))
        self.eps = eps

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (wide * self.weight[...]).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, size: int, width: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(size, width, rngs)
        self.up_proj = Linear(size, width, rngs)
        self.down_proj = Linear(width, size, rngs)

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Rotation(NamedTuple):
    """Half-split RoPE at some positions. Angles are float32 whatever the model's precision."""

    cos: Float[Array, "... 1 half"]
    sin: Float[Array, "... 1 half"]

    @classmethod
    def at(cls, positions: Int[Array, "..."], head_dim: int, theta: float) -> "Rotation":
        frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
        angles = positions[..., None, None].astype(jnp.float32) * frequencies.astype(np.float32)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def apply(self, x: Float[Array, "... heads D"]) -> Float[Array, "... heads D"]:
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)
