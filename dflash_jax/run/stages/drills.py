"""The stage in which a new drafter learns to copy from its context, before the run's first step."""

import collections
import dataclasses
import itertools
import statistics
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dflash_jax.data.drills import Lesson, lessons
from dflash_jax.data.packs import PackStream
from dflash_jax.logs import log
from dflash_jax.planning.job import DRILL_USES, closing_seconds
from dflash_jax.run.job import Job
from dflash_jax.run.loop.batches import Batches, Refreshers
from dflash_jax.run.loop.programs import Step
from dflash_jax.run.session import Session
from dflash_jax.run.spare import memory_for_features, spare_on_gpus
from dflash_jax.run.stages.features import Features
from dflash_jax.run.start import Start
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.target.isolation import release_memory
from dflash_jax.training import sharding
from dflash_jax.training.state import State, new_state, random_masters, state_to_host

LEAST_PACKS, PATIENCE = 400, 1000  # that a lesson uses; steps for it to catch on
_WINDOW = 41  # packs. If one's uses follow each other, the drafter learns it by heart.
_CAUGHT_ON = 3.0  # tokens a block; guessing stays below 2
_REVIEW_EVERY, _WARM_UP, _MOST_PRACTICE = 10, 20, 300  # steps
_GAIN = 1.7  # of queries and keys, so that attention can single out one token among hundreds


class _Learned(NamedTuple):
    state: State
    steps: int
    match: float  # in the last steps
    has_caught_on: bool
    is_late: bool


def drill(
    job: Job,
    run: ResolvedRun,
    stream: PackStream,
    start: Start,
    features: Features,
    step: Step,
    session: Session,
) -> tuple[Start, Refreshers | None]:
    """A drafter that stays stuck in a lesson is worse than a random one, and is thrown away."""
    if not run.config.train.drills or start.warm_start:
        return start, None
    most = min([run.max_length, *filter(None, run.plan.spec.windows)])
    every = lessons(stream, run.target.stop_tokens, most, run.config.train.seed)
    is_drilled = job.decisions.is_drilled
    if not start.record:
        session.clock.begin("drilling the drafter in copying")
        reserve = (session.clock.left + closing_seconds(run.plan)) / 2
        drilling = _Drilling(run, features, step, session, reserve)
        state = session.watched(lambda: _drilled(drilling, every), run.config.train.stall_seconds)
        session.decisions.record(is_drilled=(is_drilled := state is not None))
        start = Start(arrays=_without_moments(state)) if state else start
    unseen = dataclasses.replace(every[-1], seed=every[-1].seed + 1)
    return start, Refreshers(unseen, features.extractors) if is_drilled else None


def _drilled(drilling: "_Drilling", every: list[Lesson]) -> State | None:
    state = None
    for number, lesson in enumerate(every, 1):
        state, steps, match, has_caught_on, is_late = drilling.take(lesson, state)
        release_memory()
        log.info(f"drills: lesson {number} matches {match:.2f} tokens a block after {steps} steps")
        if is_late and (has_caught_on or number > 1):  # the first lesson is a gain by itself
            log.info("drills: they end here, to leave time for the run")
            break
        if not has_caught_on:
            log.warning(
                "drills: the drafter did not learn to copy, so it starts from random weights"
            )
            return None
    return state


def _without_moments(state: State) -> dict[str, Any]:
    arrays = state_to_host(state)
    for name in "count", "mu", "nu":
        arrays["optimizer"][name] = jax.tree.map(np.zeros_like, arrays["optimizer"][name])
    return arrays


@dataclasses.dataclass(frozen=True)
class _Drilling:
    run: ResolvedRun
    features: Features
    step: Step
    session: Session
    reserve: float  # seconds that it leaves to the run

    def take(self, lesson: Lesson, state: State | None) -> _Learned:
        """Its features borrow the memory that the run's own have not taken yet."""
        run, placement = self.run, self.session.placement
        window, kept = max(_WINDOW, 2 * DRILL_USES * run.packs_per_step), None
        if run.config.data.features_in_memory:
            kept = memory_for_features(run, spare_on_gpus(run, placement))
        endless = dataclasses.replace(run, steps=sys.maxsize, window=window, reuse=DRILL_USES)
        batches = Batches(lesson, self.features.extractors, kept, placement.mesh, endless, 0)
        try:
            state = state or _first_state(run, batches.take().batch.features, self.session)
            return self._learn(state, batches)
        finally:
            batches.close(wait=True)

    def _learn(self, state: State, batches: Batches) -> _Learned:
        """Once it has caught on, it practises for a while."""
        enough = min(_CAUGHT_ON, (1 + self.run.plan.spec.drafted) * 0.75)
        matches, caught_on, previous = collections.deque[float](maxlen=_REVIEW_EVERY), 0, None
        for done in itertools.count(1):
            delivery, rate = batches.take(), self.run.peak_rate * min(done / _WARM_UP, 1)
            state, metrics = self.step(state, delivery.batch, rate)
            if previous:
                matches.append(float(sharding.to_host(previous[0].accept)))
            previous = metrics, delivery
            self.session.after_a_step()
            if done % _REVIEW_EVERY == 0:
                caught_on = caught_on or done * (statistics.mean(matches) >= enough)
                is_late = self.session.cluster.any(self.session.clock.left < self.reserve)
                if is_late or done >= self._last_step(caught_on):
                    break
        state = jax.block_until_ready(state)
        return _Learned(state, done, statistics.mean(matches), bool(caught_on), is_late)

    def _last_step(self, caught_on: int) -> float:
        """`caught_on` is the step at which it did, or 0."""
        if not caught_on:
            return PATIENCE
        return max(
            caught_on + min(caught_on, _MOST_PRACTICE), LEAST_PACKS / self.run.packs_per_step
        )


def _first_state(run: ResolvedRun, features: Float[Array, "packs T F"], session: Session) -> State:
    """Every tap starts with the same weight in the context.

    Copying needs the early ones, which may be 30 times smaller than the late ones.
    """
    spec, mesh = run.plan.spec, session.placement.mesh

    @jax.jit
    def sizes_of(features: Array) -> Array:
        taps = features[0, :, : spec.feature_size].reshape(run.plan.tokens, -1, spec.hidden_size)
        return jnp.sqrt(jnp.square(taps.astype(jnp.float32)).mean(-1))

    sizes = np.median(sharding.to_host(sizes_of(features)), axis=0)
    scales = np.exp2(np.round(np.log2(sizes.max() / sizes)))
    masters = random_masters(spec, run.config.train.seed, mesh)
    masters["fc.weight"] *= np.repeat(scales, spec.hidden_size)
    for name in masters:
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            masters[name] *= _GAIN
    return new_state(run.plan, mesh, masters)
