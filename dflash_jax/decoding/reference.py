"""The decoder's operations in plain torch. A CPU runs these."""

import collections
from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from dflash_jax.decoding.layout import PAGE, Layout, Paged
from dflash_jax.target.fp8.reference import LARGEST, quantize_rows
from dflash_jax.target.packing.attention import AttentionOptions


def _runs(layout: Layout) -> Iterator[tuple[slice, int, int]]:
    """Each run's tokens in the pass, its slot and its first position."""
    rows = zip(
        layout.counts.tolist(), layout.slots.tolist(), layout.positions.tolist(), strict=True
    )
    for first, (count, slot, start) in enumerate(rows):
        if count:
            yield slice(first, first + count), slot, start


def store(
    k: Float[Tensor, "T M D"],
    v: Float[Tensor, "T M E"],
    keys: Paged,
    values: Paged,
    places: Int[Tensor, " T"],
) -> None:
    """A token's place is its page times `PAGE`, plus its line in that page."""
    at = places // PAGE, slice(None), places % PAGE
    for new, (numbers, peaks) in ((k, keys), (v, values)):
        if peaks is None:
            numbers[at] = new.to(numbers.dtype)
        else:
            numbers[at], scales = quantize_rows(new)
            peaks[at] = LARGEST * scales[..., 0]


def attend(
    q: Float[Tensor, "T N D"], keys: Paged, values: Paged, layout: Layout, options: AttentionOptions
) -> Float[Tensor, "T N E"]:
    """The pass's own keys and values are in the cache already. Runs of one shape go together."""
    alike = collections.defaultdict[tuple[int, int], list[range]](list)
    for run, _, start in _runs(layout):
        tokens = range(run.start, run.stop)
        alike[len(tokens), -(-(start + len(tokens)) // PAGE)].append(tokens)
    out = q.new_zeros(*q.shape[:2], values.numbers.shape[-1])
    for runs in alike.values():
        at = torch.tensor(runs)
        positions = layout.positions[at]
        places = _places(layout.table[layout.slots[at[:, 0]]], positions[:, -1:])
        k, v = (_read(paged, places).to(q.dtype) for paged in (keys, values))
        out[at] = _attention(q[at], k, v, positions, options)
    return out


def _places(pages: Int[Tensor, "runs pages"], last: Int[Tensor, "runs 1"]) -> Int[Tensor, "runs K"]:
    """Where each position lies in the cache. A shorter run repeats its last, which is written."""
    positions = torch.arange(int(last.max()) + 1).minimum(last)
    return pages.gather(1, positions // PAGE) * PAGE + positions % PAGE


def _read(paged: Paged, places: Int[Tensor, "runs K"]) -> Float[Tensor, "runs M K D"]:
    heads, places = paged.numbers.shape[1], places[:, None]
    rows = (places // PAGE * heads + torch.arange(heads)[:, None]) * PAGE + places % PAGE
    numbers = functional.embedding(rows, paged.numbers.flatten(0, 2))
    if paged.peaks is None:
        return numbers
    return numbers.float() * (paged.peaks.flatten()[rows, None] / LARGEST)


def _attention(
    q: Float[Tensor, "runs count N D"],
    k: Float[Tensor, "runs M K D"],
    v: Float[Tensor, "runs M K E"],
    positions: Int[Tensor, "runs count"],
    options: AttentionOptions,
) -> Float[Tensor, "runs count N E"]:
    (runs, count, heads, size), (_, kv_heads, length, _) = q.shape, k.shape
    grouped = q.transpose(1, 2).reshape(runs, kv_heads, -1, size)
    scores = (grouped @ k.mT).float().view(runs, heads, count, length) * options.scale
    if cap := options.soft_cap:
        scores = cap * torch.tanh(scores / cap)
    behind = positions[:, None, :, None] - torch.arange(length)
    scores.masked_fill_((behind < 0) | (behind >= (options.window or length)), -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(runs, -1, count, 1)], -1)
    weights = scores.softmax(-1)[..., :length].to(v.dtype).reshape(runs, kv_heads, -1, length)
    return (weights @ v).view(runs, heads, count, -1).transpose(1, 2)


def convolve(
    x: Float[Tensor, "T C"],
    weight: Float[Tensor, "C taps"],
    kept: Float[Tensor, "slots taps C"],
    layout: Layout,
) -> Float[Tensor, "T C"]:
    """Causal and depthwise, then SiLU. `kept` has the input of position p at p mod taps."""
    out, taps = torch.zeros_like(x), weight.shape[1]
    for run, slot, start in _runs(layout):
        earlier = kept[slot].roll(-start, 0) if start else torch.zeros_like(kept[slot])
        inputs = torch.cat([earlier, x[run]])
        kept[slot] = inputs[-taps:].roll(start + run.stop - run.start, 0)
        out[run] = functional.silu((inputs[1:].unfold(0, taps, 1).float() * weight).sum(-1))
    return out


def recur(
    mixed: Float[Tensor, "T C"],
    gate: Float[Tensor, "T N"],
    beta: Float[Tensor, "T N"],
    states: Float[Tensor, "slots N E D"],
    layout: Layout,
) -> Float[Tensor, "T N E"]:
    """The gated delta rule, a token at a time. `mixed` is q, k and v side by side."""
    _, heads, value_size, key_size = states.shape
    key_width = (mixed.shape[1] - heads * value_size) // 2
    q, k, v = mixed.float().split([key_width, key_width, heads * value_size], dim=-1)

    def unit(y: Tensor) -> Tensor:
        y = y.unflatten(-1, (-1, key_size))
        y = y * torch.rsqrt(y.square().sum(-1, keepdim=True) + 1e-6)
        return y.repeat_interleave(heads // y.shape[1], dim=1)[..., None]

    q, k, v = unit(q) * key_size**-0.5, unit(k), v.unflatten(-1, (heads, -1, 1))
    decay, beta = gate.exp()[..., None, None], beta[..., None, None]
    out = mixed.new_zeros(len(mixed), heads, value_size)
    for run, slot, start in _runs(layout):
        state = states[slot] if start else states[slot].zero_()
        for t in range(run.start, run.stop):
            state *= decay[t]
            state.addcmul_(beta[t] * (v[t] - state @ k[t]), k[t].mT)
            out[t] = (state @ q[t])[..., 0]
    return out


def sample(
    logits: Float[Tensor, "rows V"],
    temperatures: Float[Tensor, " rows"],
    seeds: Int[Tensor, " rows"],
    positions: Int[Tensor, " rows"],
) -> Int[Tensor, " rows"]:
    """A row's random numbers depend on its seed and position alone."""
    chosen = logits.argmax(-1)
    for row in temperatures.nonzero()[:, 0].tolist():
        random = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[row]))))
        odds = (logits[row].float() / temperatures[row]).softmax(-1)
        chosen[row] = torch.multinomial(odds, 1, generator=random)[0]
    return chosen
