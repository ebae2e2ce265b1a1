"""Batches for the step, made ahead of time on one background thread."""

import collections
import concurrent.futures
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from dflash_jax.data.drills import Lesson
from dflash_jax.data.echo import Use, uses
from dflash_jax.data.growing import GrowingStream, Stream
from dflash_jax.data.packs import Pack, PackStream, make_pack
from dflash_jax.features.handoff import Stack
from dflash_jax.features.kept import KeptFeatures
from dflash_jax.features.sources import FeatureSource
from dflash_jax.features.supply import Supply
from dflash_jax.planning.job import DRILL_USES, REFRESH_EVERY
from dflash_jax.planning.memory import steps_ahead
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.target.load import DTYPES
from dflash_jax.training import sharding
from dflash_jax.training.sharding import SPLIT
from dflash_jax.training.step import Batch

_REFRESHER_WINDOW = 7  # batches, so that over fifty steps lie between the uses of one


class Refreshers(NamedTuple):
    """Drills between the steps, without which a drafter forgets part of what it learned in them."""

    lesson: Lesson
    extractors: Sequence[FeatureSource]


class Delivery(NamedTuple):
    """One step's input. Keep it until that step is done, since torch reuses freed memory."""

    batch: Batch
    packs: list[Pack]
    stacks: list[Stack]
    number: int  # of its batch of packs
    refresher: Batch | None = None


class Batches:
    """Batch b has the packs b·n to b·n + n - 1, whatever the devices and however long each takes.

    Step s takes batch s, unless the run reuses batches from a window.
    """

    def __init__(
        self,
        stream: Stream | Lesson,
        sources: Sequence[FeatureSource],
        kept: KeptFeatures | None,
        mesh: Mesh,
        run: ResolvedRun,
        first_step: int,
        refreshers: Refreshers | None = None,
    ) -> None:
        self._run, self._stream, self._mesh = run, stream, mesh
        self.supply = Supply(sources, kept)
        self._next, self._uses = first_step, self._uses_from(first_step)
        self._refreshers = self._refreshers_from(first_step, refreshers, sources, kept)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "batches")
        self._queue: collections.deque[concurrent.futures.Future[Delivery]] = collections.deque()
        self.ahead = steps_ahead(len(sources), run.packs_per_step)
        if refreshers:  # an eager target takes as long to launch one as several small steps
            self.ahead = max(self.ahead, REFRESH_EVERY // run.packs_per_step)
        self.refreshers_per_step = bool(refreshers) / REFRESH_EVERY
        self.entered = 0  # the batches that the steps taken so far have reached
        if isinstance(stream, PackStream):
            self.supply.expect(stream, self._own_packs(first_step))
        self.end_at(run.steps)

    def end_at(self, steps: int) -> None:
        self._end = steps
        self._order()

    def _order(self) -> None:
        while len(self._queue) < self.ahead and self._next < self._end:
            self._queue.append(self._thread.submit(self._make, self._next))
            self._next += 1

    def arrives_within(self, seconds: float) -> bool:
        """Whether the next step's packs have been handed over, or have failed."""
        return bool(concurrent.futures.wait([self._queue[0]], seconds).done)

    @property
    def has_failed(self) -> bool:
        return self._queue[0].done() and self._queue[0].exception() is not None

    def ready(self) -> bool:
        head = self._queue[0]
        return (
            head.done()
            and not self.has_failed
            and all(stack.ready() for stack in head.result().stacks)
        )

    def take(self) -> Delivery:
        """The next step's input, once its features exist. Raises what the thread raised."""
        delivery = self._queue.popleft().result()
        for stack in delivery.stacks:
            stack.wait()
        self.entered = max(self.entered, delivery.number + 1)
        self._order()
        return delivery

    def close(self, wait: bool = False) -> None:
        self._thread.shutdown(wait, cancel_futures=True)
        self.supply.close(wait)

    def _uses_from(self, step: int) -> Iterator[Use]:
        run = self._run
        every = uses(run.reuse or 1, run.window // run.packs_per_step, self._exists)
        return itertools.islice(every, step, None)

    def _exists(self, batch: int) -> bool:
        """A target that is still writing goes on until the steps need no more."""
        run, stream = self._run, self._stream
        if isinstance(stream, GrowingStream):
            if not run.epochs and batch * (run.reuse or 1) >= self._end:
                stream.writing.wind_up()
            stream.reach((batch + 1) * run.packs_per_step)
        return batch * run.packs_per_step < stream.per_epoch

    def _own_packs(self, first_step: int) -> Iterator[int]:
        """The indices of those of this process's devices, in the order of `_make`."""
        run, mesh = self._run, self._mesh
        devices = np.repeat(mesh.devices, run.plan.packs // mesh.size)[: run.packs_per_step]
        own = [n for n, device in enumerate(devices) if device in mesh.local_devices]
        for use in self._uses_from(first_step) if own else ():
            yield from (use.batch * run.packs_per_step + n for n in own)

    def _refreshers_from(
        self,
        first_step: int,
        given: Refreshers | None,
        sources: Sequence[FeatureSource],
        kept: KeptFeatures | None,
    ) -> Iterator[Delivery | None]:
        """One for each step. A feature cache cannot supply them."""
        if given is None:
            yield from itertools.repeat(None)
            return
        shared = given.extractors is sources
        supply = Supply(self.supply.sources if shared else given.extractors[:1], kept)
        every = uses(DRILL_USES, _REFRESHER_WINDOW, lambda _: True)
        left = itertools.islice(every, first_step // REFRESH_EVERY, None)
        for step in itertools.count(first_step):
            is_due = (step + 1) % REFRESH_EVERY == 0
            yield self._deliver(step, given.lesson, next(left), supply) if is_due else None

    def _make(self, step: int) -> Delivery:
        use = next(self._uses)
        use = use._replace(is_last=use.is_last and bool(self._run.window))  # or epochs follow
        own = self._deliver(step, self._stream, use, self.supply)
        if refresher := next(self._refreshers):
            return own._replace(refresher=refresher.batch, stacks=own.stacks + refresher.stacks)
        return own

    def _deliver(self, step: int, stream: Stream | Lesson, use: Use, supply: Supply) -> Delivery:
        run, plan, mesh = self._run, self._run.plan, self._mesh
        count = run.packs_per_step
        packs = [stream[use.batch * count + n] for n in range(count)]
        packs += [make_pack([], plan.tokens)] * (plan.packs - count)

        def features_of(pack: Pack) -> Any:
            return supply.features(pack, comes_again=not use.is_last) if pack.used else None

        each, stacks, features = plan.packs // mesh.size, [], []
        for n, device in enumerate(mesh.devices.flat):
            if device in mesh.local_devices:
                stack = Stack(
                    (each, plan.tokens, plan.feature_width), DTYPES[run.target_dtype], device
                )
                own = packs[n * each : (n + 1) * each]
                features.append(stack.fill(map(features_of, own)))
                stacks.append(stack)

        def split(rows: Any) -> Any:
            return sharding.place(np.stack(rows), mesh, SPLIT)

        indices = step * count + np.arange(plan.packs)
        batch = Batch(
            features=sharding.assemble(features, mesh, SPLIT),
            tokens=split([pack.tokens.clip(min=0) for pack in packs]),
            supervised=split([pack.supervised for pack in packs]),
            positions=split([pack.positions for pack in packs]),
            anchor_seed=split(
                [np.array([run.config.train.seed, i]).astype(np.uint32) for i in indices]
            ),
        )
        return Delivery(batch, packs, stacks, use.batch)
