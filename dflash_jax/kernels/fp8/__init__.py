"""Matrix products in 8-bit floats, with one scale per tensor, taken from the tensor itself.

Activations and weights are e4m3 and gradients e5m2. cuBLASLt takes fp8 operands only when both are
contracted on their last axis, so a tensor that enters two products is kept in both layouts.

A back end is a module with the `quantize` and `quantize_results` of `reference.py`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dflash_jax.kernels.interface import Kernels

E4M3 = jnp.float8_e4m3fn
E5M2 = jnp.float8_e5m2

Elementwise = Callable[..., tuple[Array, ...]]


class Quantized(NamedTuple):
    """A matrix that is close to `values * scale`."""

    values: Float[Array, "rows columns"]
    transposed: Float[Array, "columns rows"]
    scale: Float[Array, ""]


def scale_for(peak: Array, dtype: DTypeLike) -> Float[Array, ""]:
    """The least power of two that brings `peak` into range. Such a scale is exact in bf16."""
    ratio = jnp.maximum(peak.astype(jnp.float32), 1e-30) / float(jnp.finfo(dtype).max)
    bits = (lax.bitcast_convert_type(ratio, jnp.uint32) + 0x007FFFFF) & 0x7F800000
    return jnp.where(jnp.isnan(ratio), ratio, lax.bitcast_convert_type(bits, jnp.float32))


def product(
    a: Float[Array, "m k"],
    b: Float[Array, "n k"],
    scale: Float[Array, ""],
    dtype: DTypeLike,
    exact_sum: bool = False,
) -> Float[Array, "m n"]:
    """a·bᵀ·scale. XLA folds a scale of the output's own dtype into the cuBLASLt call."""
    contract_last = (((1,), (1,)), ((), ()))
    precision = lax.Precision.HIGHEST if exact_sum else lax.Precision.DEFAULT
    out = lax.dot_general(a, b, contract_last, precision, preferred_element_type=dtype)
    return out * scale.astype(dtype)


def _apply(x: Quantized, w: Quantized) -> Array:
    return product(x.values, w.values, x.scale * w.scale, jnp.bfloat16)


def _gradients(x: Quantized, w: Quantized, d_out: Quantized) -> tuple[Array, Array]:
    return (
        product(d_out.values, w.transposed, d_out.scale * w.scale, jnp.bfloat16),
        product(d_out.transposed, x.transposed, d_out.scale * x.scale, jnp.bfloat16),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def linear(
    kernels: Kernels,
    x: Float[Array, "rows in"],
    weight: Float[Array, "out in"],
    quantized: Quantized,
) -> Float[Array, "rows out"]:
    """x·weightᵀ in bf16, computed from `quantized`. `weight` only receives the gradient."""
    return _linear_forward(kernels, x, weight, quantized)[0]


def _linear_forward(kernels: Kernels, x: Array, weight: Array, w: Quantized) -> tuple[Array, Any]:
    rows = kernels.quantize(x, E4M3)
    return _apply(rows, w), (rows, w)


def _linear_backward(kernels: Kernels, saved: Any, d_out: Array) -> tuple[Array, Array, None]:
    x, w = saved
    dx, d_weight = _gradients(x, w, kernels.quantize(d_out, E5M2))
    return dx, d_weight, None


linear.defvjp(_linear_forward, _linear_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def swiglu(
    kernels: Kernels, x: Float[Array, "rows H"], weights: list[Array], quantized: list[Quantized]
) -> Float[Array, "rows H"]:
    """down(silu(gate(x))·up(x)) as three `linear`s give it, for weights [gate, up, down]."""
    return _swiglu_forward(kernels, x, weights, quantized)[0]


def gate_rows(gate: Array, up: Array) -> tuple[Array]:
    return (gate * jax.nn.sigmoid(gate) * up,)


def gate_gradients(gate: Array, up: Array, d_out: Array) -> tuple[Array, Array]:
    sigmoid = jax.nn.sigmoid(gate)
    return d_out * up * sigmoid * (1 + gate * (1 - sigmoid)), d_out * gate * sigmoid


def _swiglu_forward(
    kernels: Kernels, x: Array, weights: list[Array], w: list[Quantized]
) -> tuple[Array, Any]:
    rows = kernels.quantize(x, E4M3)
    wide = [_apply(rows, w[0]), _apply(rows, w[1])]
    [gated] = kernels.quantize_results(gate_rows, wide, E4M3)
    return _apply(gated, w[2]), (rows, wide, gated, w)


def _swiglu_backward(kernels: Kernels, saved: Any, d_out: Array) -> tuple[Array, list[Array], None]:
    rows, wide, gated, w = saved
    d_gated, d_down = _gradients(gated, w[2], kernels.quantize(d_out, E5M2))
    d_wide = kernels.quantize_results(gate_gradients, [*wide, d_gated], E5M2)
    (dx_gate, d_gate), (dx_up, d_up) = (_gradients(rows, w[i], d_wide[i]) for i in range(2))
    return dx_gate + dx_up, [d_gate, d_up, d_down], None


swiglu.defvjp(_swiglu_forward, _swiglu_backward)
