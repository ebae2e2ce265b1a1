"""The functions of `reference.py` as one Triton kernel each."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from dflash_jax.target.fp8.reference import FP8, LARGEST, LEAST_SCALE
from dflash_jax.target.fused.reference import Norm

_BLOCK = 2048  # numbers that a program takes, at least


def _warps(numbers: int) -> int:
    return min(16, max(4, numbers // 1024))


def normed(x: Float[Tensor, "*rows H"], norm: Norm) -> Float[Tensor, "*rows H"]:
    size, out = x.shape[-1], x.new_empty(x.shape)
    rows, room = x.numel() // size, triton.next_power_of_2(size)
    together = max(1, _BLOCK // room)
    with torch.cuda.device_of(x):
        _norm_rows[(triton.cdiv(rows, together),)](
            x.contiguous(), out, *norm, rows, size, room, together, num_warps=_warps(room)
        )
    return out


@triton.jit(do_not_specialize=["rows"])
def _norm_rows(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    room: tl.constexpr,
    together: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * together + tl.arange(0, together)[:, None]
    column = tl.arange(0, room)[None, :]
    at, real = row * size + column, (row < rows) & (column < size)
    wide = tl.load(x + at, real, other=0).to(tl.float32)
    gain = offset + tl.load(weight + column, column < size).to(tl.float32)
    shrink = tl.rsqrt(tl.sum(wide * wide, 1) / size + epsilon)
    tl.store(out + at, wide * shrink[:, None] * gain, real)


def rotate(
    q: Float[Tensor, "T N D"],
    k: Float[Tensor, "T M D"],
    cos: Float[Tensor, "T D"],
    sin: Float[Tensor, "T D"],
    norms: tuple[Norm, Norm] | None,
) -> None:
    """`q` and `k` are contiguous, and their norms differ in their weights alone."""
    weights = [norm.weight for norm in norms] if norms else [None, None]
    _, epsilon, offset = norms[0] if norms else (None, 0.0, 0.0)
    angles = cos.contiguous(), sin.contiguous()
    with torch.cuda.device_of(q):
        _rotate_token[(len(q),)](
            q, k, *angles, *weights, epsilon, offset, q.shape[1], k.shape[1], q.shape[2] // 2
        )


@triton.jit
def _rotate_token(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    half: tl.constexpr,
) -> None:
    _rotate_heads(q, cos, sin, q_weight, epsilon, offset, heads, half)
    _rotate_heads(k, cos, sin, k_weight, epsilon, offset, kv_heads, half)


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, triton.next_power_of_2(heads))[:, None]
    d = tl.arange(0, triton.next_power_of_2(half))[None, :]
    own, real = x + (token * heads + head) * 2 * half + d, (head < heads) & (d < half)
    first = tl.load(own, real, other=0).to(tl.float32)
    second = tl.load(own + half, real, other=0).to(tl.float32)
    if weight is not None:
        shrink = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * half) + epsilon)
        first *= shrink[:, None] * (offset + tl.load(weight + d, d < half).to(tl.float32))
        second *= shrink[:, None] * (offset + tl.load(weight + half + d, d < half).to(tl.float32))
    along = tl.load(cos + token * 2 * half + d, d < half).to(tl.float32)
    across = tl.load(sin + token * 2 * half + d, d < half).to(tl.float32)
    tl.store(own, first * along - second * across, real)
    tl.store(own + half, second * along + first * across, real)


def gated(gate: Float[Tensor, "T I"], up: Float[Tensor, "T I"]) -> Float[Tensor, "T I"]:
    (rows, size), out = gate.shape, torch.empty_like(gate)
    with torch.cuda.device_of(gate):
        _gate[rows, triton.cdiv(size, _BLOCK)](
            gate, up, out, None, size, _BLOCK, LARGEST, LEAST_SCALE
        )
    return out


def gated_in_fp8(
    gate: Float[Tensor, "T I"], up: Float[Tensor, "T I"]
) -> tuple[Float[Tensor, "T I"], Float[Tensor, "T 1"]]:
    (rows, size), values = gate.shape, torch.empty_like(gate, dtype=FP8)
    scales, room = gate.new_empty(rows, 1, dtype=torch.float32), triton.next_power_of_2(size)
    with torch.cuda.device_of(gate):
        _gate[rows, 1](
            gate, up, values, scales, size, room, LARGEST, LEAST_SCALE, num_warps=_warps(room)
        )
    return values, scales


@triton.jit
def _gate(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    largest: tl.constexpr,
    least_scale: tl.constexpr,
) -> None:
    """With `scales`, a block is a whole row."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    at, real = row * size + column, column < size
    wide = tl.load(gate + at, real, other=0).to(tl.float32)
    wide *= tl.sigmoid(wide) * tl.load(up + at, real, other=0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(wide)) / largest, least_scale)
        tl.store(scales + row, scale)
        wide *= 1 / scale
    tl.store(out + at, wide.to(out.dtype.element_ty), real)
