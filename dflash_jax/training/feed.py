"""Batches for the step, made ahead of time on one background thread."""

import collections
import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from dflash_jax.data.packs import Pack, PackStream, make_pack
from dflash_jax.target.handoff import Stack
from dflash_jax.training import sharding
from dflash_jax.training.sharding import SPLIT
from dflash_jax.training.step import Batch

# A replica of the target, or the feature cache. Returns a torch tensor [T, F].
Source = Callable[[Pack], Any]


class Delivery(NamedTuple):
    """One step's input. Keep it until that step is done, since torch reuses freed memory."""

    batch: Batch
    packs: list[Pack]
    stacks: list[Stack]


class Feed:
    """Step s takes packs s·n to s·n + n - 1, whatever the devices and however long each takes."""

    def __init__(
        self,
        stream: PackStream,
        sources: Sequence[Source],
        mesh: Mesh,
        feature_type: tuple[int, Any],
        packs_per_step: int,
        seed: int,
        steps: range,
    ) -> None:
        self._stream, self._sources, self._mesh = stream, sources, mesh
        self._width, self._dtype = feature_type
        self._packs_per_step, self._seed = packs_per_step, seed
        self._upcoming = iter(steps)
        self._launched = 0
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "feed")
        self._queue: collections.deque[concurrent.futures.Future[Delivery]] = collections.deque()
        for _ in range(1 + -(-len(sources) // packs_per_step)):  # enough to occupy every replica
            self._order_next()

    def _order_next(self) -> None:
        if (step := next(self._upcoming, None)) is not None:
            self._queue.append(self._thread.submit(self._make, step))

    def ready(self) -> bool:
        head = self._queue[0]
        return head.done() and all(stack.ready() for stack in head.result().stacks)

    def take(self) -> Delivery:
        """The next step's input, once its features exist. Raises what the thread raised."""
        delivery = self._queue.popleft().result()
        for stack in delivery.stacks:
            stack.wait()
        self._order_next()
        return delivery

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _make(self, step: int) -> Delivery:
        size, count, mesh = self._stream.size, self._packs_per_step, self._mesh
        each = -(-count // mesh.size)
        indices = step * count + np.arange(each * mesh.size)
        empty = make_pack([], size)
        packs = [self._stream[i] if n < count else empty for n, i in enumerate(indices.tolist())]

        stacks, parts = [], []
        for n, device in enumerate(mesh.devices.flat):
            if device in mesh.local_devices:
                stacks.append(Stack((each, size, self._width), self._dtype, device))
                parts.append(stacks[-1].fill(map(self._job, packs[n * each : (n + 1) * each])))
        lottery = np.stack([np.full_like(indices, self._seed), indices], 1).astype(np.uint32)
        fields = [np.stack([pack[field] for pack in packs]) for field in range(3)]
        small = (sharding.place(x, mesh, SPLIT) for x in (*fields, lottery))
        return Delivery(Batch(sharding.assemble(parts, mesh, SPLIT), *small), packs, stacks)

    def _job(self, pack: Pack) -> Callable[[], Any] | None:
        if not pack.used:
            return None
        self._launched += 1
        return functools.partial(self._sources[self._launched % len(self._sources)], pack)
