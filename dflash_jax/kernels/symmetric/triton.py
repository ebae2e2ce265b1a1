"""Symmetric products in Triton, for NVIDIA GPUs from sm80 on."""

import functools

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from dflash_jax.kernels import triton_call
from dflash_jax.kernels.symmetric import (
    DEPTH,
    Quadratic,
    fills_tiles,
    is_tall,
    lower_corners,
    reference,
)

_TILE, _STAGES = 128, 3  # they take 96 KB of shared memory


@triton.jit
def symmetric_tile(
    corners: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    LENGTH: tl.constexpr,
    TALL: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    top = tl.multiple_of(tl.load(corners + 2 * tile), TILE)
    left = tl.multiple_of(tl.load(corners + 2 * tile + 1), TILE)
    rows, columns = top + tl.arange(0, TILE)[:, None], left + tl.arange(0, TILE)[None, :]
    x, y, out = x + matrix * SIZE * LENGTH, y + matrix * SIZE * LENGTH, out + matrix * SIZE * SIZE
    outer: tl.constexpr = 1 if TALL else LENGTH
    inner: tl.constexpr = SIZE if TALL else 1
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, LENGTH, DEPTH):
        summed = (first + tl.arange(0, DEPTH)) * inner
        own = tl.load(x + rows * outer + summed[None, :])
        total = tl.dot(own, tl.load(y + columns * outer + summed[:, None]), total)
    if A is not None:
        total = C * total + B * tl.load(x + rows * SIZE + columns).to(tl.float32)
        total += tl.where(rows == columns, A, 0.0)
    tl.store(out + rows * SIZE + columns, total)
    if left < top:
        tl.store(out + columns * SIZE + rows, total)


@functools.partial(jax.jit, static_argnums=2)
def symmetric_product(x: Array, y: Array, quadratic: Quadratic | None = None) -> Array:
    if not fills_tiles(x, _TILE):
        return reference.symmetric_product(x, y, quadratic)
    (size, length), (a, b, c) = sorted(x.shape[1:]), quadratic or (None,) * 3
    corners = lower_corners(size, _TILE)
    [out] = triton_call.launch(
        symmetric_tile,
        (len(corners), len(x)),
        [corners, x, y],
        [jax.ShapeDtypeStruct((len(x), size, size), x.dtype)],
        stages=_STAGES,
        SIZE=size,
        LENGTH=length,
        TALL=is_tall(x),
        A=a,
        B=b,
        C=c,
        TILE=_TILE,
        DEPTH=DEPTH,
    )
    return out
