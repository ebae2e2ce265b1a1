"""`reference.quantize_rows` as one Triton kernel."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from dflash_jax.target.fp8.reference import FP8, LARGEST, LEAST_SCALE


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
