"""Symmetric products in Pallas Triton, for NVIDIA GPUs from sm80 on."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from dflash_jax.kernels.symmetric import (
    DEPTH,
    Quadratic,
    fills_tiles,
    is_tall,
    lower_corners,
    reference,
)
from dflash_jax.kernels.triton_call import Ref, triton_call

_F32 = jnp.float32
_TILE, _STAGES = 128, 3  # they take 96 KB of shared memory


@functools.partial(jax.jit, static_argnums=2)
def symmetric_product(x: Array, y: Array, quadratic: Quadratic | None = None) -> Array:
    if not fills_tiles(x, _TILE):
        return reference.symmetric_product(x, y, quadratic)
    size, depth = sorted(x.shape[1:])

    def kernel(corners_ref: Ref, x_ref: Ref, y_ref: Ref, out_ref: Ref) -> None:
        tile, matrix = pl.program_id(0), pl.program_id(1)
        top, left = (pl.multiple_of(corners_ref[tile, axis], _TILE) for axis in (0, 1))
        rows, columns = pl.ds(top, _TILE), pl.ds(left, _TILE)

        def add(n: Array, total: Array) -> Array:
            inner = pl.ds(pl.multiple_of(n * DEPTH, DEPTH), DEPTH)
            if is_tall(x):
                pair = x_ref[matrix, inner, rows].T, y_ref[matrix, inner, columns]
            else:
                pair = x_ref[matrix, rows, inner], y_ref[matrix, columns, inner].T
            return total + jnp.dot(*pair, preferred_element_type=_F32)

        total = lax.fori_loop(0, depth // DEPTH, add, jnp.zeros((_TILE, _TILE), _F32))
        if quadratic:
            a, b, c = quadratic
            on_diagonal = top + jnp.arange(_TILE)[:, None] == left + jnp.arange(_TILE)
            total = c * total + b * x_ref[matrix, rows, columns].astype(_F32)
            total += jnp.where(on_diagonal, a, 0.0)
        result = total.astype(x.dtype)
        out_ref[matrix, rows, columns] = result

        @pl.when(left < top)
        def _mirror() -> None:
            out_ref[matrix, columns, rows] = result.T

    corners = lower_corners(size, _TILE, _TILE)
    out, grid = jax.ShapeDtypeStruct((len(x), size, size), x.dtype), (len(corners), len(x))
    return triton_call(kernel, "symmetric_product", out, grid, stages=_STAGES)(corners, x, y)
