"""Products with the frozen head, a chunk of rows at a time, so that all logits never exist."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.kernels import fp8
from dflash_jax.kernels.products import einsum

Head = Float[Array, "V H"] | fp8.Quantized

CHUNK_LOGITS = 300_000_000  # 600 MB in bf16, and enough rows to keep a GPU's product efficient


def _by_chunks(function: Callable[..., Any], head: Head, *arrays: Array) -> Any:
    rows = len(arrays[0])
    vocabulary = len(head.values if isinstance(head, fp8.Quantized) else head)
    chunks = min(rows, -(-rows * vocabulary // CHUNK_LOGITS))
    if chunks == 1:
        return function(*arrays)
    size = -(-rows // chunks)
    size += -size % min(128, 1 << (size.bit_length() - 1))

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, -rows % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, size, *x.shape[1:])

    results = lax.map(lambda chunk: function(*chunk), [split(x) for x in arrays])
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], results)


def _logits(hidden: Float[Array, "rows H"], head: Head) -> Float[Array, "rows V"]:
    if isinstance(head, fp8.Quantized):
        rows = fp8.quantize(hidden)
        return fp8.product(rows.values, head.values, rows.scale * head.scale, hidden.dtype)
    return einsum("rh,vh->rv", hidden, head)


def greedy_tokens(hidden: Float[Array, "rows H"], head: Head) -> Int[Array, " rows"]:
    return _by_chunks(lambda rows: _logits(rows, head).argmax(-1), head, hidden)


@jax.custom_vjp
def cross_entropy(
    hidden: Float[Array, "rows H"], head: Head, labels: Int[Array, " rows"]
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's loss, and whether its label has the top logit. The head gets no gradient."""
    return _forward(hidden, head, labels)[0]


def _forward(hidden: Array, head: Head, labels: Array) -> tuple[tuple[Array, Array], Array]:
    """The head is frozen, so ∂loss/∂hidden is formed here: two products and no recomputation."""

    def chunk(hidden: Array, labels: Array) -> tuple[Array, Array, Array]:
        logits = _logits(hidden, head)
        peak = logits.max(-1).astype(jnp.float32)
        label_logit = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0].astype(jnp.float32)
        # The label is kept out of the low-precision product: where it takes nearly all the mass,
        # the gradient is a small difference that rounding would swamp.
        is_label = jnp.arange(logits.shape[1]) == labels[:, None]
        others = jnp.where(is_label, 0.0, jnp.exp(logits.astype(jnp.float32) - peak[:, None]))
        rest = others.sum(-1)
        total = rest + jnp.exp(label_logit - peak)
        mixed, label_rows = _mix(others, head, labels)
        slope = (mixed - rest[:, None] * label_rows) / total[:, None]
        return jnp.log(total) + peak - label_logit, label_logit == peak, slope.astype(hidden.dtype)

    loss, hit, slope = _by_chunks(chunk, head, hidden, labels)
    return (loss, hit), slope


def _mix(weights: Float[Array, "rows V"], head: Head, labels: Array) -> tuple[Array, Array]:
    """weights·head for weights in [0, 1], and the head's row of each label, both in float32."""
    if not isinstance(head, fp8.Quantized):
        mixed = einsum("rv,vh->rh", weights.astype(head.dtype), head, jnp.float32)
        return mixed, head[labels].astype(jnp.float32)
    # e5m2 reaches down to 2⁻³¹ of the peak, and the sum over a whole vocabulary needs the full
    # accumulator that HIGHEST selects.
    top = 2.0**15
    values = (weights * top).astype(fp8.E5M2)
    mixed = fp8.product(
        values, head.transposed, head.scale / top, jnp.float32, lax.Precision.HIGHEST
    )
    return mixed, head.values[labels].astype(jnp.float32) * head.scale


def _backward(slope: Array, cotangents: Any) -> tuple[Array, None, None]:
    return (cotangents[0][:, None] * slope).astype(slope.dtype), None, None


cross_entropy.defvjp(_forward, _backward)
