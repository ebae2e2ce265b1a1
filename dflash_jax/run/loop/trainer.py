"""The trainer: the loop of steps, with its evaluations, checkpoints and reports.

The host stays a step ahead of the devices, so that they never wait for it.
"""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import jax

from dflash_jax import frontend
from dflash_jax.drafter.weights import Weights
from dflash_jax.errors import Terminated
from dflash_jax.logs import log
from dflash_jax.planning.gpus import peak_flops
from dflash_jax.planning.job import checkpoints_within
from dflash_jax.run.checkpointer import Best
from dflash_jax.run.clock import EVALUATING, SAVING, TRAINING
from dflash_jax.run.loop.batches import Batches, Delivery
from dflash_jax.run.loop.meter import Meter
from dflash_jax.run.loop.pacing import Scheduled, ends_a_part
from dflash_jax.run.loop.programs import Programs
from dflash_jax.run.outputs import Outputs
from dflash_jax.run.session import Session
from dflash_jax.run.start import Start
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.training.step import Metrics

_PROFILED = range(3, 6)  # steps since the start, past any warm-up
_SYNC_EVERY = 10  # steps between asking the other processes whether to stop
_REPORT_EVERY, _POLL = 600, 0.05  # seconds
_SAVE_WHEN_IDLE, _SLOWER = 30, 2  # seconds without features; times the longest wait so far


class Trained(NamedTuple):
    run: ResolvedRun  # with the schedule that it ended on
    weights: Weights  # after the last step


class _InFlight(NamedTuple):
    step: int
    metrics: Metrics
    delivery: Delivery


class Trainer:
    """A `step` is zero-based, and `done` counts steps, as the logs do."""

    def __init__(
        self,
        scheduled: Scheduled,
        start: Start,
        programs: Programs,
        batches: Batches,
        outputs: Outputs,
        session: Session,
    ) -> None:
        (self._run, self._pacer), (self._step, self._validation) = scheduled, programs
        self._start, self._batches, self._outputs, self._session = start, batches, outputs, session
        self._clock, plan, placement = session.clock, self._run.plan, session.placement
        self._state = start.make_state(self._run, placement.mesh)
        self._in_flight = collections.deque[_InFlight]()
        self._saved, self._longest_wait = start.step, 0.0  # a step; seconds, for features
        self._evaluation_seconds = 0.0  # of the latest; they grow as the drafter gets more right
        self._saves = checkpoints_within(plan, self._clock.limit)
        peak = peak_flops(placement.hardware.chip.name, plan.precision)
        self._meter = Meter(
            plan,
            peak and peak * placement.mesh.size,
            start.record.skipped_steps if start.record else 0,
            self._run.config.train.log_every,
            self._clock.now,
        )

    def train(self) -> Trained:
        """Takes the remaining steps. An interrupt saves, and is then raised."""
        with contextlib.closing(self._batches):
            self._evaluate_the_start()
            self._clock.begin(TRAINING)
            self._session.cluster.barrier()
            self._session.watchdog.expect_beats(self._run.config.train.stall_seconds)
            if self._start.step < self._run.steps:
                self._session.supervised(self._loop)
        if self._run.window:
            supply = self._batches.supply
            log.info(f"features: {supply.computed:,} packs were computed for {supply.used:,} uses")
        return Trained(self._run, self._state.weights)

    def _evaluate_the_start(self) -> None:
        start, steps = self._start, self._run.steps
        self._clock.switch(EVALUATING)
        if not start.record:
            # Random weights are never worth exporting, unless they are all there will be.
            return self._evaluate(0, export=bool(start.warm_start) or not steps)
        log.info("resuming at step %d of %d", start.step, steps)
        if start.step == steps and not self._outputs.checkpointer.has_export:
            self._evaluate(steps)

    def _loop(self) -> None:
        done, reported = self._start.step, self._clock.now()
        self._meter.restart()
        with (
            frontend.progress("Training", 1000, 1000 * self._run.progress(done), False) as advance,
            contextlib.ExitStack() as tracing,
        ):
            while done < self._run.steps:
                self._profile(done - self._start.step, tracing)
                if not self._await_batch(done):
                    self._stop(done)
                self._launch(done)
                done += 1
                advance(1000 * (self._run.progress(done) - self._run.progress(done - 1)))
                self._keep_pace(done)
                if self._is_due(done, self._run.config.train.eval_every, self._run.evaluations):
                    with self._paused(EVALUATING):
                        self._evaluate(done)
                if self._should_stop(done):
                    self._stop(done)
                if self._is_due(done, self._run.config.train.save_every, self._saves):
                    self._save(done)
                if self._clock.now() > reported + _REPORT_EVERY:
                    reported = self._clock.now()
                    self._outputs.report(self._run, ())
                self._outputs.checkpointer.raise_failures()

    def _stop(self, done: int) -> NoReturn:
        self._save(done)
        self._outputs.report(self._run, ())
        self._outputs.wait(self._session)
        log.info("stopped at step %d; the same command resumes", done)
        raise Terminated

    def _await_batch(self, done: int) -> bool:
        """False if the run is asked to stop first. If the features fail or take long, it saves.

        One of several processes cannot save by itself, so those only wait.
        """
        if self._batches.ready():
            return True
        self._finish()  # so that the wait is time in which the drafter is idle
        is_alone, asked = self._session.cluster.processes == 1, self._clock.now()
        patience = min(_SAVE_WHEN_IDLE, self._run.config.train.stall_seconds / 2 or math.inf)
        while not self._batches.arrives_within(_POLL):
            if is_alone and self._session.stop.is_set():
                return False
            if is_alone and self._clock.now() > asked + max(patience, _SLOWER * self._longest_wait):
                self._save(done)
        if is_alone and self._batches.has_failed:
            self._save(done)
            self._outputs.wait(self._session)
        self._longest_wait = max(self._longest_wait, waited := self._clock.now() - asked)
        self._meter.waited += waited
        return True

    def _is_due(self, done: int, every: int, parts: int) -> bool:
        """Whether `done` ends `every` steps, the run, or one of the `parts` of a timed run."""
        run = self._run
        return done % every == 0 or done == run.steps or ends_a_part(run, done, parts)

    def _is_sync_step(self, done: int) -> bool:
        """Processes must act at the same step, and asking them drains the devices' queues."""
        return self._session.cluster.processes == 1 or done % _SYNC_EVERY == 0

    def _should_stop(self, done: int) -> bool:
        may_stop = done < self._run.steps and self._is_sync_step(done)
        return may_stop and self._session.cluster.any(self._session.stop.is_set())

    def _keep_pace(self, done: int) -> None:
        if not (self._pacer and self._is_sync_step(done)):
            return
        run = self._pacer.review(self._run, done, self._batches.entered, self._evaluation_seconds)
        if run is not self._run:
            self._run = run
            self._batches.end_at(run.steps)
            self._outputs.store_settings(run)

    def _profile(self, taken: int, tracing: contextlib.ExitStack) -> None:
        if self._run.config.train.profile and taken == _PROFILED.start:
            tracing.enter_context(jax.profiler.trace(self._session.folder.path / "profile"))
        if self._run.config.train.profile and taken == _PROFILED.stop:
            with self._paused(SAVING):
                tracing.close()

    def _launch(self, step: int) -> None:
        """Queues a step, then accounts for the one before."""
        asked = self._clock.now()
        delivery = self._batches.take()
        self._meter.waited += self._clock.now() - asked
        rate = self._run.learning_rate(step)
        self._state, metrics = self._step.take(self._state, delivery, rate)
        self._in_flight.append(_InFlight(step, metrics, delivery))
        self._finish(but=1)

    def _finish(self, but: int = 0) -> None:
        """Waits for the steps in flight, `but` for the last so many, and accounts for them."""
        while len(self._in_flight) > but:
            self._account_for(*self._in_flight.popleft())

    def _account_for(self, step: int, metrics: Metrics, delivery: Delivery) -> None:
        run, done = self._run, step + 1
        target_is_done = step + self._batches.ahead >= run.steps
        self._meter.add(jax.device_get(metrics), delivery.packs, is_typical=not target_is_done)
        self._session.watchdog.beat()
        if step == self._start.step:
            log.info("first step done %.1f s after the start", self._clock.elapsed)
        if done % run.config.train.log_every == 0 or done == run.steps:
            row = {"step": done, **self._meter.read(), "lr": run.learning_rate(step)}
            if self._outputs.metrics:
                left = (run.steps - done) * row["step_ms"] / 1e3
                self._outputs.metrics.write(row, seconds_left=left)

    @contextlib.contextmanager
    def _paused(self, phase: str) -> Iterator[None]:
        """Within this no step runs, and the time does not count as training."""
        self._finish()
        began = self._clock.now()
        self._clock.switch(phase)
        yield
        self._clock.switch(TRAINING)
        self._session.watchdog.beat()
        self._meter.leave_out(self._clock.now() - began)

    def _evaluate(self, done: int, export: bool = True) -> None:
        if self._outputs.metrics is None:
            return
        found = None
        if self._validation:
            row = {"step": done, **self._validation.metrics(self._state.weights)}
            self._outputs.metrics.write(row)
            found, self._evaluation_seconds = Best.in_metrics(row, self._run), row["eval_seconds"]
        if export:
            self._outputs.checkpointer.export_if_best(self._run, self._state, done, found)

    def _save(self, done: int) -> None:
        if done > self._saved:
            with self._paused(SAVING):
                self._outputs.checkpointer.save(self._run, self._state, done, self._meter.skipped)
                self._session.decisions.record()
            self._saved = done
