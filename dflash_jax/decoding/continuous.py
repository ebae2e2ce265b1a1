"""Continuous batching: which requests run, and which pages of the cache each holds.

The host looks at the device once a round. A row that has ended is then replaced. Pages are handed
out as rows grow; when they run out, the youngest rows wait, and are later prefilled again. No
decision depends on timing, so the same requests give the same batches.
"""

import collections
import dataclasses
import functools
import itertools
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.config.sampler import GREEDY, Sampler
from dflash_jax.data.images.tokens import has_images
from dflash_jax.decoding.interface import Demand, Request
from dflash_jax.decoding.layout import PAGE
from dflash_jax.decoding.pages import Pages, page_names
from dflash_jax.decoding.passes import CacheShape
from dflash_jax.decoding.steps import MOST_STEPS, PLAIN, Prompt, Rows, Steps
from dflash_jax.errors import UserError
from dflash_jax.target.load import Target

_GPU_ROWS, _CPU_ROWS = 2048, 64  # more gain nothing
_CPU_BYTES = 4 << 30
_WORKING_BYTES = 3 << 30  # left for a pass's activations and logits
_TYPICAL = 640  # tokens in a row, for dividing the memory between rows and pages
_AMPLE = 2048  # tokens in the average row, beyond which no memory is set aside
_MOST_NEW = 256  # rows; the GPU begins on some while the host prepares the rest
_MOST_PICTURED = 8  # new rows in a round. Each is slow, and a deadline would find no answer done.
_PICTURED_AHEAD = 2 * _MOST_PICTURED
_FUTILE_EVERY = 128  # tokens


class Capacity(NamedTuple):
    slots: int
    pages: int  # with page 0, which no row holds


def capacity_for(shape: CacheShape, demand: Demand) -> Capacity:
    """As many rows and pages as the free memory holds, on the device that has least room."""
    token_bytes, row_bytes = shape.bytes_by_device(True), shape.bytes_by_device(False)
    room = {device: free_bytes(device, demand) for device in token_bytes}
    most = _GPU_ROWS if any(device.type == "cuda" for device in room) else _CPU_ROWS
    typical = min(demand.max_length, _TYPICAL) + PAGE
    fitting = min(free // (row_bytes[d] + typical * token_bytes[d]) for d, free in room.items())
    slots = max(1, min(demand.rows or most, most, fitting))
    tile = 128 if slots > 512 else 32  # of a product
    slots -= slots % tile if slots == fitting > 64 else 0
    tokens = demand.max_length + slots * (min(demand.max_length, _AMPLE) + 2 * PAGE)
    for device, free in room.items():
        tokens = min(tokens, (free - slots * row_bytes[device]) // max(token_bytes[device], 1))
    return Capacity(slots, 1 + max(tokens // PAGE, 8))


def free_bytes(device: torch.device, demand: Demand) -> int:
    """The usable memory, in steps of 256 MiB so that the batch seldom differs between runs."""
    if device.type != "cuda":
        return _CPU_BYTES
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    share = demand.memory_share * max(0.97 * free - _WORKING_BYTES, 0.25 * free)
    usable = int(min(share, max(demand.most_bytes - _WORKING_BYTES, 0.25 * demand.most_bytes)))
    return usable - usable % (1 << 28) or usable


@dataclasses.dataclass(eq=False)
class _Row:
    request: Request
    slot: int
    pages: list[int] = dataclasses.field(default_factory=list)
    should_abort: bool = False


class ContinuousDecoder:
    def __init__(
        self,
        target: Target,
        shape: CacheShape,
        capacity: Capacity,
        max_length: int,
        sampler: Sampler = GREEDY,
    ) -> None:
        self._capacity, self._sampler, self.is_eager = capacity, sampler, True
        self.steps = Steps(target, shape, capacity.slots, capacity.pages, max_length, sampler)
        self.round = MOST_STEPS if target.device.type == "cuda" else 1
        self._free_slots = list(reversed(range(capacity.slots)))
        self._pages = Pages(capacity.pages)
        self._may_share = all(store.per_token for store in shape.stores)  # a recurrence may not
        self._waiting = collections.deque[Request]()
        self._running: list[_Row] = []  # oldest first
        self._has_features, self._vision = bool(shape.taps), target.info.vision
        self._lent = 0  # pages of ended rows whose features are yet to be taken
        self._returned = collections.deque[list[int]]()  # by any thread
        tokens = (capacity.pages - 1) * PAGE
        self.description = f"continuous batching of {capacity.slots} rows and {tokens:,} tokens"
        self.description += " in fp8" * shape.in_fp8

    @property
    def wanted(self) -> int:
        """Enough to fill the free slots, and those that a round is likely to free."""
        free = min(len(self._free_slots), _MOST_NEW)
        return free + -(-self._capacity.slots // 4) - len(self._waiting)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        assert request.sampler.is_plain or request.sampler == self._sampler
        self._waiting.append(request)

    def launch(self) -> None:
        while self._returned:
            self._lent -= len(self._returned[0])
            self._pages.release(self._returned.popleft())
        with self.steps.own_queue():
            self._launch()

    def _launch(self) -> None:
        entries: list[tuple[int, int, int]] = []
        self._grow_running(entries)
        admitted = self._admit(entries)
        if not self._running:
            if self._waiting and not self._lent:
                raise UserError(
                    f"The memory beside the target holds {(self._capacity.pages - 1) * PAGE:,} "
                    f"tokens, and a chat has reached {self._waiting[0].length:,}. Lower "
                    "generate.max_new_tokens, or raise target.gpus_per_replica."
                )
            return
        self._begin_images(admitted)
        self.steps.allot(entries)
        self.steps.prefill(admitted)
        requests = [row.request for row in self._running]
        rows = Rows(
            tokens=[(r.answer or r.prompt)[-1] for r in requests],
            positions=[r.length - 1 for r in requests],
            ends=[len(r.prompt) + r.limit - 1 for r in requests],
            slots=[row.slot for row in self._running],
            seeds=[r.seed for r in requests],
            starts=[PLAIN if r.sampler.is_plain else len(r.prompt) for r in requests],
            temperatures=[r.sampler.temperature for r in requests],
        )
        self.steps.decode(rows, min(self.round, max(r.limit - len(r.answer) for r in requests)))
        for row, r in zip(self._running, requests, strict=True):  # while the device works
            if r.should_abort and len(r.answer) % _FUTILE_EVERY < self.round <= len(r.answer):
                row.should_abort = r.should_abort(r.answer)

    def collect(self, seconds: float | None = None) -> list[Request]:
        if not self._running:
            return []
        ended, going_on = [], []
        for row, tokens in zip(self._running, self.steps.written(), strict=True):
            if row.should_abort or row.request.extend(tokens):
                ended.append(self._end(row))
            else:
                going_on.append(row)
        self._running = going_on
        return ended

    def drain(self) -> list[Request]:
        rest = [*map(self._end, self._running), *self._waiting]
        self._running, self._waiting = [], collections.deque()
        return rest

    def _grow_running(self, entries: list[tuple[int, int, int]]) -> None:
        lacking = [self._pages_needed(row.request) - len(row.pages) for row in self._running]
        total = sum(lacking)
        while total > self._pages.free:
            total -= lacking.pop()
            self._waiting.appendleft(self._release(self._running.pop()))
        for row, count in zip(self._running, lacking, strict=True):
            if count:
                self._grow(row, count, entries)

    def _admit(self, entries: list[tuple[int, int, int]]) -> list[Prompt]:
        """A page stays free for each running row, so that a new one is not put back at once."""
        admitted, pictured = [], 0
        while self._waiting and self._free_slots and pictured < _MOST_PICTURED:
            tokens = (self._waiting[0].prompt + self._waiting[0].answer)[:-1]
            pictured += (is_pictured := has_images(tokens))
            names = page_names(tokens) if self._may_share and not is_pictured else []
            shared = self._pages.find(names)
            count = self._pages_needed(self._waiting[0]) - len(shared)
            if count + self._pages.unused(shared) + len(self._running) > self._pages.free:
                break
            self._pages.share(shared)
            row = _Row(self._waiting.popleft(), self._free_slots.pop(), list(shared))
            entries += [(row.slot, number, page) for number, page in enumerate(shared)]
            self._grow(row, count, entries)
            self._pages.name(row.pages, names)  # each layer stores a pass's keys before it attends
            self._running.append(row)
            admitted.append(Prompt(row.slot, tokens, len(shared) * PAGE))
        return admitted

    def _begin_images(self, admitted: list[Prompt]) -> None:
        """Other threads make the pixels of the next rounds too, so that they never stand idle."""
        if self._vision:
            coming = (r.prompt for r in itertools.islice(self._waiting, _PICTURED_AHEAD))
            for tokens in [*(prompt.tokens for prompt in admitted), *coming]:
                self._vision.begin([tokens])

    def _pages_needed(self, request: Request) -> int:
        """A row's pages after the next round. The last token of an answer is never fed back."""
        tokens = min(request.length + self.round, len(request.prompt) + request.limit) - 1
        return -(-tokens // PAGE)

    def _grow(self, row: _Row, count: int, entries: list[tuple[int, int, int]]) -> None:
        for _ in range(count):
            row.pages.append(self._pages.take())
            entries.append((row.slot, len(row.pages) - 1, row.pages[-1]))

    def _end(self, row: _Row) -> Request:
        if self._has_features and row.request.wants_features:
            take = functools.partial(self._take_features, row.pages, row.request.length)
            row.request.take_features, self._lent = take, self._lent + len(row.pages)
            row.pages = []
        return self._release(row)

    def _take_features(self, pages: list[int], length: int, first: int) -> Float[Tensor, "n F"]:
        skipped, within = divmod(first, PAGE)
        features = self.steps.features(pages[skipped:], length - skipped * PAGE)[within:]
        self._returned.append(pages)
        return features

    def _release(self, row: _Row) -> Request:
        self._free_slots.append(row.slot)
        self._pages.release(row.pages)
        return row.request
