"""Symmetric products in Mosaic GPU. A program takes 128 rows, 64 for each computing warpgroup."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from dflash_jax.kernels import mosaic
from dflash_jax.kernels.mosaic import MATRIX, ROWS, Ref, div, rem, transposed
from dflash_jax.kernels.symmetric import (
    DEPTH,
    Quadratic,
    fills_tiles,
    is_tall,
    lower_corners,
    reference,
)

_COLUMNS, _STAGES = 256, 4


class _Scratch(NamedTuple):
    x: Ref  # for each stage and warpgroup
    y: Ref  # for each stage
    full: Ref
    free: Ref
    out: Ref  # for each warpgroup, a square of the result and its mirror image


def _kernel(quadratic: Quadratic | None, program: Array, warpgroup: Array, *refs: Ref) -> None:
    corners, x_ref, y_ref, out_ref, shared = refs
    matrix, tile = div(program, corners.shape[0]), rem(program, corners.shape[0])
    top, left = corners[tile, 0], corners[tile, 1]
    tall, steps = is_tall(x_ref), max(x_ref.shape[1:]) // DEPTH

    @pl.when(warpgroup == mosaic.LOADER)
    def _load() -> None:
        plgpu.set_max_registers(mosaic.LOADER_REGISTERS, action="decrease")

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage, inner = rem(step, _STAGES), pl.ds(step * DEPTH, DEPTH)
            pl.when(step >= _STAGES)(functools.partial(plgpu.barrier_wait, shared.free.at[stage]))
            for ref, outer, place in (
                (x_ref, pl.ds(top, ROWS), shared.x.at[stage, 0]),
                (x_ref, pl.ds(top + ROWS, ROWS), shared.x.at[stage, 1]),
                (y_ref, pl.ds(left, _COLUMNS), shared.y.at[stage]),
            ):
                source = ref.at[matrix, inner, outer] if tall else ref.at[matrix, outer, inner]
                plgpu.copy_gmem_to_smem(source, place, shared.full.at[stage])

    def multiply(total: Ref) -> Array:
        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage = rem(step, _STAGES)
            x, y = shared.x.at[stage, warpgroup], shared.y.at[stage]
            plgpu.barrier_wait(shared.full.at[stage])
            plgpu.wgmma(total, *((transposed(x), y) if tall else (x, transposed(y))))
            plgpu.wgmma_wait(1)  # so the step before has read its stage
            before = shared.free.at[rem(step + _STAGES - 1, _STAGES)]
            pl.when(step > 0)(functools.partial(plgpu.barrier_arrive, before))

        return total[...]

    @pl.when(warpgroup < mosaic.LOADER)
    def _compute() -> None:
        plgpu.set_max_registers(mosaic.COMPUTE_REGISTERS, action="increase")
        total, row = pl.run_scoped(multiply, mosaic.accumulator(_COLUMNS)), top + warpgroup * ROWS
        for start in range(0, _COLUMNS, ROWS):
            square, corner = total[:, start : start + ROWS], (row, left + start)
            if quadratic:
                square = _with_lower_terms(square, x_ref.at[matrix], corner, quadratic)
            staging, is_below = shared.out.at[warpgroup], left + _COLUMNS <= top
            _store(square.astype(out_ref.dtype), staging, out_ref.at[matrix], corner, is_below)


def _with_lower_terms(
    square: Float[Array, "64 64"], x_ref: Ref, corner: tuple[Any, Any], quadratic: Quadratic
) -> Float[Array, "64 64"]:
    a, b, c = quadratic
    rows, columns = (
        plgpu.broadcasted_iota(jnp.int32, square.shape, axis, layout=MATRIX) + corner[axis]
        for axis in (0, 1)
    )
    place = x_ref.at[pl.ds(corner[0], ROWS), pl.ds(corner[1], ROWS)]
    square = c * square + b * mosaic.load(place, layout=MATRIX, optimized=False).astype(jnp.float32)
    return jnp.where(rows == columns, square + a, square)


def _store(
    square: Float[Array, "64 64"], staging: Ref, out: Ref, corner: tuple[Any, Any], mirror: Array
) -> None:
    rows, columns = (pl.ds(first, ROWS) for first in corner)
    staging[0] = square
    transposed(staging.at[1])[...] = plgpu.layout_cast(square, plgpu.Layout.WGMMA_TRANSPOSED)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging.at[0], out.at[rows, columns])
    pl.when(mirror)(lambda: plgpu.copy_smem_to_gmem(staging.at[1], out.at[columns, rows]))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


@functools.partial(jax.jit, static_argnums=2)
def symmetric_product(x: Array, y: Array, quadratic: Quadratic | None = None) -> Array:
    if not fills_tiles(x, _COLUMNS):
        return reference.symmetric_product(x, y, quadratic)
    size, y_tile = min(x.shape[1:]), (DEPTH, _COLUMNS) if is_tall(x) else (_COLUMNS, DEPTH)
    scratch = _Scratch(
        x=mosaic.operand((_STAGES, 2, ROWS, DEPTH), x.dtype),  # square, so it suits tall ones too
        y=mosaic.operand((_STAGES, *y_tile), x.dtype),
        full=mosaic.barriers(_STAGES, arrivals=3),
        free=mosaic.barriers(_STAGES, arrivals=2),
        out=mosaic.operand((2, 2, ROWS, ROWS), x.dtype),
    )
    corners = lower_corners(size, 2 * ROWS, _COLUMNS)
    out, kernel = (
        jax.ShapeDtypeStruct((len(x), size, size), x.dtype),
        functools.partial(_kernel, quadratic),
    )
    call = mosaic.launch(kernel, "symmetric_product", [out], scratch, len(x) * len(corners))
    return call(corners, x, y)[0]
