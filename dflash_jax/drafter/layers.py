"""The pieces of a Qwen3 layer. Weights have torch's names and its [out, in] layout."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dflash_jax.kernels import fp8
from dflash_jax.kernels.attention import Backend
from dflash_jax.kernels.products import einsum
from dflash_jax.kernels.rowwise import Rotation, add_norm, norm_rotate


def initial_weight(shape: tuple[int, ...], key: PRNGKeyArray) -> Float[Array, "..."]:
    """Qwen3's initialisation: small normal matrices and unit norm weights."""
    return 0.02 * jax.random.normal(key, shape) if len(shape) == 2 else jnp.ones(shape)


def lookup(table: Float[Array, "V n"], tokens: Int[Array, "*shape"]) -> Float[Array, "*shape n"]:
    """Rows of a trained table. A common token's many gradients are summed in float32."""
    return table.astype(jnp.float32)[tokens].astype(table.dtype)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False) -> None:
        self.weight = nnx.Param(initial_weight((outputs, inputs), rngs.params()))
        self.bias = nnx.data(nnx.Param(jnp.zeros(outputs)) if bias else None)
        self.quantized: fp8.Quantized | None = nnx.data(None)

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        rows = x.reshape(-1, x.shape[-1])
        if self.quantized is None:
            out = einsum("ri,oi->ro", rows, self.weight[...])
        else:
            out = fp8.linear(rows, self.weight[...], self.quantized)
        out = out if self.bias is None else out + self.bias[...]
        return out.reshape(*x.shape[:-1], -1)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.ones(size))
        self.eps = eps

    def __call__(
        self, x: Float[Array, "... H"], update: Float[Array, "... H"] | None, backend: Backend
    ) -> tuple[Float[Array, "... H"], Float[Array, "... H"]]:
        """x + update, and its norm. One kernel does both, so a sublayer's output waits for it."""
        return add_norm(x, update, self.weight[...], self.eps, backend)

    def rotated(
        self, x: Float[Array, "... heads D"], rotation: Rotation, backend: Backend
    ) -> Float[Array, "... heads D"]:
        return norm_rotate(x, self.weight[...], rotation, self.eps, backend)


class MLP(nnx.Module):
    def __init__(self, size: int, width: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(size, width, rngs)
        self.up_proj = Linear(size, width, rngs)
        self.down_proj = Linear(width, size, rngs)

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        parts = self.gate_proj, self.up_proj, self.down_proj
        if quantized := [part.quantized for part in parts if part.quantized is not None]:
            weights = [part.weight[...] for part in parts]
            return fp8.swiglu(x.reshape(-1, x.shape[-1]), weights, quantized).reshape(x.shape)
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))
