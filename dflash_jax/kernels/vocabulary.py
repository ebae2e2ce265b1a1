"""Products with the frozen head, a chunk of rows at a time, so that all logits never exist.

The head gets no gradient, so a loss forms ∂loss/∂hidden while its logits are at hand: two products
and no recomputation. `with_slope` hands that gradient to JAX.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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
_GROUP = 128


class Squash(NamedTuple):
    """What a model does to its logits after the head. It leaves their order alone."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Array) -> Array:
        logits = logits * self.scale
        return self.cap * jnp.tanh(logits / self.cap) if self.cap else logits


class Scores(NamedTuple):
    loss: Float[Array, " rows"]
    label_log_q: Float[Array, " rows"]
    hit: Bool[Array, " rows"]  # whether the label has the top logit
    top: Int[Array, "rows count"] | None  # the tokens of the top logits, best first, if asked for


def by_chunks(function: Callable[..., Any], head: Head, *arrays: Array) -> Any:
    """`function` of the arrays, taken so many rows at a time that their logits stay small."""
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


def wide_logits(
    hidden: Float[Array, "rows H"], head: Float[Array, "V H"]
) -> Float[Array, "rows V"]:
    return einsum("rh,vh->rv", hidden, head, jnp.float32)


def greedy_tokens(hidden: Float[Array, "rows H"], head: Float[Array, "V H"]) -> Int[Array, " rows"]:
    return by_chunks(lambda rows: _logits(rows, head).argmax(-1), head, hidden)


def top_tokens(
    logits: Float[Array, "rows V"], count: int
) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """`lax.top_k`, searching only the groups of tokens whose peaks are among the top ones."""
    rows, vocabulary = logits.shape
    if vocabulary < 2 * count * _GROUP:
        return lax.top_k(logits, count)
    padded = jnp.pad(logits, ((0, 0), (0, -vocabulary % _GROUP)), constant_values=-jnp.inf)
    groups = padded.reshape(rows, -1, _GROUP)
    chosen = lax.top_k(groups.max(-1), count)[1]
    values, at = lax.top_k(groups[jnp.arange(rows)[:, None], chosen].reshape(rows, -1), count)
    return values, jnp.take_along_axis(chosen, at // _GROUP, 1) * _GROUP + at % _GROUP


def cross_entropy(
    hidden: Float[Array, "rows H"],
    head: Head,
    labels: Int[Array, " rows"],
    backend: Backend,
    top: int = 0,
) -> tuple[Scores, Float[Array, "rows H"]]:
    """The scores, and each loss's gradient for its hidden row.

    The label is kept out of the second product. Where it takes nearly all the mass, the gradient is
    a small difference that rounding would swamp.
    """
    dtype = fp8.E5M2 if isinstance(head, fp8.Quantized) else hidden.dtype

    def chunk(hidden: Array, labels: Array) -> tuple[Scores, Array]:
        logits = _logits(hidden, head)
        others = rivals(logits, labels, dtype, backend)
        total = others.total + jnp.exp(others.label)
        mixed, label_rows = (x.astype(jnp.float32) for x in _mix(others.weights, head, labels))
        slope = (mixed - others.total[:, None] * label_rows) / total[:, None]
        loss, best = jnp.log(total) - others.label, top_tokens(logits, top)[1] if top else None
        return Scores(loss, -loss, others.label == others.peak, best), slope.astype(hidden.dtype)

    return by_chunks(chunk, head, hidden, labels)


def _mix(weights: Float[Array, "rows V"], head: Head, labels: Array) -> tuple[Array, Array]:
    """weights·head, and the head's row of each label."""
    if not isinstance(head, fp8.Quantized):
        return einsum("rv,vh->rh", weights, head, jnp.float32), head[labels]
    # A sum over the whole vocabulary needs the full accumulator.
    mixed = fp8.product(weights, head.transposed, head.scale, jnp.float32, exact_sum=True)
    return mixed, head.values[labels].astype(jnp.float32) * head.scale


def with_slope(
    score: Callable[[Array], tuple[Scores, Array]], hidden: Float[Array, "rows H"]
) -> Scores:
    """`score(hidden)`, with a loss that JAX can differentiate without looking into `score`."""
    scores, slope = score(lax.stop_gradient(hidden))
    return scores._replace(loss=_attach(hidden, scores.loss, slope))


@jax.custom_vjp
def _attach(hidden: Array, loss: Array, slope: Array) -> Array:
    return loss


_attach.defvjp(
    lambda hidden, loss, slope: (loss, slope),
    lambda slope, d_loss: ((d_loss[:, None] * slope).astype(slope.dtype), None, None),
)
