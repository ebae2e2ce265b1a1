"""The device's side of continuous batching: prefill passes, and rounds of decoding steps."""

import concurrent.futures
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.config.sampler import Sampler
from dflash_jax.data.images.tokens import has_images
from dflash_jax.decoding.graphs import Graphs
from dflash_jax.decoding.layout import PADDING, PAGE, Layout
from dflash_jax.decoding.logits import ROWS, History, adjusted
from dflash_jax.decoding.passes import (
    CacheShape,
    Pass,
    final_states,
    logits_of,
    operations,
    read_images,
)
from dflash_jax.target.gpus import staged
from dflash_jax.target.load import Target

_PREFILL_TOKENS = 4096  # in a pass
_PREFILL_STRIDE, _PREFILL_UNIT = 8, 512  # the second of a graph
_LEAST_ROWS, _TILE_ROWS = 32, 128  # of a graph, and of a product
MOST_STEPS = 16  # of a round
PLAIN = -1  # the start of a row that has neither filters nor penalties


class Rows(NamedTuple):
    """What a round starts from."""

    tokens: Sequence[int]  # each row's last, which the cache does not hold yet
    positions: Sequence[int]  # of that token
    ends: Sequence[int]  # the first position that the row must not reach
    slots: Sequence[int]
    seeds: Sequence[int]
    starts: Sequence[int]  # the position of each answer's first token, or `PLAIN`
    temperatures: Sequence[float]


class Prompt(NamedTuple):
    slot: int
    tokens: list[int]
    cached: int  # its first so many are in its pages already


class Steps:
    """Everything but `written` only queues work on the device. Call it within `own_queue`."""

    def __init__(
        self,
        target: Target,
        shape: CacheShape,
        slots: int,
        pages: int,
        max_length: int,
        sampler: Sampler,
    ) -> None:
        self._target, self._taps, device = target, shape.taps, target.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        width, room = min(pages, -(-max_length // PAGE)), _graph_size(slots)
        with self.own_queue():  # or memory that is freed during a round could be handed out again
            self._cache = shape.allocate(slots, pages)
            self._no_features = target.embedding.new_zeros(
                1, len(shape.taps) * target.head.shape[1]
            )
            self._table = torch.zeros(slots, width, dtype=torch.long, device=device)
            # Each slot's tokens, if penalties need them. A last row takes those of padding.
            self._history = self._table.new_zeros(
                slots + 1, width * PAGE if sampler.penalizes else 1
            )
            # A graph reads and writes these in place. Each is a tensor of its own, so is aligned.
            self._rows: Any = Rows._make(
                torch.zeros(room, dtype=dtype, device=device)
                for dtype in [torch.long] * 6 + [torch.float32]
            )
            # By slot, what RoPE adds to a position behind images.
            self._shifts = self._table.new_zeros(slots) if target.info.vision else None
            self.states = target.embedding.new_zeros(room, target.head.shape[1])  # of the last step
            self._pack = self._table.new_zeros(4, _PREFILL_TOKENS)
            self._written = self._table.new_zeros(MOST_STEPS, room)  # in this round
            self._taken = self._table.new_zeros(1)  # of its steps
        self._sampler = sampler
        self._graphs: Graphs | None = None
        self._queueing: concurrent.futures.Future[None] | None = None
        self._round = 0, 0  # its steps and rows

    def own_queue(self) -> contextlib.AbstractContextManager[Any]:
        """Work within this follows all that is queued, and holds up no later work of others."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._target.device))
        return torch.cuda.stream(self._stream)

    def use_graphs(self) -> None:
        """Raises if a step waits for the host, as some mixtures of experts do."""
        assert self._stream
        with self.own_queue():
            self._graphs = Graphs(self._stream)
            self._rows.positions.fill_(PADDING)
            self._graphs.run(self._step, _LEAST_ROWS)
            self._prefill(_empty_pack(), _PREFILL_STRIDE)
            self._stream.synchronize()  # the caller may now change the weights

    def allot(self, entries: list[tuple[int, int, int]]) -> None:
        """Each entry is a slot, the number of one of its pages, and that page."""
        if entries:
            slots, numbers, pages = staged(np.array(entries).T, self._target.device)
            self._table[slots, numbers] = pages

    def prefill(self, prompts: Sequence[Prompt]) -> None:
        """Put each slot's tokens into the cache, in packs. A long prompt spans several."""
        pack, used = _empty_pack(), 0
        for slot, prompt, done in prompts:
            if self._shifts is not None:
                self._shifts[slot] = self._read_images(slot, prompt) if has_images(prompt) else 0
                done = len(prompt) if has_images(prompt) else done
            if done and self._sampler.penalizes:
                self._history[slot, :done] = staged(
                    self._target.info.plain(prompt[:done]), self._target.device
                )
            while count := min(len(prompt) - done, _PREFILL_TOKENS - used):
                tokens, positions, slots, counts = pack[:, used : used + count]
                tokens[:], positions[:] = prompt[done : done + count], range(done, done + count)
                slots[:], counts[0] = slot, count
                done, used = done + count, used + count + -count % _PREFILL_STRIDE
                if used == _PREFILL_TOKENS:
                    self._prefill(pack, used)
                    pack, used = _empty_pack(), 0
        if used:
            self._prefill(pack, used)

    def _read_images(self, slot: int, prompt: list[int]) -> Tensor | int:
        pack = _empty_pack(len(prompt) + -len(prompt) % _PREFILL_STRIDE)
        pack[:2, : len(prompt)] = prompt, range(len(prompt))
        pack[2], pack[3, 0] = slot, len(prompt)
        _, positions, slots, counts = staged(pack, self._target.device)
        layout = Layout(positions, slots, counts, self._table, _PREFILL_STRIDE)
        return read_images(self._target, pack[0], Pass(layout, self._cache), self._taps)

    def _prefill(self, pack: Int[np.ndarray, "4 T"], used: int) -> None:
        self._pack.copy_(staged(pack, self._target.device))
        if self._graphs:
            self._graphs.run(self._read_pack, min(used + -used % _PREFILL_UNIT, _PREFILL_TOKENS))
        else:
            self._read_pack(used)

    def _read_pack(self, size: int) -> None:
        tokens, positions, slots, counts = self._pack[:, :size]
        layout = Layout(positions, slots, counts, self._table, _PREFILL_STRIDE)
        self._remember(tokens, positions, slots)
        final_states(self._target, tokens, positions, Pass(layout, self._cache), self._taps)

    def decode(self, rows: Rows, steps: int) -> None:
        count = len(rows.tokens)
        self._rows.positions.fill_(PADDING)
        for tensor, values in zip(self._rows, rows, strict=True):
            tensor[:count] = staged(np.array(values), tensor.device, tensor.dtype)
        self._taken.zero_()
        self._round = steps, count
        if self._graphs:
            self._queueing = self._graphs.repeat(self._step, _graph_size(count), steps)
        else:
            for _ in range(steps):
                self._step(count)

    def written(self) -> list[list[int]]:
        """Each row's tokens from the last round. Those past its end mean nothing."""
        if self._queueing:
            self._queueing.result()
        steps, count = self._round
        with torch.cuda.stream(self._stream):
            return self._written[:steps, :count].T.tolist()

    def features(self, pages: list[int], length: int) -> Float[Tensor, "length F"]:
        """Of a row that has ended, on the caller's queue. Nothing reads those of its last token."""
        whole, rest = divmod(length - 1, PAGE)
        parts = [self._cache[-1][page] for page in pages[:whole]]
        parts += [self._cache[-1][page, :rest] for page in pages[whole : whole + 1]]
        return torch.cat([*parts, self._no_features])  # in one launch, since the host is busy

    def _step(self, size: int) -> None:
        target, rows = self._target, Rows._make(tensor[:size] for tensor in self._rows)
        tokens, positions, ends, slots, seeds, starts, temperatures = map(torch.as_tensor, rows)
        live = positions != PADDING
        layout = Layout(positions, slots, live.long(), self._table, stride=1)
        rotated = positions if self._shifts is None else positions + self._shifts[slots]
        states = final_states(target, tokens, rotated, Pass(layout, self._cache), self._taps)
        self.states[:size] = states
        self._remember(tokens, positions, slots)
        logits, sample = logits_of(target, states), operations(target.device).sample
        if self._sampler.is_plain:
            tokens.copy_(sample(logits, temperatures, seeds, positions))
        else:
            for part in (slice(first, first + ROWS) for first in range(0, size, ROWS)):
                history = History.up_to(self._history[slots[part]], starts[part], positions[part])
                own = adjusted(logits[part], self._sampler, history)
                own = own.where(starts[part, None] != PLAIN, logits[part])
                tokens[part] = sample(own, temperatures[part], seeds[part], positions[part])
        positions.copy_(torch.where(live & (positions + 1 < ends), positions + 1, PADDING))
        self._written[self._taken, :size] = tokens
        self._taken += 1

    def _remember(
        self, tokens: Int[Tensor, " T"], positions: Int[Tensor, " T"], slots: Int[Tensor, " T"]
    ) -> None:
        if self._sampler.penalizes:
            rows = torch.where(positions != PADDING, slots, len(self._history) - 1)
            self._history[rows, positions.clamp(min=0)] = tokens


def _empty_pack(size: int | None = None) -> Int[np.ndarray, "4 T"]:
    """Tokens, and the positions, slots and counts of a `Layout`."""
    pack = np.zeros((4, size or _PREFILL_TOKENS), np.int64)
    pack[1] = PADDING
    return pack


def _graph_size(rows: int) -> int:
    if rows > _TILE_ROWS:
        return rows + -rows % _TILE_ROWS
    return max(_LEAST_ROWS, 1 << (rows - 1).bit_length())
