"""Triton kernels that write the paged cache and attend to it. `reference.py` says what they do."""

import math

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
_PAGE, _LOG2_E = tl.constexpr(PAGE), tl.constexpr(math.log2(math.e))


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


def attend(
    q: Float[Tensor, "T N D"], keys: Paged, values: Paged, layout: Layout, options: AttentionOptions
) -> Float[Tensor, "T N E"]:
    """One program for each tile of tokens and key head, which reads only that row's own keys."""
    (tokens, heads, key_size), (_, kv_heads, _, value_size) = q.shape, values.numbers.shape
    lanes, room = triton.next_power_of_2(heads // kv_heads), padded(key_size)
    block = max(16, min(PAGE, _TILE_BYTES // (room * q.element_size())))
    tile = max(1, min(layout.stride, block // lanes))
    queries, is_small = max(8, tile * lanes), room * q.element_size() <= 256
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
            queries=queries,
            key_size=key_size,
            key_room=room,
            value_size=value_size,
            value_room=padded(value_size),
            block=block,
            # On an H200, one warp reads 4.2 TB/s in bf16 and 3.7 in fp8; four read 4.0 and 3.0.
            num_warps=max(1, queries // 16) if is_small else 4,
            num_stages=5 if is_small else 2,  # looking up the page takes half of them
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
    d = tl.arange(0, key_room)[None, :]
    own = (token * (kv_heads * group) + head)[:, None]
    query = tl.load(q + own * key_size + d, mask=real[:, None] & (d < key_size), other=0)
    if key_peaks is not None:
        query = query.to(tl.float16)  # to which fp8 widens in one instruction

    top, total = tl.full([queries], -1e30, tl.float32), tl.zeros([queries], tl.float32)
    if sinks is not None:
        top, total = _LOG2_E * tl.load(sinks + head, mask=real, other=0).to(tl.float32), total + 1
    # Shared memory transposes only 16-bit numbers quickly, so values in fp8 are read in pairs.
    step: tl.constexpr = 1 if value_peaks is None else 2
    e = tl.arange(0, value_room // step)[None, :]
    mixed = tl.zeros([queries, value_room // step], tl.float32)
    odd = tl.zeros([queries, value_room // step], tl.float32)
    pages, line = table + tl.load(slots + first) * table_width, tl.arange(0, block)
    begin = tl.maximum(tl.load(positions + first).to(tl.int32) + 1 - window, 0)
    for number in range(begin // block, tl.cdiv(tl.max(at) + 1, block)):
        page = tl.load(pages + number * block // _PAGE)
        kept = (page * kv_heads + kv_head) * _PAGE + number * block % _PAGE
        key = tl.load(keys + kept * key_size + (line[:, None] * key_size + d), d < key_size, 0.0)
        scores = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee")
        if key_peaks is None:
            scores *= scale * _LOG2_E
        else:
            scores *= tl.load(key_peaks + kept + line)[None, :] * (scale * (_LOG2_E / _LARGEST))
        if soft_cap is not None:
            cap = soft_cap * _LOG2_E
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        back = at[:, None] - (number * block + line)[None, :]
        scores = tl.where((back >= 0) & (back < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)

        width: tl.constexpr = value_size // step
        within = line[:, None] * width + e
        if value_peaks is None:
            value = tl.load(values + kept * width + within, e < width, 0.0)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], "ieee")
        else:
            pairs = values.to(tl.pointer_type(tl.int16))
            value = tl.load(pairs + kept * width + within, e < width, 0)
            # They are divided by `_LARGEST` last, or they would underflow.
            shares = (weights * tl.load(value_peaks + kept + line)[None, :]).to(tl.float16)
            mixed = tl.dot(shares, _low_byte(value), mixed * shrink[:, None])
            odd = tl.dot(shares, _low_byte(value >> 8), odd * shrink[:, None])

    share = 1 / tl.maximum(total, 1e-30)[:, None]
    place, wanted = out + own * value_size + step * e, real[:, None] & (step * e < value_size)
    if value_peaks is not None:
        share /= _LARGEST
        tl.store(place + 1, odd * share, wanted)
    tl.store(place, mixed * share, wanted)


@triton.jit
def _low_byte(pairs: tl.tensor) -> tl.tensor:
    return pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
