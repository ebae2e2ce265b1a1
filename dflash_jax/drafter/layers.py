"""The pieces of a Qwen3 layer. Weights have torch's names and its [out, in] layout.

A module declares each weight's shape and initialiser, and holds no values until `weights.py` gives
it some: fresh ones, or a stored drafter's.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import ones, zeros
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dflash_jax.kernels import fp8
from dflash_jax.kernels.interface import Kernels
from dflash_jax.kernels.norm import Rotation
from dflash_jax.kernels.products import project

Initializer = Callable[[PRNGKeyArray, tuple[int, ...]], Array]
INITIAL_SIZE = 0.02


def small_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Qwen3's initialisation of a matrix."""
    return INITIAL_SIZE * jax.random.normal(key, shape)


def declare(shape: tuple[int, ...], initializer: Initializer = small_normal) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), initializer=initializer)


def lookup(table: Float[Array, "V n"], tokens: Int[Array, "*shape"]) -> Float[Array, "*shape n"]:
    """Rows of a trained table. A common token's many gradients are summed in float32."""
    return table.astype(jnp.float32)[tokens].astype(table.dtype)


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernels: Kernels,
        bias: bool = False,
        initializer: Initializer = small_normal,
    ) -> None:
        self.weight = declare((outputs, inputs), initializer)
        self.bias = nnx.data(declare((outputs,), zeros) if bias else None)
        self.quantized: fp8.Quantized | None = nnx.data(None)  # the weight, in a step in fp8
        self.kernels = kernels

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        rows = x.reshape(-1, x.shape[-1])
        if self.quantized is None:
            out = project(rows, self.weight[...])
        else:
            out = fp8.linear(self.kernels, rows, self.weight[...], self.quantized)
        out = out if self.bias is None else out + self.bias[...]
        return out.reshape(*x.shape[:-1], -1)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, kernels: Kernels) -> None:
        self.weight = declare((size,), ones)
        self.eps, self.kernels = eps, kernels

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        return self.of_sum(x, None)[1]

    def of_sum(
        self, x: Float[Array, "... H"], update: Float[Array, "... H"] | None
    ) -> tuple[Float[Array, "... H"], Float[Array, "... H"]]:
        """x + update, and its norm."""
        return self.kernels.add_norm(x, update, self.weight[...], self.eps)

    def then_rotate(
        self, x: Float[Array, "... heads D"], rotation: Rotation
    ) -> Float[Array, "... heads D"]:
        """The norm of each head, then RoPE."""
        return self.kernels.norm_rotate(x, self.weight[...], rotation, self.eps)


class MLP(nnx.Module):
    def __init__(self, size: int, width: int, kernels: Kernels) -> None:
        self.gate_proj = Linear(size, width, kernels)
        self.up_proj = Linear(size, width, kernels)
        self.down_proj = Linear(width, size, kernels)
        self.kernels = kernels

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        parts = self.gate_proj, self.up_proj, self.down_proj
        if quantized := [part.quantized for part in parts if part.quantized is not None]:
            rows, weights = x.reshape(-1, x.shape[-1]), [part.weight[...] for part in parts]
            return fp8.swiglu(self.kernels, rows, weights, quantized).reshape(x.shape)
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))
