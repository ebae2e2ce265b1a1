"""The softmax's numerators in Pallas Triton, from one read of the logits."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dflash_jax.kernels.loss.reference import Numerators, label_logits, shift_for
from dflash_jax.kernels.triton_call import Ref, pieces_of, triton_call

_F32 = jnp.float32
_LOG2_E = math.log2(math.e)
_STRETCH = 8192
_REACH = 50.0  # exp of this, times a vocabulary and a weight, is still far below float32's limit


def numerators(
    logits: Float[Array, "rows V"], labels: Int[Array, " rows"], dtype: DTypeLike
) -> Numerators:
    label = label_logits(logits, labels)
    if jnp.dtype(dtype).itemsize == 1:
        peak = logits.max(1).astype(_F32)
        shift = shift_for(peak, dtype)
        weights, sums, _ = _sweep(logits, labels, shift, dtype)
    else:
        # With float32's range the label's logit serves as the shift, which saves the pass that
        # finds the peak. Only a row whose label lies far below its peak is done again.
        first = _sweep(logits, labels, label, dtype)
        peak = first[2].max(1)
        too_far = peak - label > _REACH
        shift = jnp.where(too_far, peak, label)
        weights, sums, _ = _sweep(logits, labels, shift, dtype, (too_far.astype(jnp.int32), first))
    return Numerators(weights, sums.sum(1), label - shift, peak - shift)


@functools.partial(jax.jit, static_argnums=3)
def _sweep(logits: Array, labels: Array, shift: Array, dtype: DTypeLike, redo: Any = None) -> Any:
    """The weights, and for each stretch of a row their sum and the top logit.

    `redo` is a flag for each row, and an earlier result that stands wherever the flag is 0.
    """
    rows, vocabulary = logits.shape
    width = min(_STRETCH, 1 << (vocabulary - 1).bit_length())
    stretches = -(-vocabulary // width)

    def kernel(logits_ref: Ref, labels_ref: Ref, shift_ref: Ref, redo: Any, *outputs: Ref) -> None:
        weights_ref, sums_ref, peaks_ref = outputs
        row, stretch = pl.program_id(0) // stretches, pl.program_id(0) % stretches

        def do(piece: Any) -> tuple[Array, Array]:
            values = logits_ref[row, piece].astype(_F32)
            is_label = piece.start + jnp.arange(piece.size) == labels_ref[row]
            weights = jnp.where(is_label, 0.0, jnp.exp2((values - shift_ref[row]) * _LOG2_E))
            weights_ref[row, piece] = weights.astype(dtype)
            return weights.sum(), values.max()

        def do_all(pieces: list[Any]) -> None:
            sums, peaks = zip(*map(do, pieces), strict=True)
            sums_ref[row, stretch] = functools.reduce(jnp.add, sums)
            peaks_ref[row, stretch] = functools.reduce(jnp.maximum, peaks)

        wanted, whole = redo is None or redo[0][row] != 0, vocabulary // width
        if whole:
            piece = pl.ds(pl.multiple_of(stretch * width, width), width)
            pl.when(wanted & (stretch < whole))(lambda: do_all([piece]))
        if tail := pieces_of(vocabulary % width, whole * width):
            pl.when(wanted & (stretch == whole))(lambda: do_all(tail))

    per_stretch = jax.ShapeDtypeStruct((rows, stretches), _F32)
    outputs = [jax.ShapeDtypeStruct(logits.shape, dtype), per_stretch, per_stretch]
    aliases = None if redo is None else {4: 0, 5: 1, 6: 2}
    call = triton_call(
        kernel, "softmax_numerators", outputs, (rows * stretches,), warps=8, aliases=aliases
    )
    return call(logits, labels, shift, redo)
