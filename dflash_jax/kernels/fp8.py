"""Matrix products in 8-bit floats, with one scale per tensor, taken from the tensor itself.

Activations and weights are e4m3 and gradients e5m2. cuBLASLt takes fp8 operands only when both are
contracted on their last axis, so a tensor that enters two products is kept in both layouts.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dflash_jax.kernels import fp8_cast
from dflash_jax.kernels.attention import Backend

E4M3 = jnp.float8_e4m3fn
E5M2 = jnp.float8_e5m2

_GUESS_FROM = 1 << 24  # entries from which a pass to find the peak costs more than a guess
_SAMPLE = 61  # a prime, so that the sampled rows fall on every slot of a block
_HEADROOM = {"float8_e4m3fn": 4.0, "float8_e5m2": 64.0}  # e5m2 has range to spare


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix that is close to `values * scale`."""

    values: Float[Array, "rows columns"]
    transposed: Float[Array, "columns rows"]
    scale: Float[Array, ""]
    backend: Backend = dataclasses.field(metadata={"static": True})  # also for what it multiplies


def scale_for(peak: Array, dtype: DTypeLike) -> Float[Array, ""]:
    """The least power of two that brings `peak` into range. Such a scale is exact in bf16."""
    ratio = jnp.maximum(peak.astype(jnp.float32), 1e-30) / float(jnp.finfo(dtype).max)
    bits = (lax.bitcast_convert_type(ratio, jnp.uint32) + 0x007FFFFF) & 0x7F800000
    return jnp.where(jnp.isnan(ratio), ratio, lax.bitcast_convert_type(bits, jnp.float32))


def quantize(x: Float[Array, "rows columns"], dtype: DTypeLike, backend: Backend) -> Quantized:
    if _fusable(x, backend) and x.size >= _GUESS_FROM:
        return _quantize_results(_same, [x], dtype, backend)[0]
    scale = scale_for(jnp.abs(x).max(), dtype)
    if not _fusable(x, backend):
        values = (x.astype(jnp.float32) * (1 / scale)).astype(dtype)
        return Quantized(values, values.T, scale, backend)
    [(values, transposed, _)] = fp8_cast.cast(_same, dtype, [x], scale[None])
    return Quantized(values, transposed, scale, backend)


def _same(x: Array) -> tuple[Array]:
    return (x,)


def _fusable(x: Array, backend: Backend) -> bool:
    return backend != "xla" and not any(size % fp8_cast.TILE for size in x.shape)


def _quantize_results(
    function: fp8_cast.Elementwise, inputs: list[Array], dtype: DTypeLike, backend: Backend
) -> list[Quantized]:
    """The results of an elementwise function, which a GPU never writes in higher precision.

    Their scales are guessed from some of the rows. If a result turns out not to fit, it is cast
    again, so nothing is ever clipped.
    """

    def of(arrays: list[Array]) -> tuple[Array, ...]:
        return function(*(x.astype(jnp.float32) for x in arrays))

    def scales_for(results: Iterable[Array], headroom: float = 1.0) -> Array:
        return scale_for(jnp.stack([jnp.abs(x).max() for x in results]) * headroom, dtype)

    if not _fusable(inputs[0], backend):
        return [quantize(result, dtype, backend) for result in of(inputs)]
    guess = scales_for(of([x[::_SAMPLE] for x in inputs]), _HEADROOM[jnp.dtype(dtype).name])
    first = fp8_cast.cast(function, dtype, inputs, guess)
    needed = scales_for(peaks for _, _, peaks in first)
    fits = (needed <= guess).all()
    scales = jnp.where(fits, guess, needed)
    final = fp8_cast.cast(function, dtype, inputs, scales, (fits, first))
    return [
        Quantized(cast[0], cast[1], scale, backend)
        for cast, scale in zip(final, scales, strict=True)
    ]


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


@jax.custom_vjp
def linear(
    x: Float[Array, "rows in"], weight: Float[Array, "out in"], quantized: Quantized
) -> Float[Array, "rows out"]:
    """x·weightᵀ in bf16, computed from `quantized`. `weight` only receives the gradient."""
    return _linear_forward(x, weight, quantized)[0]


def _linear_forward(x: Array, weight: Array, w: Quantized) -> tuple[Array, Any]:
    rows = quantize(x, E4M3, w.backend)
    return _apply(rows, w), (rows, w)


def _linear_backward(saved: Any, d_out: Array) -> tuple[Array, Array, None]:
    x, w = saved
    return *_gradients(x, w, quantize(d_out, E5M2, w.backend)), None


linear.defvjp(_linear_forward, _linear_backward)


@jax.custom_vjp
def swiglu(
    x: Float[Array, "rows H"], weights: list[Array], quantized: list[Quantized]
) -> Float[Array, "rows H"]:
    """down(silu(gate(x))·up(x)) as three `linear`s give it, for weights [gate, up, down]."""
    return _swiglu_forward(x, weights, quantized)[0]


def _gated(gate: Array, up: Array) -> tuple[Array]:
    return (gate * jax.nn.sigmoid(gate) * up,)


def _gated_gradients(gate: Array, up: Array, d_out: Array) -> tuple[Array, Array]:
    sigmoid = jax.nn.sigmoid(gate)
    return d_out * up * sigmoid * (1 + gate * (1 - sigmoid)), d_out * gate * sigmoid


def _swiglu_forward(x: Array, weights: list[Array], w: list[Quantized]) -> tuple[Array, Any]:
    rows = quantize(x, E4M3, w[0].backend)
    wide = [_apply(rows, w[0]), _apply(rows, w[1])]
    [gated] = _quantize_results(_gated, wide, E4M3, rows.backend)
    return _apply(gated, w[2]), (rows, wide, gated, w)


def _swiglu_backward(saved: Any, d_out: Array) -> tuple[Array, list[Array], None]:
    rows, wide, gated, w = saved
    d_gated, d_down = _gradients(gated, w[2], quantize(d_out, E5M2, rows.backend))
    d_wide = _quantize_results(_gated_gradients, [*wide, d_gated], E5M2, rows.backend)
    (dx_gate, d_gate), (dx_up, d_up) = (_gradients(rows, w[i], d_wide[i]) for i in range(2))
    return dx_gate + dx_up, [d_gate, d_up, d_down], None


swiglu.defvjp(_swiglu_forward, _swiglu_backward)
