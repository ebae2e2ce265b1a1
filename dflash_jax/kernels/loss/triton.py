"""The softmax's numerators in Triton, from one read of the logits or straight from the head."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dflash_jax.kernels import triton_call
from dflash_jax.kernels.loss.reference import Numerators, label_logits, shift_for
from dflash_jax.kernels.products import einsum

_F32 = jnp.float32
_LOG2_E = tl.constexpr(math.log2(math.e))
_STRETCH = 8192
_NARROW = 1024  # up to this width, writing and reading logits costs about as much as computing them
_REACH = 50.0  # exp of this, times a vocabulary and a weight, is still far below float32's limit


class _Tile(NamedTuple):
    rows: int = 128
    tokens: int = 128
    depth: int = 64


_TILE = _Tile()  # three stages of it take 96 KB of shared memory


def numerators(
    logits: Float[Array, "rows V"], labels: Int[Array, " rows"], dtype: DTypeLike
) -> Numerators:
    label = label_logits(logits, labels)
    if jnp.dtype(dtype).itemsize > 1:
        return _shifted_by_label(functools.partial(_sweep, logits, labels, dtype), label)
    peak = logits.max(1).astype(_F32)
    shift = shift_for(peak, dtype)
    weights, sums, _ = _sweep(logits, labels, dtype, shift)
    return Numerators(weights, sums.sum(0), label - shift, peak - shift)


def head_numerators(
    hidden: Float[Array, "rows H"], head: Float[Array, "V H"], labels: Int[Array, " rows"]
) -> Numerators:
    if not fuses_head(hidden):
        return numerators(einsum("rh,vh->rv", hidden, head), labels, hidden.dtype)
    label = (hidden.astype(_F32) * head[labels]).sum(1)
    return _shifted_by_label(functools.partial(_multiply_and_sweep, hidden, head, labels), label)


def fuses_head(hidden: Float[Array, "rows H"]) -> bool:
    width = hidden.shape[1]
    return width <= _NARROW and not width % _TILE.depth and hidden.dtype == jnp.bfloat16


def _shifted_by_label(sweep: Callable[..., Any], label: Float[Array, " rows"]) -> Numerators:
    """With float32's range the label's logit serves as the shift, which saves the pass that finds
    the peak. Only a row whose label lies far below its peak is done again.
    """
    first = sweep(label)
    peak = jnp.maximum(first[2].max(0), label)
    too_far = peak - label > _REACH
    shift = jnp.where(too_far, peak, label)
    weights, sums, _ = sweep(shift, (too_far.astype(jnp.int32), first))
    return Numerators(weights, sums.sum(0), label - shift, peak - shift)


@triton.jit
def softmax_numerators(
    logits: tl.tensor,
    labels: tl.tensor,
    shifts: tl.tensor,
    wanted: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program, stretches = tl.program_id(0), tl.cdiv(VOCABULARY, WIDTH)
    row, tokens = program // stretches, program % stretches * WIDTH + tl.arange(0, WIDTH)
    if wanted is not None:  # noqa: SIM102 (the first is decided as it compiles)
        if tl.load(wanted + row) == 0:
            return
    at, exists = row.to(tl.int64) * VOCABULARY + tokens, tokens < VOCABULARY
    values = tl.load(logits + at, exists, -float("inf")).to(tl.float32)
    found = tl.exp2((values - tl.load(shifts + row)) * _LOG2_E)
    found = tl.where(tokens == tl.load(labels + row), 0.0, found)
    tl.store(weights + at, found, exists)
    own = program % stretches * (tl.num_programs(0) // stretches) + row
    tl.store(sums + own, tl.sum(found))
    tl.store(peaks + own, tl.max(values))


@functools.partial(jax.jit, static_argnums=2)
def _sweep(logits: Array, labels: Array, dtype: DTypeLike, shift: Array, redo: Any = None) -> Any:
    """The weights, and for each stretch of a row their sum and the top logit.

    `redo` is a flag for each row, and an earlier result that stands wherever the flag is 0.
    """
    rows, vocabulary = logits.shape
    width = min(_STRETCH, triton.next_power_of_2(vocabulary))
    stretches = -(-vocabulary // width)
    wanted, outputs = redo or (None, _results(rows, vocabulary, stretches, dtype))
    return triton_call.launch(
        softmax_numerators,
        (rows * stretches,),
        [logits, labels, shift, wanted],
        outputs,
        warps=8,
        updates=bool(redo),
        VOCABULARY=vocabulary,
        WIDTH=width,
    )


def _results(rows: int, vocabulary: int, stretches: int, dtype: DTypeLike) -> list[Any]:
    per_stretch = jax.ShapeDtypeStruct((stretches, rows), _F32)
    return [jax.ShapeDtypeStruct((rows, vocabulary), dtype), per_stretch, per_stretch]


@triton.jit
def head_numerators_tile(
    hidden: tl.tensor,
    head: tl.tensor,
    labels: tl.tensor,
    shifts: tl.tensor,
    wanted: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    ROWS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    T: tl.tuple,
) -> None:
    # Rows past the end repeat the last, and write what it writes.
    rows = tl.minimum(tl.program_id(0) * T.rows + tl.arange(0, T.rows), ROWS - 1)
    if wanted is not None:  # noqa: SIM102 (the first is decided as it compiles)
        if tl.max(tl.load(wanted + rows)) == 0:
            return
    for turn in range(EACH):
        stretch = tl.minimum(tl.program_id(1) * EACH + turn, (VOCABULARY - 1) // T.tokens)
        tokens = stretch * T.tokens + tl.arange(0, T.tokens)[None, :]
        logits, exists = tl.zeros((T.rows, T.tokens), tl.float32), tokens < VOCABULARY
        for first in range(0, WIDTH, T.depth):
            summed = first + tl.arange(0, T.depth)
            own = tl.load(hidden + rows[:, None] * WIDTH + summed[None, :])
            logits = tl.dot(
                own, tl.load(head + tokens * WIDTH + summed[:, None], exists, 0.0), logits
            )
        logits = tl.where(
            exists & (tokens != tl.load(labels + rows)[:, None]), logits, -float("inf")
        )
        at = stretch * ROWS + rows
        tl.store(peaks + at, tl.max(logits, 1))  # first, since registers cannot hold both tiles
        found = tl.exp2(logits * _LOG2_E - (tl.load(shifts + rows) * _LOG2_E)[:, None])
        tl.store(sums + at, tl.sum(found, 1))
        tl.store(weights + rows[:, None].to(tl.int64) * VOCABULARY + tokens, found, exists)


@jax.jit
def _multiply_and_sweep(
    hidden: Array, head: Array, labels: Array, shift: Array, redo: Any = None
) -> Any:
    """As `_sweep` of the logits, whose peaks here leave out the label."""
    rows, (vocabulary, width) = len(hidden), head.shape
    stretches = -(-vocabulary // _TILE.tokens)
    wanted, outputs = redo or (None, _results(rows, vocabulary, stretches, hidden.dtype))
    each = -(-stretches // 4) if redo else 1  # few rows are done again, so few programs look
    return triton_call.launch(
        head_numerators_tile,
        (-(-rows // _TILE.rows), -(-stretches // each)),
        [hidden, head, labels, shift, wanted],
        outputs,
        warps=8,
        stages=3,
        updates=bool(redo),
        ROWS=rows,
        VOCABULARY=vocabulary,
        WIDTH=width,
        EACH=each,
        T=_TILE,
    )
