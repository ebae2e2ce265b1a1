"""Casting to fp8 in plain JAX: its definition, and what the `xla` back end runs."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dflash_jax.kernels.fp8 import Elementwise, Quantized, scale_for


def quantize(x: Float[Array, "rows columns"], dtype: DTypeLike) -> Quantized:
    scale = scale_for(jnp.abs(x).max(), dtype)
    values = (x.astype(jnp.float32) * (1 / scale)).astype(dtype)
    return Quantized(values, values.T, scale)


def quantize_results(
    function: Elementwise, inputs: list[Float[Array, "rows columns"]], dtype: DTypeLike
) -> list[Quantized]:
    """Each result of an elementwise function, which is computed in float32."""
    return [quantize(y, dtype) for y in function(*(x.astype(jnp.float32) for x in inputs))]
