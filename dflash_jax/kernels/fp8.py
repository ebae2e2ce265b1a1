"""Matrix products in 8-bit floats, with one dynamic scale per tensor.

Activations and weights are e4m3 and gradients e5m2. cuBLASLt takes fp8 operands only when both are
contracted on their last axis, so a tensor that enters two products is kept in both layouts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

E4M3 = jnp.float8_e4m3fn
E5M2 = jnp.float8_e5m2


class Quantized(NamedTuple):
    """A matrix that is close to `values * scale`."""

    values: Float[Array, "rows columns"]
    transposed: Float[Array, "columns rows"]
    scale: Float[Array, ""]


def quantize(x: Float[Array, "rows columns"], dtype: DTypeLike = E4M3) -> Quantized:
    largest = float(jnp.finfo(dtype).max)
    scale = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30) / largest
    values = (x.astype(jnp.float32) * (1 / scale)).astype(dtype)
    return Quantized(values, values.T, scale)


def product(
    a: Float[Array, "m k"],
    b: Float[Array, "n k"],
    scale: Float[Array, ""],
    dtype: DTypeLike,
    precision: lax.Precision = lax.Precision.DEFAULT,
) -> Float[Array, "m n"]:
    """a·bᵀ·scale. Scaling an operand first would make XLA run the product in bf16."""
    contract_last = (((1,), (1,)), ((), ()))
    out = lax.dot_general(a, b, contract_last, precision, preferred_element_type=dtype)
    return (out * scale).astype(dtype)


@jax.custom_vjp
def linear(
    x: Float[Array, "rows in"], weight: Float[Array, "out in"], quantized: Quantized
) -> Float[Array, "rows out"]:
    """x·weightᵀ, computed from `quantized`. `weight` only receives the gradient."""
    return _forward(x, weight, quantized)[0]


def _forward(x: Array, weight: Array, w: Quantized) -> tuple[Array, Any]:
    rows = quantize(x)
    out = product(rows.values, w.values, rows.scale * w.scale, weight.dtype)
    return out, (rows.transposed, rows.scale, w.transposed, w.scale)


def _backward(saved: Any, d_out: Array) -> tuple[Array, Array, None]:
    x_transposed, x_scale, w_transposed, w_scale = saved
    d = quantize(d_out, E5M2)
    dx = product(d.values, w_transposed, d.scale * w_scale, d_out.dtype)
    dw = product(d.transposed, x_transposed, d.scale * x_scale, d_out.dtype)
    return dx, dw, None


linear.defvjp(_forward, _backward)
