"""The functions of `reference.py` as one Triton kernel each. Neither waits for the host."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from dflash_jax.target.fp8.reference import FP8, LARGEST, LEAST_SCALE, Routes

_TILE, _STAGES = 128, 3  # they take 96 KB of shared memory


def quantize_rows(x: Float[Tensor, "rows in"]) -> tuple[Tensor, Float[Tensor, "rows 1"]]:
    rows, size = x.shape
    values, scales = x.new_empty(rows, size, dtype=FP8), x.new_empty(rows, 1, dtype=torch.float32)
    room = triton.next_power_of_2(size)
    with torch.cuda.device_of(x):
        _quantize_row[(rows,)](
            x.contiguous(), values, scales, size, room, LARGEST, LEAST_SCALE, num_warps=8
        )
    return values, scales


@triton.jit
def _quantize_row(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    size: tl.constexpr,
    room: tl.constexpr,
    largest: tl.constexpr,
    least_scale: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, room)
    wide = tl.load(x + row * size + columns, columns < size, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide)) / largest, least_scale)
    tl.store(scales + row, scale)
    tl.store(values + row * size + columns, (wide / scale).to(tl.float8e4nv), columns < size)


def routed_product(
    x: Float[Tensor, "rows in"],
    x_scales: Float[Tensor, "rows 1"],
    weights: Float[Tensor, "E out in"],
    weight_scales: Float[Tensor, "E out 1"],
    routes: Routes,
) -> Float[Tensor, "routes out"]:
    count, (experts, width, depth) = len(routes.order), weights.shape
    out = x.new_empty(count, width, dtype=torch.bfloat16)
    rows = _TILE if count >= _TILE * experts else _TILE // 2
    tiles = count // rows + min(experts, count)  # each expert's last one may be partly empty
    with torch.cuda.device(x.device.index):  # torch.compile cannot trace `device_of`
        _multiply_tile[(tiles * -(-width // _TILE),)](
            x.contiguous(),
            x_scales,
            weights,
            weight_scales,
            routes.order,
            routes.starts,
            out,
            count // len(x),
            experts,
            1 << (experts - 1).bit_length(),
            width,
            depth,
            rows,
            _TILE,
            num_stages=_STAGES,
        )
    return out


@triton.jit
def _multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    routes_per_row: tl.constexpr,
    experts: tl.constexpr,
    room: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    rows: tl.constexpr,
    size: tl.constexpr,
) -> None:
    across = tl.cdiv(width, size)
    tile, columns = tl.program_id(0) // across, tl.program_id(0) % across * size
    everyone = tl.arange(0, room)
    firsts = tl.load(starts + everyone, everyone < experts, other=0)
    tiles = tl.cdiv(tl.load(starts + everyone + 1, everyone < experts, other=0) - firsts, rows)
    is_earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert >= experts:
        return
    within = tile - tl.sum(tl.where(is_earlier, tiles, 0))
    places = tl.load(starts + expert) + within * rows + tl.arange(0, rows)
    is_route = places < tl.load(starts + expert + 1)
    route = tl.load(order + places, is_route, other=0)
    source, columns = route // routes_per_row, columns + tl.arange(0, size)
    weight_rows = expert * width + columns % width

    total = tl.zeros((rows, size), tl.float32)
    for start in range(0, depth, size):
        inner = start + tl.arange(0, size)
        left = tl.load(x + source[:, None] * depth + inner, inner[None, :] < depth, other=0.0)
        right = weights + weight_rows * depth + inner[:, None]
        total = tl.dot(left, tl.load(right, inner[:, None] < depth, other=0.0), total)
    total *= tl.load(x_scales + source)[:, None] * tl.load(weight_scales + weight_rows)
    is_wanted = is_route[:, None] & (columns < width)
    tl.store(out + route[:, None] * width + columns, total.to(tl.bfloat16), is_wanted)
