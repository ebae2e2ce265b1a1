"""The softmax's numerators over a vocabulary, for every token but the label: plain and fused."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dflash_jax.kernels.attention import Backend
from dflash_jax.kernels.softmax import LOG2_E
from dflash_jax.kernels.triton_call import Ref, pieces_of, triton_call

_F32 = jnp.float32
_REACH = 50.0  # exp of this, times a vocabulary and a weight, is still far below float32's limit
_FP8_SHIFT = -15 / LOG2_E  # a row's largest becomes exactly 2¹⁵; e5m2 holds down to 2⁻³¹ of that


class Rivals(NamedTuple):
    weights: Float[Array, "rows V"]  # exp(logit - shift), and 0 at the label
    total: Float[Array, " rows"]  # their sum
    label: Float[Array, " rows"]  # the label's logit - shift
    peak: Float[Array, " rows"]  # the top logit - shift


def rivals(
    logits: Float[Array, "rows V"], labels: Int[Array, " rows"], dtype: DTypeLike, backend: Backend
) -> Rivals:
    """The shift is any that keeps a row's weights within `dtype`. Not differentiable."""
    offset = _FP8_SHIFT if jnp.dtype(dtype).itemsize == 1 else 0.0
    if backend != "xla":
        return _fused(logits, labels, dtype, offset)
    logits = logits.astype(_F32)
    peak = logits.max(-1)
    shift = peak + offset
    is_label = jnp.arange(logits.shape[1]) == labels[:, None]
    weights = jnp.where(is_label, 0.0, jnp.exp(logits - shift[:, None]))
    label = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0].astype(_F32)
    return Rivals(weights.astype(dtype), weights.sum(-1), label - shift, peak - shift)


def _fused(logits: Array, labels: Array, dtype: DTypeLike, offset: float) -> Rivals:
    """One program a row.

    With float32's range the label's logit serves as the shift, so one pass is enough; only a row
    whose label is hopeless is done again. fp8 has to find the peak first.
    """
    rows, vocabulary = logits.shape
    width = min(8192, 1 << (vocabulary.bit_length() - 1))
    whole, rest = divmod(vocabulary, width)

    def kernel(logits_ref: Ref, labels_ref: Ref, out: Any) -> None:
        row = pl.program_id(0)
        label = labels_ref[row]
        label_logit = logits_ref[row, label].astype(_F32)

        def visit(shift: Array | None, piece: Any) -> tuple[Array, Array]:
            values = logits_ref[row, piece].astype(_F32)
            if shift is None:
                return values, jnp.zeros_like(values)
            is_label = piece.start + jnp.arange(piece.size) == label
            weights = jnp.where(is_label, 0.0, jnp.exp2((values - shift) * LOG2_E))
            out.weights[row, piece] = weights.astype(dtype)
            return values, weights

        def sweep(shift: Array | None) -> tuple[Array, Array]:
            """The peak and the total. Writing runs backwards, to meet what a search left in cache."""

            def chunk(i: Array, carry: Any) -> Any:
                start = (i if shift is None else whole - 1 - i) * width
                values, weights = visit(shift, pl.ds(pl.multiple_of(start, width), width))
                return jnp.maximum(carry[0], values), carry[1] + weights

            parts = [visit(shift, piece) for piece in pieces_of(rest, whole * width)]
            zeros = jnp.zeros(width, _F32)
            parts.append(lax.fori_loop(0, whole, chunk, (zeros - jnp.inf, zeros)))
            peak = functools.reduce(jnp.maximum, [values.max() for values, _ in parts])
            return peak, functools.reduce(jnp.add, [weights.sum() for _, weights in parts])

        def report(shift: Array) -> Array:
            peak, out.total[row] = sweep(shift)
            out.label[row], out.peak[row] = label_logit - shift, peak - shift
            return peak

        if offset:
            report(sweep(None)[0] + offset)
        else:
            peak = report(label_logit)

            @pl.when(peak - label_logit > _REACH)
            def _() -> None:
                report(peak)

    per_row = jax.ShapeDtypeStruct((rows,), _F32)
    outputs = [jax.ShapeDtypeStruct(logits.shape, dtype), per_row, per_row, per_row]
    call = triton_call(lambda x, y, *refs: kernel(x, y, Rivals(*refs)), "rivals", outputs, (rows,), 8)
    return Rivals(*call(logits, labels))
