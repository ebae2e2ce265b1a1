"""Products with the frozen head, a chunk of rows at a time, so that all logits never exist."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.kernels import fp8
from dflash_jax.kernels.attention import Backend
from dflash_jax.kernels.products import einsum
from dflash_jax.kernels.rivals import rivals

Head = Float[Array, "V H"] | fp8.Quantized

CHUNK_LOGITS = 240_000_000  # 480 MB in bf16, and enough rows to keep a GPU's product efficient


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
        rows = fp8.quantize(hidden, fp8.E4M3, head.backend)
        return fp8.product(rows.values, head.values, rows.scale * head.scale, hidden.dtype)
    return einsum("rh,vh->rv", hidden, head)


def greedy_tokens(hidden: Float[Array, "rows H"], head: Float[Array, "V H"]) -> Int[Array, " rows"]:
    return _by_chunks(lambda rows: _logits(rows, head).argmax(-1), head, hidden)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def cross_entropy(
    hidden: Float[Array, "rows H"], head: Head, labels: Int[Array, " rows"], backend: Backend
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's loss, and whether its label has the top logit. The head gets no gradient."""
    return _forward(hidden, head, labels, backend)[0]


def _forward(hidden: Array, head: Head, labels: Array, backend: Backend) -> Any:
    """The head is frozen, so ∂loss/∂hidden is formed here: two products and no recomputation.

    The label is kept out of the second product. Where it takes nearly all the mass, the gradient is
    a small difference that rounding would swamp.
    """
    dtype = fp8.E5M2 if isinstance(head, fp8.Quantized) else hidden.dtype

    def chunk(hidden: Array, labels: Array) -> tuple[Array, Array, Array]:
        others = rivals(_logits(hidden, head), labels, dtype, backend)
        total = others.total + jnp.exp(others.label)
        mixed, label_rows = (x.astype(jnp.float32) for x in _mix(others.weights, head, labels))
        slope = (mixed - others.total[:, None] * label_rows) / total[:, None]
        return (
            jnp.log(total) - others.label,
            others.label == others.peak,
            slope.astype(hidden.dtype),
        )

    loss, hit, slope = _by_chunks(chunk, head, hidden, labels)
    return (loss, hit), slope


def _mix(weights: Float[Array, "rows V"], head: Head, labels: Array) -> tuple[Array, Array]:
    """weights·head, and the head's row of each label."""
    if not isinstance(head, fp8.Quantized):
        return einsum("rv,vh->rh", weights, head, jnp.float32), head[labels]
    # A sum over the whole vocabulary needs the full accumulator.
    mixed = fp8.product(weights, head.transposed, head.scale, jnp.float32, exact_sum=True)
    return mixed, head.values[labels].astype(jnp.float32) * head.scale


def _backward(backend: Backend, slope: Array, cotangents: Any) -> tuple[Array, None, None]:
    return (cotangents[0][:, None] * slope).astype(slope.dtype), None, None


cross_entropy.defvjp(_forward, _backward)


@jax.custom_vjp
def kl_divergence(
    hidden: Float[Array, "rows H"], head: Float[Array, "V H"], teacher: Float[Array, "rows H"]
) -> Float[Array, " rows"]:
    """KL(p‖q) of each row, for p from the teacher's states and q from `hidden`, which alone gets a
    gradient.
    """
    return _kl_forward(hidden, head, teacher)[0]


def _kl_forward(hidden: Array, head: Array, teacher: Array) -> tuple[Array, Array]:
    def chunk(hidden: Array, teacher: Array) -> tuple[Array, Array]:
        # The gradient is q - p. Both stay in float32 from the logits on: a good drafter's differ
        # from the teacher's by less than bf16 can tell.
        log_q, log_p = (
            jax.nn.log_softmax(einsum("rh,vh->rv", x, head, jnp.float32)) for x in (hidden, teacher)
        )
        p = jnp.exp(log_p)
        slope = einsum("rv,vh->rh", (jnp.exp(log_q) - p).astype(head.dtype), head)
        return (p * (log_p - log_q)).sum(-1), slope.astype(hidden.dtype)

    return _by_chunks(chunk, head, hidden, teacher)


kl_divergence.defvjp(_kl_forward, lambda slope, d_loss: _backward("xla", slope, [d_loss]))
