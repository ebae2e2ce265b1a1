"""The tiles on and below the diagonal in Pallas Triton, each also written to its mirror image."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from dflash_jax.kernels.symmetric import reference
from dflash_jax.kernels.symmetric.reference import Quadratic
from dflash_jax.kernels.triton_call import Ref, triton_call

_F32 = jnp.float32
LEAST_ROWS = 1024  # a smaller matrix has too few tiles to fill a card


class Tiles(NamedTuple):
    rows: int
    columns: int  # a multiple of the rows
    depth: int
    warps: int
    stages: int


TILES = Tiles(128, 128, 64, warps=4, stages=3)  # 96 KB of shared memory


def symmetric_product(
    x: Float[Array, "n M K"],
    y: Float[Array, "n M K"],
    quadratic: Quadratic | None = None,
    tiles: Tiles = TILES,
) -> Float[Array, "n M M"]:
    _, size, depth = x.shape
    if size < LEAST_ROWS or size % tiles.columns or depth % tiles.depth or x.dtype == _F32:
        return reference.symmetric_product(x, y, quadratic)
    return _lower_half(x, y, quadratic, tiles)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _lower_half(x: Array, y: Array, quadratic: Quadratic | None, tiles: Tiles) -> Array:
    count, size, depth = x.shape
    corners = [
        (top, left)
        for top in range(0, size, tiles.rows)
        for left in range(0, top + 1, tiles.columns)
    ]

    def kernel(corners_ref: Ref, x_ref: Ref, y_ref: Ref, out_ref: Ref) -> None:
        tile, matrix = pl.program_id(0), pl.program_id(1)
        top = pl.multiple_of(corners_ref[tile, 0], tiles.rows)
        left = pl.multiple_of(corners_ref[tile, 1], tiles.columns)
        rows, columns = pl.ds(top, tiles.rows), pl.ds(left, tiles.columns)

        def add(n: Array, total: Array) -> Array:
            inner = pl.ds(pl.multiple_of(n * tiles.depth, tiles.depth), tiles.depth)
            ours, theirs = x_ref[matrix, rows, inner], y_ref[matrix, columns, inner]
            return total + jnp.dot(ours, theirs.T, preferred_element_type=_F32)

        total = jnp.zeros((tiles.rows, tiles.columns), _F32)
        total = lax.fori_loop(0, depth // tiles.depth, add, total)
        if quadratic:
            a, b, c = quadratic
            on_diagonal = top + jnp.arange(tiles.rows)[:, None] == left + jnp.arange(tiles.columns)
            total = c * total + b * x_ref[matrix, rows, columns].astype(_F32)
            total += jnp.where(on_diagonal, a, 0.0)
        result = total.astype(x.dtype)
        out_ref[matrix, rows, columns] = result

        @pl.when(left + tiles.columns <= top)
        def mirror() -> None:
            out_ref[matrix, columns, rows] = result.T

    out = jax.ShapeDtypeStruct((count, size, size), x.dtype)
    grid = len(corners), count
    call = triton_call(kernel, "symmetric_product", out, grid, tiles.warps, tiles.stages)
    return call(np.array(corners, np.int32), x, y)
