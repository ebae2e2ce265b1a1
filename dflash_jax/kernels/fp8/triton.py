"""The Pallas Triton kernel that writes a matrix in fp8, in both layouts, from one read."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dflash_jax.kernels.fp8 import Elementwise, Quantized, reference, scale_for
from dflash_jax.kernels.triton_call import Ref, triton_call

_TILE = 128
_GUESS_FROM = 1 << 24  # entries from which a pass to find the peak costs more than a guess
_SAMPLE = 61  # a prime, so that the sampled rows fall on every slot of a block
_HEADROOM = {"float8_e4m3fn": 4.0, "float8_e5m2": 64.0}  # e5m2 has range to spare


def quantize(x: Float[Array, "rows columns"], dtype: DTypeLike) -> Quantized:
    if not _has_whole_tiles(x):
        return reference.quantize(x, dtype)
    if x.size >= _GUESS_FROM:
        return quantize_results(_same, [x], dtype)[0]
    scale = scale_for(jnp.abs(x).max(), dtype)
    [(values, transposed, _)] = _cast(_same, dtype, [x], scale[None])
    return Quantized(values, transposed, scale)


def quantize_results(
    function: Elementwise, inputs: list[Float[Array, "rows columns"]], dtype: DTypeLike
) -> list[Quantized]:
    """The results are never written in higher precision.

    Their scales are guessed from some of the rows. If a result turns out not to fit, it is cast
    again, so nothing is ever clipped.
    """

    def scales_for(results: Iterable[Array], headroom: float = 1.0) -> Array:
        return scale_for(jnp.stack([jnp.abs(x).max() for x in results]) * headroom, dtype)

    if not _has_whole_tiles(inputs[0]):
        return reference.quantize_results(function, inputs, dtype)
    sampled = function(*(x[::_SAMPLE].astype(jnp.float32) for x in inputs))
    guess = scales_for(sampled, _HEADROOM[jnp.dtype(dtype).name])
    first = _cast(function, dtype, inputs, guess)
    needed = scales_for(peaks for _, _, peaks in first)
    fits = (needed <= guess).all()
    scales = jnp.where(fits, guess, needed)
    final = _cast(function, dtype, inputs, scales, (fits, first))
    return [
        Quantized(values, transposed, scale)
        for (values, transposed, _), scale in zip(final, scales, strict=True)
    ]


def _same(x: Array) -> tuple[Array]:
    return (x,)


def _has_whole_tiles(x: Array) -> bool:
    return not any(size % _TILE for size in x.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cast(
    function: Elementwise,
    dtype: DTypeLike,
    inputs: list[Float[Array, "rows columns"]],
    scales: Float[Array, " results"],
    earlier: tuple[Array, Any] | None = None,
) -> list[tuple[Array, Array, Array]]:
    """For each result of `function`: result / scale, its transpose, and its tiles' peaks.

    `earlier` is a flag and what an earlier call returned. That is kept if the flag is set, at the
    cost of an empty launch; an XLA conditional would make the host wait for the flag.
    """
    rows, columns = inputs[0].shape
    tall = _TILE if len(inputs) == 1 else _TILE // 2
    grid = columns // _TILE, rows // tall

    def write(input_refs: list[Ref], scales_ref: Ref, outputs: tuple[Ref, ...], tile: Any) -> None:
        across, down = pl.ds(tile[0] * _TILE, _TILE), pl.ds(tile[1] * tall, tall)
        results = function(*(ref[down, across].astype(jnp.float32) for ref in input_refs))
        for n, result in enumerate(results):
            values_ref, transposed_ref, peaks_ref = outputs[3 * n : 3 * n + 3]
            values = (result * (1 / scales_ref[n])).astype(dtype)
            values_ref[down, across], transposed_ref[across, down] = values, values.T
            peaks_ref[tile] = jnp.abs(result).max()

    # Fewer, longer programs make the launch that is usually empty cheaper.
    each = 1 if earlier is None else math.gcd(grid[1], 16)

    def kernel(input_refs: list[Ref], scales_ref: Ref, earlier: Any, *outputs: Ref) -> None:
        across, first = pl.program_id(0), pl.program_id(1) * each

        def work(i: Any) -> None:
            write(input_refs, scales_ref, outputs, (across, first + i))

        if earlier is None:
            work(0)
        else:
            pl.when(earlier[0][...] == 0)(lambda: pl.loop(0, each)(work))

    shapes = [((rows, columns), dtype), ((columns, rows), dtype), (grid, jnp.float32)]
    outputs = [jax.ShapeDtypeStruct(*shape) for shape in shapes] * len(scales)
    aliases = None
    if earlier is not None:
        earlier = earlier[0].astype(jnp.int32), earlier[1]
        aliases = {len(inputs) + 2 + n: n for n in range(len(outputs))}
    name = f"cast{function.__name__}"
    flat = triton_call(kernel, name, outputs, (grid[0], grid[1] // each), warps=8, aliases=aliases)(
        inputs, scales, earlier
    )
    return list(zip(flat[::3], flat[1::3], flat[2::3], strict=True))
