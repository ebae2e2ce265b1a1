"""What training needs, built in the order in which it is ready soonest."""

import concurrent.futures
import dataclasses
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from dflash_jax.config.stored import write_stored
from dflash_jax.drafter.objective import Frozen
from dflash_jax.evaluation.answers import cached_answers
from dflash_jax.evaluation.evaluator import Evaluator, Matrices
from dflash_jax.evaluation.fit import check_target_rows
from dflash_jax.formats.engine import HostWeights, Stored, target_rows_for
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.planning.supply import Supply
from dflash_jax.run.background import Compilers
from dflash_jax.run.batches import Batches
from dflash_jax.run.checkpointer import Checkpoint
from dflash_jax.run.clock import Clock
from dflash_jax.run.cluster import Cluster
from dflash_jax.run.devices import Placement
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.inputs import TrainingData
from dflash_jax.run.pacing import Pacer
from dflash_jax.run.replicas import (
    Extractors,
    check_same_target,
    compute_ahead,
    extractors_for,
    feature_sources,
    find_supply,
    keeping,
    replicated_matrices,
)
from dflash_jax.run.validation import Validation, compile_evaluator
from dflash_jax.run.writing import Loaded
from dflash_jax.target.agreement import report_agreement
from dflash_jax.target.decoding import Sampling
from dflash_jax.target.either import AnyTarget
from dflash_jax.target.features import FeatureSource
from dflash_jax.target.isolation import release_memory
from dflash_jax.target.load import Target
from dflash_jax.target.served.target import ServedTarget
from dflash_jax.training import state
from dflash_jax.training.step import lower_step, prepare_frozen

_COMPILING = "compiling the step"
_NO_RATE = np.float32(0)

Start = Checkpoint | Stored | None  # to resume, to warm-start from, or random weights


class Parts(NamedTuple):
    target: AnyTarget
    loaded_at: float  # when it was, by the monotonic clock
    target_rows: HostWeights  # that an export carries
    sources: Sequence[FeatureSource]
    validation: Validation | None  # only the leader has one
    step: Any
    frozen: Frozen


@dataclasses.dataclass(frozen=True)
class Startup:
    pacer: Pacer
    data: TrainingData
    folder: RunFolder
    placement: Placement
    cluster: Cluster
    clock: Clock
    mesh: Mesh

    def build(
        self, start: Start, loaded: Loaded, served: ServedTarget | None
    ) -> tuple[Parts, state.State]:
        """`loaded` are replicas that exist already. With `served` there are none."""
        run, mesh = self.pacer.run, self.mesh
        plan, stream = run.plan, self.data.corpus.stream
        self._drop_spare(loaded)
        # The programs and the state need only shapes, so they are made while the target loads.
        with Compilers() as background:
            lowered = background.start(lower_step, plan, mesh, run.feature_dtype)
            initial = background.start(self._initial_state, None if self.pacer.is_open else start)
            step = background.start(lambda: compile_for(lowered.result(), mesh.devices.flat[0]))
            # Mosaic numbers kernels as it lowers them, so JAX's cache needs one order in all runs.
            evaluator = background.start(
                compile_evaluator, run, mesh.local_devices[0], after=lowered
            )

            replicas: Sequence[AnyTarget] = [served] if served else self._load_replicas(loaded)
            loaded_at, target = time.monotonic(), replicas[0]
            supply, extractors = self._checked(start, replicas)
            if run.config.data.feature_cache:
                self.clock.begin("filling the feature cache")
            store = self.data.corpus.store
            sources = feature_sources(run, self.folder, store, target, extractors.whole)
            matrices = replicated_matrices(target, mesh)
            validation = self._validation(start, target, extractors.whole[0], matrices, evaluator)
            if supply.kept:
                sources = keeping(extractors, stream, supply.kept)
                if self.pacer.is_open:
                    self.clock.begin("computing features")
                    compute_ahead(sources, stream, supply.kept)
            self.clock.switch(_COMPILING)
            rows = target_rows_for(
                plan.spec, plan.dtype, *(x.addressable_data(0) for x in matrices)
            )
            frozen = prepare_frozen(plan, mesh, *matrices)
            parts = Parts(target, loaded_at, rows, sources, validation, step.result(), frozen)
            carried = initial.result()  # its collectives must precede any other, on every process
        self.cluster.barrier()
        if self.pacer.is_open:  # time a few steps on random weights, then make the run's own
            measured = self._time_steps(parts, carried)
            del carried, initial
            carried = self._initial_state(start)
            self.pacer.decide(first_step(start), *measured)
            self.store_config()
        return parts, carried

    def store_config(self) -> None:
        if self.cluster.is_leader:
            held_out = len(self.data.corpus.held_out)
            write_stored(self.folder.config, self.pacer.run.stored_config(), held_out)

    def _drop_spare(self, loaded: Loaded) -> None:
        spare = loaded.keys() - set(map(tuple, self.placement.replicas))
        for gpus in spare:  # they are the drafter's from now on
            del loaded[gpus]
        if spare:
            release_memory()

    def _load_replicas(self, loaded: Loaded) -> list[Target]:
        run, wanted = self.pacer.run, list(map(tuple, self.placement.replicas))
        if not loaded.keys() >= set(wanted):
            self.clock.begin("loading the target")
        return [
            loaded.get(gpus) or Target.load(run.target, gpus, run.target_dtype) for gpus in wanted
        ]

    def _checked(self, start: Start, replicas: Sequence[AnyTarget]) -> tuple[Supply, Extractors]:
        """Checks the target against the start, its own outputs and the data."""
        run, corpus, target = self.pacer.run, self.data.corpus, replicas[0]
        if isinstance(start, Stored):
            check_target_rows(start, str(run.config.drafter.init_from), target)
        elif start:
            check_same_target(start.record, target, self.folder)
        if not self.pacer.is_open:
            self.store_config()
        self.clock.begin("checking and compiling the target")
        need = run.need(run.steps - first_step(start), self.cluster.processes)
        supply = find_supply(run, need, self.placement)
        extractors = extractors_for(run, replicas, supply)
        if self.cluster.is_leader and not isinstance(start, Checkpoint):
            sample = (n for index in range(4) for n in corpus.stream[index].documents)
            report_agreement(target, map(corpus.store.document, sample))
        return supply, extractors

    def _validation(
        self,
        start: Start,
        target: AnyTarget,
        source: FeatureSource,
        matrices: Matrices,
        evaluator: concurrent.futures.Future[Evaluator],
    ) -> Validation | None:
        run, prompts = self.pacer.run, self.data.prompts
        if not (self.cluster.is_leader and prompts):
            return None
        self.clock.begin("answering held-out prompts")
        sampling = Sampling(run.config.data.eval_tokens, run.max_length)
        from_0_2 = isinstance(start, Checkpoint) and start.record.target_config is None
        answers = cached_answers(self.folder.answers, target, prompts, sampling, from_0_2)
        self.clock.begin(_COMPILING)
        return Validation(run, prompts, answers, source, matrices, evaluator.result())

    def _initial_state(self, start: Start) -> state.State:
        run, mesh = self.pacer.run, self.mesh
        if isinstance(start, Checkpoint):
            restored = state.state_from_host(run.plan, mesh, start.arrays)
            start.arrays.clear()  # they are three times the drafter's size, in float32
            return restored
        if start:
            return state.new_state(run.plan, mesh, state.place_masters(start.weights, mesh))
        masters = state.random_masters(run.plan.spec, run.config.train.seed, mesh)
        return state.new_state(run.plan, mesh, masters)

    def _time_steps(self, parts: Parts, carried: state.State) -> tuple[float, float]:
        """The seconds of a step and of an evaluation. It uses up `carried`."""
        self.clock.begin("timing a step")
        batches = Batches(self.pacer.run, self.data.corpus.stream, parts.sources, self.mesh, 0)
        batches.end_at(sys.maxsize)
        ends: list[float] = []
        previous = None
        try:
            while not self.cluster.any(self.pacer.has_timed_enough(ends[batches.ahead :])):
                delivery = batches.take()
                carried, metrics = parts.step(carried, parts.frozen, delivery.batch, _NO_RATE)
                jax.block_until_ready(previous and previous[0])
                previous = metrics, delivery
                ends.append(time.monotonic())
            jax.block_until_ready(carried)
        finally:
            batches.close(wait=True)
        evaluation = parts.validation.metrics(carried.weights) if parts.validation else {}
        return float(np.diff(ends[batches.ahead :]).mean()), evaluation.get("eval_seconds", 0.0)


def first_step(start: Start) -> int:
    return start.record.step if isinstance(start, Checkpoint) else 0
