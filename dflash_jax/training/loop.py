"""The training loop. The host stays a step ahead of the devices, so that they never wait for it."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dflash_jax.config import TrainConfig
from dflash_jax.console import log, progress
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.evaluator import Evaluator
from dflash_jax.training.feed import Delivery, Feed
from dflash_jax.training.keeper import Keeper
from dflash_jax.training.meter import Meter
from dflash_jax.training.metrics import MetricsLog
from dflash_jax.training.state import State
from dflash_jax.training.step import Batch, Metrics
from dflash_jax.training.watchdog import Watchdog

_PROFILED = range(3, 6)  # steps since the start, past any warm-up
_POLL_EVERY = 10
_REPORT_EVERY = 600  # seconds


@dataclasses.dataclass
class Loop:
    state: State
    steps: range  # zero-based; the logs count steps done
    advance: Callable[[State, Batch, np.float32], tuple[State, Metrics]]
    rate: Callable[[int], float]
    evaluator: Evaluator | None
    report: Callable[[], None]  # writes report.html
    feed: Feed
    meter: Meter
    metrics: MetricsLog | None  # the leading process has it
    keeper: Keeper
    team: Cluster
    watchdog: Watchdog
    every: TrainConfig
    profile_to: Path | None
    on_first_step: Callable[[], None]
    _running: tuple[int, Metrics, Delivery] | None = None

    def run(self) -> int:
        """Returns the number of the signal that ended the run early, or 0."""
        last, reported = self.steps.stop, time.monotonic()
        self.meter.restart()
        self.watchdog.expect_beats(self.every.stall_seconds)
        with (
            _caught_signals() as signals,
            progress("Training", last, self.steps.start, plain=False) as advance_bar,
            contextlib.ExitStack() as tracing,
        ):
            for step in self.steps:
                if self.profile_to and step - self.steps.start == _PROFILED.start:
                    tracing.enter_context(jax.profiler.trace(self.profile_to))
                self._launch(step)
                advance_bar(1)
                done = step + 1
                if self.profile_to and done - self.steps.start == _PROFILED.stop:
                    with self._paused():
                        tracing.close()
                if done % self.every.eval_every == 0 or done == last:
                    with self._paused():
                        self.judge(done)
                # Processes must stop at the same step, and asking them drains the devices' queues.
                asking = self.team.processes == 1 or done % _POLL_EVERY == 0
                stopping = asking and self.team.any(bool(signals))
                if done % self.every.save_every == 0 or done == last or stopping:
                    with self._paused():
                        self.keeper.save(self.state, done, self.meter.skipped)
                due = stopping or done == last or time.monotonic() > reported + _REPORT_EVERY
                if due and self.team.leads:
                    reported = time.monotonic()
                    self.keeper.later(self.report)
                self.keeper.check()
                if stopping and done < last:
                    self.keeper.wait()
                    log.info("stopped at step %d; the same command resumes", done)
                    return signals[0] if signals else signal.SIGTERM
            self.keeper.wait()
        return 0

    def judge(self, done: int, export: bool = True) -> None:
        """Evaluate the present weights, and export them if they are the best."""
        if self.metrics is None:
            return
        row = self.evaluator.row(self.state.weights) if self.evaluator else {}
        if row:
            self.metrics.write({"step": done, **row})
        if export:
            score = row.get("eval_accept_length", math.nan)
            self.keeper.offer(self.state, done, None if math.isnan(score) else score)

    def _launch(self, step: int) -> None:
        if not self.feed.ready():
            self._finish()  # so that the wait below is time in which the drafter is idle
        asked = time.perf_counter()
        delivery = self.feed.take()
        self.meter.waited += time.perf_counter() - asked
        self.state, metrics = self.advance(self.state, delivery.batch, np.float32(self.rate(step)))
        self._finish()
        self._running = step, metrics, delivery

    def _finish(self) -> None:
        """Wait for the step in flight and account for it."""
        if self._running is None:
            return
        (step, metrics, delivery), self._running = self._running, None
        self.meter.add(jax.device_get(metrics), delivery.packs)
        self.watchdog.beat()
        if step == self.steps.start:
            self.on_first_step()
        done, last = step + 1, self.steps.stop
        if done % self.every.log_every == 0 or done == last:
            row = {"step": done, **self.meter.read(), "lr": self.rate(step)}
            if self.metrics:
                self.metrics.write(row, (last - done) * row["step_ms"] / 1e3)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._finish()
        began = time.perf_counter()
        yield
        self.watchdog.beat()
        self.meter.leave_out(time.perf_counter() - began)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """SIGTERM and Ctrl-C are noted for the loop to act on. A second Ctrl-C interrupts at once."""
    caught: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                handlers.callback(signal.signal, number, signal.signal(number, note))
        yield caught
