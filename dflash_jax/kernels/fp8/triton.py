"""The Triton kernel that writes a matrix in fp8, in both layouts, from one read."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dflash_jax.kernels import fp8, triton_call
from dflash_jax.kernels.fp8 import Elementwise, Quantized, reference, scale_for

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


@triton.jit
def _same_tile(inputs: tl.tuple, at: tl.tensor) -> Any:
    return (tl.load(inputs[0] + at).to(tl.float32),)


@triton.jit
def _gate_tile(inputs: tl.tuple, at: tl.tensor) -> Any:
    gate, up = tl.load(inputs[0] + at).to(tl.float32), tl.load(inputs[1] + at).to(tl.float32)
    return (gate * tl.sigmoid(gate) * up,)


@triton.jit
def _gate_gradients_tile(inputs: tl.tuple, at: tl.tensor) -> Any:
    gate, up = tl.load(inputs[0] + at).to(tl.float32), tl.load(inputs[1] + at).to(tl.float32)
    d_out, sigmoid = tl.load(inputs[2] + at).to(tl.float32), tl.sigmoid(gate)
    return d_out * up * sigmoid * (1 + gate * (1 - sigmoid)), d_out * gate * sigmoid


_TILE_FUNCTIONS: dict[Elementwise, Any] = {
    _same: _same_tile,
    fp8.gate_rows: _gate_tile,
    fp8.gate_gradients: _gate_gradients_tile,
}


@triton.jit
def cast_tiles(
    inputs: tl.tuple,
    scales: tl.tensor,
    keeps: tl.tensor,
    outputs: tl.tuple,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    if keeps is not None:  # noqa: SIM102 (the first is decided as it compiles)
        if tl.load(keeps) != 0:
            return
    across = tl.program_id(0)
    columns = across * WIDE + tl.arange(0, WIDE)[None, :]
    for step in range(EACH):
        down = tl.program_id(1) * EACH + step
        rows = down * TALL + tl.arange(0, TALL)[:, None]
        results = FUNCTION(inputs, rows * COLUMNS + columns)
        for n in tl.static_range(len(outputs)):
            scaled = results[n] * (1 / tl.load(scales + n))
            values = scaled.to(outputs[n][0].dtype.element_ty)
            tl.store(outputs[n][0] + rows * COLUMNS + columns, values)
            tl.store(outputs[n][1] + columns * ROWS + rows, values)
            tl.store(outputs[n][2] + across * (ROWS // TALL) + down, tl.max(tl.abs(results[n])))


def _has_whole_tiles(x: Array) -> bool:
    return x.size < 2**31 and not any(size % _TILE for size in x.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cast(
    function: Elementwise,
    dtype: DTypeLike,
    inputs: list[Float[Array, "rows columns"]],
    scales: Float[Array, " results"],
    earlier: tuple[Array, Any] | None = None,
) -> tuple[tuple[Array, Array, Array], ...]:
    """For each result of `function`: result / scale, its transpose, and its tiles' peaks.

    `earlier` is a flag and what an earlier call returned. That is kept if the flag is set, at the
    cost of an empty launch; an XLA conditional would make the host wait for the flag.
    """
    rows, columns = inputs[0].shape
    tall = _TILE if len(inputs) == 1 else _TILE // 2
    grid = columns // _TILE, rows // tall

    shapes = [((rows, columns), dtype), ((columns, rows), dtype), (grid, jnp.float32)]
    fresh = (tuple(jax.ShapeDtypeStruct(*shape) for shape in shapes),) * len(scales)
    keeps, outputs = (earlier[0].astype(jnp.int32), earlier[1]) if earlier else (None, fresh)
    # Fewer, longer programs make the launch that is usually empty cheaper.
    each = math.gcd(grid[1], 16) if earlier else 1
    [results] = triton_call.launch(
        cast_tiles,
        (grid[0], grid[1] // each),
        [tuple(inputs), scales, keeps],
        [outputs],
        warps=8,
        updates=bool(earlier),
        FUNCTION=_TILE_FUNCTIONS[function],
        ROWS=rows,
        COLUMNS=columns,
        TALL=tall,
        WIDE=_TILE,
        EACH=each,
    )
    return results
