"""The Pallas Triton kernel that writes a matrix in fp8, in both layouts, from one read."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dflash_jax.kernels.triton_call import Ref, triton_call

TILE = 128

Elementwise = Callable[..., tuple[Array, ...]]


@functools.partial(jax.jit, static_argnums=(0, 1))
def cast(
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
    tall = TILE if len(inputs) == 1 else TILE // 2
    grid = columns // TILE, rows // tall

    def write(input_refs: list[Ref], scales_ref: Ref, outputs: tuple[Ref, ...], tile: Any) -> None:
        across, down = pl.ds(tile[0] * TILE, TILE), pl.ds(tile[1] * tall, tall)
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
