"""The decoder's operations as Triton kernels. `reference.py` says what each computes.

No shape depends on a row's length and the host never waits, so a CUDA graph can hold them.
"""

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.decoding.layout import Layout
from dflash_jax.decoding.paged_attention import attend, padded, store

__all__ = ["attend", "convolve", "recur", "sample", "store"]


def convolve(
    x: Float[Tensor, "T C"],
    weight: Float[Tensor, "C taps"],
    kept: Float[Tensor, "slots taps C"],
    layout: Layout,
) -> Float[Tensor, "T C"]:
    (tokens, channels), taps, block = x.shape, weight.shape[1], 256
    out = x.new_zeros(x.shape)
    with torch.cuda.device_of(x):
        _convolve[tokens // layout.stride, triton.cdiv(channels, block)](
            x.contiguous(),
            weight.contiguous(),
            kept,
            out,
            layout.positions,
            layout.slots,
            layout.counts,
            layout.stride,
            channels=channels,
            taps=taps,
            tap_room=triton.next_power_of_2(taps),
            block=block,
            num_warps=2,
        )
    return out


@triton.jit(do_not_specialize=["stride"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    kept: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    stride: tl.tensor,
    channels: tl.constexpr,
    taps: tl.constexpr,
    tap_room: tl.constexpr,
    block: tl.constexpr,
) -> None:
    first = tl.program_id(0) * stride
    count = tl.load(counts + first).to(tl.int32)
    if count > 0:
        start = tl.load(positions + first).to(tl.int32)
        channel = tl.program_id(1) * block + tl.arange(0, block)
        tap = tl.arange(0, tap_room)[:, None]
        real = (tap < taps) & (channel < channels)[None, :]
        own = kept + (tl.load(slots + first) * taps + tap) * channels + channel[None, :]
        inputs = tl.load(own, mask=real & (start > 0), other=0)
        for n in range(count):
            here, newest = (first + n) * channels + channel, (start + n) % taps
            inputs = tl.where(tap == newest, tl.load(x + here, channel < channels)[None, :], inputs)
            turned = (tap + taps - 1 - newest) % taps
            weights = tl.load(weight + channel[None, :] * taps + turned, mask=real, other=0)
            total = tl.sum(inputs.to(tl.float32) * weights.to(tl.float32), 0)
            tl.store(out + here, total * tl.sigmoid(total), mask=channel < channels)
        tl.store(own, inputs, mask=real)


def recur(
    mixed: Float[Tensor, "T C"],
    gate: Float[Tensor, "T N"],
    beta: Float[Tensor, "T N"],
    states: Float[Tensor, "slots N E D"],
    layout: Layout,
) -> Float[Tensor, "T N E"]:
    """A program keeps some rows of one head's state in registers for a whole run."""
    (tokens, width), (_, heads, value_size, key_size), block = mixed.shape, states.shape, 32
    out = mixed.new_zeros(tokens, heads, value_size)
    with torch.cuda.device_of(mixed):
        _recur[triton.cdiv(value_size, block), heads, tokens // layout.stride](
            mixed,
            gate.contiguous(),
            beta.contiguous(),
            states,
            out,
            layout.positions,
            layout.slots,
            layout.counts,
            layout.stride,
            key_size**-0.5,
            heads=heads,
            key_heads=(width - heads * value_size) // (2 * key_size),
            key_size=key_size,
            key_room=padded(key_size),
            value_size=value_size,
            block=block,
        )
    return out


@triton.jit(do_not_specialize=["stride"])
def _recur(
    mixed: tl.tensor,
    gate: tl.tensor,
    beta: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    key_room: tl.constexpr,
    value_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    first, head = tl.program_id(2) * stride, tl.program_id(1)
    count = tl.load(counts + first).to(tl.int32)
    if count > 0:
        d, e = tl.arange(0, key_room), tl.program_id(0) * block + tl.arange(0, block)
        real = (e < value_size)[:, None] & (d < key_size)[None, :]
        lines = (tl.load(slots + first) * heads + head) * value_size + e
        own = states + lines[:, None] * key_size + d[None, :]
        state = tl.load(own, mask=real & (tl.load(positions + first) > 0), other=0)
        key_width, q_at = key_heads * key_size, head // (heads // key_heads) * key_size + d
        for token in range(first, first + count):
            row, here = mixed + token * (2 * key_width + heads * value_size), token * heads + head
            q = tl.load(row + q_at, mask=d < key_size, other=0).to(tl.float32)
            k = tl.load(row + key_width + q_at, mask=d < key_size, other=0).to(tl.float32)
            v = tl.load(row + 2 * key_width + head * value_size + e, mask=e < value_size, other=0)
            q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * scale
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            state *= tl.exp(tl.load(gate + here))
            surprise = v.to(tl.float32) - tl.sum(state * k[None, :], 1)
            state += (tl.load(beta + here).to(tl.float32) * surprise)[:, None] * k[None, :]
            tl.store(out + here * value_size + e, tl.sum(state * q[None, :], 1), e < value_size)
        tl.store(own, state, mask=real)


def sample(
    logits: Float[Tensor, "rows V"],
    temperatures: Float[Tensor, " rows"],
    seeds: Int[Tensor, " rows"],
    positions: Int[Tensor, " rows"],
) -> Int[Tensor, " rows"]:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    chosen = torch.empty_like(seeds)
    with torch.cuda.device_of(logits):
        _sample[(len(logits),)](
            logits.contiguous(), temperatures, seeds, positions, chosen, logits.shape[1], 2048
        )
    return chosen


@triton.jit
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + row)
    stream = (tl.load(seeds + row) << 32) + tl.load(positions + row)
    best, leader = tl.full([block], float("-inf"), tl.float32), tl.zeros([block], tl.int32)
    for start in range(0, vocabulary, block):
        token = start + tl.arange(0, block)
        score = tl.load(logits + row * vocabulary + token, token < vocabulary, float("-inf"))
        score = score.to(tl.float32)
        if temperature > 0:
            # -log(1 - u), by its series where 1 - u would round: that is the tail that wins.
            u = tl.maximum(tl.rand(stream, token), 1e-10)
            wait = tl.where(u < 1e-3, u + u * u / 2, -tl.log(1 - u))
            score -= temperature * tl.log(wait)
        best, leader = tl.maximum(best, score), tl.where(score > best, token, leader)
    tl.store(chosen + row, tl.min(tl.where(best == tl.max(best), leader, vocabulary - 1)))
