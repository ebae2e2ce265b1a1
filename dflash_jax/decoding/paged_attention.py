"""Triton kernels that write the paged cache and attend to it. `reference.py` says what they do."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.decoding.layout import PAGE, Layout, Paged
from dflash_jax.target.fp8.reference import LARGEST, LEAST_SCALE
from dflash_jax.target.packing.attention import AttentionOptions

_NO_WINDOW = 2**30
_TILE_BYTES = 1 << 14  # of queries or keys; a few must fit in any GPU's shared memory
_LARGEST, _LEAST_PEAK = tl.constexpr(LARGEST), tl.constexpr(LARGEST * LEAST_SCALE)
_PAGE = tl.constexpr(PAGE)


def padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def store(
    k: Float[Tensor, "T M D"],
    v: Float[Tensor, "T M E"],
    keys: Paged,
    values: Paged,
    places: Int[Tensor, " T"],
) -> None:
    with torch.cuda.device_of(k):
        _store_token[(len(k),)](
            k.contiguous(), v.contiguous(), *keys, *values, places, *k.shape[1:], v.shape[2]
        )


@triton.jit
def _store_token(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    key_peaks: tl.tensor,
    values: tl.tensor,
    value_peaks: tl.tensor,
    places: tl.tensor,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
) -> None:
    place = tl.load(places + tl.program_id(0))
    _store_heads(k, keys, key_peaks, place, heads, key_size)
    _store_heads(v, values, value_peaks, place, heads, value_size)


@triton.jit
def _store_heads(
    x: tl.tensor,
    numbers: tl.tensor,
    peaks: tl.tensor,
    place: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
) -> None:
    head = tl.arange(0, triton.next_power_of_2(heads))[:, None]
    d = tl.arange(0, triton.next_power_of_2(size))[None, :]
    real, kept = (
        (head < heads) & (d < size),
        (place // _PAGE * heads + head) * _PAGE + place % _PAGE,
    )
    new = tl.load(x + (tl.program_id(0) * heads + head) * size + d, real, other=0).to(tl.float32)
    if peaks is not None:
        peak = tl.maximum(tl.max(tl.abs(new), 1), _LEAST_PEAK)[:, None]
        tl.store(peaks + kept, peak, head < heads)
        new *= _LARGEST / peak
    tl.store(numbers + kept * size + d, new.to(numbers.dtype.element_ty), real)


class Tiling(NamedTuple):
    block: int  # keys at a time
    warps: int
    stages: int


def tiling_for(q: Tensor, keys: Paged, layout: Layout) -> Tiling:
    block = max(16, min(64, _TILE_BYTES // (padded(q.shape[2]) * q.element_size())))
    return Tiling(block, 4, 2)


def attend(
    q: Float[Tensor, "T N D"], keys: Paged, values: Paged, layout: Layout, options: AttentionOptions
) -> Float[Tensor, "T N E"]:
    """One program for each tile of tokens and key head, which reads only that row's own keys."""
    (tokens, heads, key_size), (_, kv_heads, _, value_size) = q.shape, values.numbers.shape
    lanes, tiling = triton.next_power_of_2(heads // kv_heads), tiling_for(q, keys, layout)
    tile = max(1, min(layout.stride, tiling.block // lanes))
    out = q.new_empty(tokens, heads, value_size)
    with torch.cuda.device_of(q):
        _attend[(tokens // tile * kv_heads,)](
            q.contiguous(),
            *keys,
            *values,
            out,
            layout.positions,
            layout.slots,
            layout.table,
            options.sinks,
            layout.table.shape[1],
            options.window or _NO_WINDOW,
            options.scale,
            options.soft_cap,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            lanes=lanes,
            tile=tile,
            queries=padded(tile * lanes),
            key_size=key_size,
            key_room=padded(key_size),
            value_size=value_size,
            value_room=padded(value_size),
            block=tiling.block,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return out


@triton.jit(do_not_specialize=["table_width", "window"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    key_peaks: tl.tensor,
    values: tl.tensor,
    value_peaks: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    lanes: tl.constexpr,
    tile: tl.constexpr,
    queries: tl.constexpr,
    key_size: tl.constexpr,
    key_room: tl.constexpr,
    value_size: tl.constexpr,
    value_room: tl.constexpr,
    block: tl.constexpr,
) -> None:
    first, kv_head = tl.program_id(0) // kv_heads * tile, tl.program_id(0) % kv_heads
    pair = tl.arange(0, queries)
    token, head = first + pair // lanes, kv_head * group + pair % lanes
    real = (pair < tile * lanes) & (pair % lanes < group)
    at = tl.load(positions + token, mask=real, other=-1).to(tl.int32)
    d, e = tl.arange(0, key_room)[None, :], tl.arange(0, value_room)[None, :]
    own = (token * (kv_heads * group) + head)[:, None]
    query = tl.load(q + own * key_size + d, mask=real[:, None] & (d < key_size), other=0)
    if key_peaks is not None:
        query = query.to(tl.float16)  # to which fp8 widens in one instruction

    top, total = tl.full([queries], -1e30, tl.float32), tl.zeros([queries], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + head, mask=real, other=0).to(tl.float32), total + 1
    mixed = tl.zeros([queries, value_room], tl.float32)
    pages = table + tl.load(slots + first) * table_width
    begin = tl.maximum(tl.load(positions + first).to(tl.int32) + 1 - window, 0)
    end = tl.max(at) + 1
    for number in range(begin // block, tl.cdiv(end, block)):
        key_at = number * block + tl.arange(0, block)
        known = key_at < end
        if block <= _PAGE:
            page = tl.load(pages + number * block // _PAGE)
        else:
            page = tl.load(pages + key_at // _PAGE, mask=known, other=0)
        kept = (page * kv_heads + kv_head) * _PAGE + key_at % _PAGE
        key = tl.load(keys + kept[:, None] * key_size + d, known[:, None] & (d < key_size), 0.0)
        value = tl.load(
            values + kept[:, None] * value_size + e, known[:, None] & (e < value_size), 0.0
        )
        scores = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee") * scale
        if key_peaks is not None:
            scores *= tl.load(key_peaks + kept, known, other=0)[None, :] * (1 / _LARGEST)
        if soft_cap is not None:
            scores = soft_cap * (2 * tl.sigmoid(2 * scores / soft_cap) - 1)  # tanh
        back = at[:, None] - key_at[None, :]
        scores = tl.where((back >= 0) & (back < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        if value_peaks is not None:  # divided by `_LARGEST` last, or they would underflow
            weights *= tl.load(value_peaks + kept, known, other=0)[None, :]
        mixed *= shrink[:, None]
        mixed = tl.dot(weights.to(query.dtype), value.to(query.dtype), mixed, "ieee")
    if value_peaks is not None:
        total *= _LARGEST
    mixed /= tl.maximum(total, 1e-30)[:, None]
    tl.store(out + own * value_size + e, mixed, mask=real[:, None] & (e < value_size))
