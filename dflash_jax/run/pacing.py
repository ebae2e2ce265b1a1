"""Making the schedule end when the time is up.

The steps are decided once, from a timed step, so the run is a plain one of that length. Only if
its pace changes so much that it would miss the limit is the rest of the schedule stretched.
"""

import collections
import dataclasses
import time

from dflash_jax.logs import duration, log
from dflash_jax.planning.job import (
    block_size_passes,
    checkpoints_within,
    closing_seconds,
    pause_seconds,
)
from dflash_jax.run.clock import Clock
from dflash_jax.run.cluster import Cluster
from dflash_jax.run.resolve import ResolvedRun

EVALUATIONS = 10  # beside the first
_OPEN_END = 2**31 - 1  # steps
# Shares of the limit
_TIMING_SHARE, _REVIEW_EVERY, _TOLERANCE = 0.005, 0.03, 0.04


class Pacer:
    """`run` is as it would be without a clock. Its steps or epochs, if given, are the most."""

    def __init__(self, run: ResolvedRun, clock: Clock, cluster: Cluster) -> None:
        self._clock, self._cluster, train = clock, cluster, run.config.train
        self._most = _OPEN_END if train.is_open_ended else run.steps
        if not clock.is_limited:
            clock.decisions.course = []  # a length in steps has replaced it
        course, self._minutes = clock.decisions.course, train.minutes
        is_stored = bool(course) and clock.decisions.minutes == train.minutes
        self.is_open = clock.is_limited and not (is_stored and course[-1][0] <= self._most)
        self.run = dataclasses.replace(run, steps=self._most)
        if clock.is_limited and not self.is_open:
            self.run = dataclasses.replace(run, steps=course[-1][0], course=tuple(course))
        self.note_evaluation(0)
        self._pause = pause_seconds(run.plan)
        self._saves = checkpoints_within(run.plan, clock.limit)
        self._marks = collections.deque[tuple[float, int]](maxlen=4)  # times and steps

    def has_timed_enough(self, ends: list[float]) -> bool:
        """`ends` are the times at which trial steps ended."""
        return len(ends) > 2 and ends[-1] - ends[0] > min(_TIMING_SHARE * self._clock.limit, 10)

    def note_evaluation(self, seconds: float) -> None:
        """The run ends with several more, and they take longer as the drafter gets more right."""
        self._closing = closing_seconds(self.run.plan) + block_size_passes(self.run.plan) * seconds

    def decide(self, done: int, step_seconds: float, evaluation_seconds: float) -> None:
        self.note_evaluation(evaluation_seconds)
        pauses = (EVALUATIONS + 1) * evaluation_seconds + self._saves * self._pause
        fitting = self._cluster.from_leader(
            (self._clock.left - self._closing - pauses) / step_seconds
        )
        if fitting < EVALUATIONS and not done:
            log.warning("the start took so long that these few steps will overrun --minutes")
        steps = min(done + max(int(fitting), 0 if done else EVALUATIONS), self._most)
        self._set([(0, 0.0), (steps, float(steps))])
        self._marks.append((time.monotonic(), done))
        log.info(
            f"clock: {steps - done:,} steps of {1e3 * step_seconds:.0f} ms in the "
            f"{duration(max(self._clock.left, 0))} left"
        )

    def review(self, done: int) -> bool:
        """Whether the steps have changed. A run that another start has decided keeps them."""
        if not self._marks or done == self.run.steps:
            return False
        now, run, limit = time.monotonic(), self.run, self._clock.limit
        steps = run.steps
        if now - self._marks[-1][0] > _REVIEW_EVERY * limit:
            self._marks.append((now, done))
            then, before = self._marks[0]
            pace = (now - then) / (done - before)
            fitting = (self._clock.left - self._closing) / pace
            if len(self._marks) > 2 and abs(done + fitting - steps) * pace > _TOLERANCE * limit:
                evaluations = EVALUATIONS - int(EVALUATIONS * run.progress(done))
                steps = min(done + max(int(fitting), evaluations), self._most)
        if (steps := int(self._cluster.from_leader(steps))) == run.steps:
            return False
        passed = [knot for knot in run.course if knot[0] < done]
        self._set([*passed, (done, run.place(done)), (steps, run.course[-1][1])])
        log.info(f"clock: the pace has changed, so the schedule now ends at step {steps:,}")
        return True

    def wants_evaluation(self, done: int) -> bool:
        return self._ends_a_part(done, EVALUATIONS)

    def wants_checkpoint(self, done: int) -> bool:
        return self._ends_a_part(done, self._saves)

    def _ends_a_part(self, done: int, parts: int) -> bool:
        if not self.run.course:
            return False
        before, after = (int(parts * self.run.progress(n) + 1e-9) for n in (done - 1, done))
        return after > before

    def _set(self, course: list[tuple[int, float]]) -> None:
        self.run = dataclasses.replace(self.run, steps=course[-1][0], course=tuple(course))
        self._clock.decisions.course, self._clock.decisions.minutes = course, self._minutes
        self._clock.save()
