"""The stage that decides the steps of a run by the clock, from a few on random weights."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable

import jax
import numpy as np

from dflash_jax.config.schema import Config
from dflash_jax.data.growing import GrowingStream, Stream
from dflash_jax.logs import log
from dflash_jax.run.job import Job
from dflash_jax.run.loop.batches import Batches, Delivery
from dflash_jax.run.loop.pacing import EpochPacer, Pacer, Scheduled, Timings
from dflash_jax.run.loop.programs import Programs, Step
from dflash_jax.run.session import Session
from dflash_jax.run.start import Start
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.training.optimizer import learning_rate
from dflash_jax.training.state import State

_TIMING_SHARE, _MOST_TIMING = 0.005, 10.0  # of the limit, and in seconds


def decide_steps(
    job: Job,
    run: ResolvedRun,
    stream: Stream,
    start: Start,
    programs: Programs,
    batches_of: Callable[[ResolvedRun, int], Batches],
    session: Session,
) -> Scheduled:
    is_laid_anew = not job.decisions.schedule_knots or run.steps_undecided
    pacer: Pacer | EpochPacer | None = None
    growing = stream if isinstance(stream, GrowingStream) else None
    session.cluster.barrier()
    if run.steps_undecided:
        session.clock.begin("timing a step")
        timing = functools.partial(_timings, run, stream, start, programs, batches_of, session)
        timings = session.watched(timing, run.config.train.stall_seconds)
        pacer = Pacer(run, session.clock, session.cluster, growing)
        run = pacer.decide(start.step, timings)
    elif run.epochs and growing:
        pacer = EpochPacer(growing)
    if job.earlier and is_laid_anew:
        _warn_of_a_jump(run, job.earlier, start.step)
    return Scheduled(run, pacer)


def _timings(
    run: ResolvedRun,
    stream: Stream,
    start: Start,
    programs: Programs,
    batches_of: Callable[[ResolvedRun, int], Batches],
    session: Session,
) -> Timings:
    state = Start().make_state(run, session.placement.mesh)

    def seconds_of_a_step(steps: int, window: int) -> float:
        """With one step, its batch is used over and over, so no refresher comes up."""
        nonlocal state
        batches = batches_of(dataclasses.replace(run, steps=steps, window=window, reuse=1), 0)
        try:
            take = functools.cache(batches.take) if steps == 1 else batches.take
            state, seconds = _time_steps(state, programs.step, take, batches.ahead, session)
            return seconds * (1 + batches.refreshers_per_step * (steps == 1))
        finally:
            batches.close(wait=True)

    entry, entered = 0.0, int(start.step / (run.reuse or 1)) * bool(run.window)
    step = seconds_of_a_step(1 if run.window else sys.maxsize, window=0)
    if isinstance(stream, GrowingStream):
        entry = stream.writing.pack_seconds * run.packs_per_step
        entered = stream.per_epoch // run.packs_per_step
    elif run.window:
        entry = max(seconds_of_a_step(sys.maxsize, run.window) - step, 0)
    evaluation = programs.validation.metrics(state.weights) if programs.validation else {}
    return Timings(step, evaluation.get("eval_seconds", 0), entry, entered)


def _time_steps(
    state: State, step: Step, take: Callable[[], Delivery], ahead: int, session: Session
) -> tuple[State, float]:
    """The batches of the first `ahead` steps are ready, so those steps do not count."""
    clock = session.clock
    enough = min(_TIMING_SHARE * clock.limit, _MOST_TIMING)
    ends: list[float] = []
    previous = None

    def has_timed_enough(steady: list[float]) -> bool:
        return session.cluster.any(len(steady) > 2 and steady[-1] - steady[0] > enough)

    while not has_timed_enough(ends[ahead:]):
        delivery = take()
        state, metrics = step.take(state, delivery, 0.0)
        jax.block_until_ready(previous and previous[0])
        previous = metrics, delivery
        ends.append(clock.now())
        session.after_a_step()
    return jax.block_until_ready(state), float(np.diff(ends[ahead:]).mean())


def _warn_of_a_jump(run: ResolvedRun, before: Config, step: int) -> None:
    """The schedule spans the whole run, so another length or rate moves the present rate too."""
    optim, steps = before.optim, before.train.steps or 0
    if not (optim.lr and 0 < step < run.steps and step <= steps):
        return
    was = learning_rate(step - 1, steps, optim.lr, optim.warmup, optim.schedule)
    if not math.isclose(was, run.learning_rate(step - 1), rel_tol=0.2):
        log.warning(
            f"the learning rate jumps from {was:.2e} to {run.learning_rate(step):.2e}, since the "
            f"schedule is laid anew over {run.steps} steps. Set optim.lr to soften that"
        )
