"""Making the schedule end when the time is up.

The steps are decided once, from a timed step, so the run is a plain one of that length. Only if
its pace changes so much that it would miss the limit is the rest of the schedule stretched. A run
of so many epochs is stretched likewise, while it is not known how much the target will write.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dflash_jax.data.growing import GrowingStream
from dflash_jax.errors import UserError
from dflash_jax.logs import duration, log
from dflash_jax.planning.feature_cache import reuse_for
from dflash_jax.planning.job import (
    block_size_passes,
    checkpoints_within,
    closing_seconds,
    evaluations_within,
    pause_seconds,
)
from dflash_jax.run.clock import EVALUATING, Clock, spent_already
from dflash_jax.run.decisions import Decisions
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.settings.time_limit import LEAST_STEPS

_OPEN_END = 2**31 - 1  # steps
_REVIEW_EVERY, _TOLERANCE = 0.03, 0.04  # shares of the limit
_MEMORY = 0.5  # windows for which the last estimate of an entry counts, since chats end in bursts


class Timings(NamedTuple):
    """The seconds of one step and of one evaluation."""

    step: float
    evaluation: float
    entry: float = 0.0  # what a batch takes to enter the window: to be written, or computed
    entered: int = 0  # batches for which that is paid


class Scheduled(NamedTuple):
    run: ResolvedRun
    pacer: "Pacer | EpochPacer | None"  # a run that an earlier start has decided keeps its steps


def with_stored_schedule(run: ResolvedRun, decisions: Decisions) -> ResolvedRun:
    """A run by the clock takes the steps that an earlier start decided for the same minutes.

    Otherwise they are undecided. Any steps or epochs that were given are then the most.
    """
    train, knots = run.config.train, decisions.schedule_knots
    if not train.minutes and knots and decisions.epochs:
        return _with_knots(dataclasses.replace(run, epochs=decisions.epochs), knots)
    if not train.minutes:
        return run
    most = _OPEN_END if train.is_open_ended else run.steps
    if knots and decisions.minutes == train.minutes and knots[-1][0] <= most:
        evaluations = decisions.evaluations or run.evaluations
        return _with_knots(dataclasses.replace(run, evaluations=evaluations), knots)
    return dataclasses.replace(run, steps=most, steps_undecided=True)


def following_epochs(run: ResolvedRun, epochs: float) -> ResolvedRun:
    return _with_knots(dataclasses.replace(run, epochs=epochs), _straight(run.steps))


def ends_a_part(run: ResolvedRun, done: int, parts: int) -> bool:
    """Whether the last of `done` steps ends one of so many equal parts of a run by the clock."""
    if not run.schedule_knots:
        return False
    before, after = (int(parts * run.progress(n) + 1e-9) for n in (done - 1, done))
    return after > before


class _Mark(NamedTuple):
    time: float
    evaluating: float  # seconds of that time, which would make the pace uneven
    done: int
    entered: int


class Pacer:
    """Decides the steps of an `undecided` run, and reviews them. Each time it returns a new run."""

    def __init__(
        self,
        undecided: ResolvedRun,
        clock: Clock,
        cluster: Cluster,
        growing: GrowingStream | None = None,
    ) -> None:
        self._undecided, self._clock, self._cluster = undecided, clock, cluster
        self._growing = growing
        self._marks = collections.deque[_Mark](maxlen=4)

    def decide(self, done: int, timings: Timings) -> ResolvedRun:
        clock, plan = self._clock, self._undecided.plan
        evaluations = evaluations_within(timings.evaluation, clock.left)
        evaluations = int(self._cluster.from_leader(evaluations))
        self._undecided = dataclasses.replace(self._undecided, evaluations=evaluations)
        pauses = (evaluations + 1) * timings.evaluation
        pauses += checkpoints_within(plan, clock.limit) * pause_seconds(plan)
        seconds = clock.left - self._closing(timings.evaluation) - pauses
        self._timings = timings
        if self._undecided.reuse is None:
            reuse = self._cluster.from_leader(self._reuse_within(seconds))
            self._undecided = dataclasses.replace(self._undecided, reuse=reuse)
        fitting = self._cluster.from_leader(self._steps_within(seconds, done, timings.entered))
        if done and fitting < 1 and done < self._undecided.steps:
            raise spent_already(clock)
        if not done and fitting < min(LEAST_STEPS, self._undecided.steps):
            lacking = (LEAST_STEPS - fitting) * timings.step
            raise UserError(
                f"The start took {clock.elapsed:.0f} s, which leaves time for only "
                f"{max(int(fitting), 0)} steps. Give at least --minutes "
                f"{math.ceil((clock.limit + 2 * lacking) / 60)}; what is written is kept."
            )
        steps = min(done + max(int(fitting), 0), self._undecided.steps)
        self._marks.append(self._mark(done, timings.entered))
        run = self._undecided
        log.info(
            f"clock: {steps - done:,} steps of {1e3 * timings.step:.0f} ms in the "
            f"{duration(max(clock.left, 0))} left"
            + f", which use each pack {run.reuse:.3g} times"
            * bool(run.window)
        )
        return _with_knots(run, _straight(steps))

    def review(
        self, run: ResolvedRun, done: int, entered: int, evaluation_seconds: float
    ) -> ResolvedRun:
        """`run` itself, unless its pace would miss the limit. So many batches have `entered`."""
        if done == run.steps:
            return run
        if self._growing:  # a batch is paid for once it is written, ahead of its first step
            entered = max(entered, self._growing.per_epoch // run.packs_per_step)
        mark = self._mark(done, max(entered * bool(run.window), self._timings.entered))
        steps = int(self._cluster.from_leader(self._fitting(run, mark, evaluation_seconds)))
        if steps == run.steps:
            return run
        log.info(f"clock: the pace has changed, so the schedule now ends at step {steps:,}")
        return _stretched(run, done, steps)

    def _mark(self, done: int, entered: int) -> _Mark:
        return _Mark(self._clock.now(), self._clock.spent().get(EVALUATING, 0), done, entered)

    def _reuse_within(self, seconds: float) -> float:
        """The reuse at which the data and the steps end together."""
        run, (step, _, entry, entered) = self._undecided, self._timings
        batches = math.ceil(run.packs_per_epoch / run.packs_per_step)
        steps = min((seconds - max(batches - entered, 0) * entry) / step, run.steps)
        window = None if run.config.data.reuse_window else run.window
        return round(reuse_for(steps / batches, window), 3)

    def _steps_within(self, seconds: float, done: int, entered: int) -> float:
        step, evaluation, entry, _ = self._timings
        step += evaluation / self._undecided.config.train.eval_every
        reuse = self._undecided.reuse or 1
        paid = entered * reuse - done  # steps that need no further batch
        return min(seconds / step, (seconds + paid * entry / reuse) / (step + entry / reuse))

    def _fitting(self, run: ResolvedRun, mark: _Mark, evaluation_seconds: float) -> int:
        limit, done = self._clock.limit, mark.done
        if mark.time - self._marks[-1].time <= _REVIEW_EVERY * limit:
            return run.steps
        self._marks.append(mark)
        seconds, evaluating, steps, entered = np.subtract(mark, self._marks[0]).tolist()
        seconds -= evaluating
        # Only while no batch enters does the pace tell what a step takes by itself.
        step = min(seconds / steps, self._timings.step if entered else math.inf)
        known = max(_MEMORY * run.window / run.packs_per_step, 1)
        entry = (seconds - step * steps + known * self._timings.entry) / (entered + known)
        self._timings = self._timings._replace(
            step=step, evaluation=evaluation_seconds, entry=entry
        )
        evaluations = run.evaluations - int(run.evaluations * run.progress(done))
        left = self._clock.left - self._closing(evaluation_seconds)
        left -= evaluations * evaluation_seconds
        fitting = self._steps_within(left, done, mark.entered)
        pace = step + entry / (run.reuse or 1)
        if len(self._marks) <= 2 or abs(done + fitting - run.steps) * pace <= _TOLERANCE * limit:
            return run.steps
        return min(done + max(int(fitting), evaluations), self._undecided.steps)

    def _closing(self, evaluation_seconds: float) -> float:
        """The seconds after the last step, which has several evaluations more."""
        plan = self._undecided.plan
        return closing_seconds(plan) + block_size_passes(plan) * evaluation_seconds


class EpochPacer:
    """Keeps the steps at `run.epochs` over what the target is expected to write."""

    def __init__(self, stream: GrowingStream) -> None:
        self._stream = stream

    def review(
        self, run: ResolvedRun, done: int, entered: int, evaluation_seconds: float
    ) -> ResolvedRun:
        assert run.epochs
        packs = self._stream.expected_packs(seen := entered * run.packs_per_step)
        steps = math.ceil(run.epochs * packs / run.packs_per_step)
        tolerance = 0 if packs <= seen else _TOLERANCE * (run.steps - done)
        is_repeat = done <= run.schedule_knots[-2][0]  # of steps before a kill
        if is_repeat or steps <= done or abs(steps - run.steps) <= tolerance:
            return run
        return _stretched(run, min(done, run.steps - 1), steps)


def _straight(steps: int) -> list[tuple[int, float]]:
    return [(0, 0.0), (steps, float(steps))]


def _stretched(run: ResolvedRun, done: int, steps: int) -> ResolvedRun:
    passed = [knot for knot in run.schedule_knots if knot[0] < done]
    end = steps, run.schedule_knots[-1][1]
    return _with_knots(run, [*passed, (done, run.place(done)), end])


def _with_knots(run: ResolvedRun, knots: Sequence[tuple[int, float]]) -> ResolvedRun:
    return dataclasses.replace(
        run, steps=knots[-1][0], schedule_knots=tuple(knots), steps_undecided=False
    )
