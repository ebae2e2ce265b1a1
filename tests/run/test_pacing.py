"""The steps of a run by the clock, in a simulation whose time is a number."""

import dataclasses
import types

import numpy as np
import pytest

from dflash_jax.data.echo import uses
from dflash_jax.planning.job import EVALUATIONS, block_size_passes, closing_seconds
from dflash_jax.run.clock import EVALUATING, TRAINING, Clock
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.loop.pacing import Pacer, Timings, ends_a_part, with_stored_schedule
from dflash_jax.runtime.cluster import Cluster
from tests.settings.described import resolved

LIMIT = 600


class Simulation:
    """A step takes `step(now)` seconds, and an evaluation `evaluation(now)`."""

    def __init__(self, step, evaluation=lambda now: 1.0, **settings):
        self.now, self.rates = 30.0, []
        clock = Clock(lambda: self.now, 0.0, LIMIT / 60, {}, resumed=False)
        settings = {"train.minutes": 10, "train.eval_every": 10**6} | settings
        run = with_stored_schedule(resolved("135m", settings), Decisions())
        pacer, latest = Pacer(run, clock, Cluster()), evaluation(self.now)
        self.decided = run = pacer.decide(0, Timings(step(self.now), latest))
        self.evaluations = 0
        clock.switch(EVALUATING)
        self.now += latest
        clock.switch(TRAINING)
        while len(self.rates) < run.steps:
            self.rates.append(run.learning_rate(len(self.rates)))
            self.now += step(self.now)
            run = pacer.review(run, len(self.rates), 0, latest)
            is_asked = len(self.rates) % run.config.train.eval_every == 0
            if is_asked or ends_a_part(run, len(self.rates), run.evaluations):
                clock.switch(EVALUATING)
                latest = evaluation(self.now)
                self.now, self.evaluations = self.now + latest, self.evaluations + 1
                clock.switch(TRAINING)
        self.now += closing_seconds(run.plan) + block_size_passes(run.plan) * latest
        self.run = run


def test_at_a_steady_pace_the_steps_are_decided_once_and_fill_the_time():
    found = Simulation(lambda now: 0.25)
    assert found.run is found.decided and found.evaluations == EVALUATIONS
    assert found.now == pytest.approx(LIMIT, rel=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_any_change_of_pace_ends_on_time_without_a_jump_of_the_rate(seed):
    dice = np.random.default_rng(seed)
    at, factor = dice.uniform(100, 400), dice.choice([0.3, 0.6, 1.7, 3])
    found = Simulation(lambda now: 0.25 * (factor if now > at else 1))
    assert (found.run.steps > found.decided.steps) == (factor < 1)
    assert found.now == pytest.approx(LIMIT, rel=0.05) and found.evaluations == EVALUATIONS
    drops = -np.diff(found.rates[np.argmax(found.rates) + 1 :]) / max(found.rates)
    assert 0 <= drops.min() <= drops.max() < 0.02 and found.rates[-1] < 0.02 * max(found.rates)


@pytest.mark.parametrize(("seconds", "count"), [(5.0, 10), (9.0, 5), (25.0, 2)])
def test_slow_evaluations_are_fewer_and_are_not_taken_for_a_change_of_pace(seconds, count):
    found = Simulation(lambda now: 0.25, lambda now: seconds)
    assert found.run is found.decided and found.evaluations == count
    assert found.now == pytest.approx(LIMIT, rel=0.01)


def test_the_evaluations_that_are_asked_for_count_towards_the_time():
    found = Simulation(lambda now: 0.25, **{"train.eval_every": 8})
    assert found.run is found.decided
    assert found.now == pytest.approx(LIMIT, rel=0.01)


def test_a_resumed_run_is_evaluated_at_the_same_steps():
    stored = Decisions(minutes=10, schedule_knots=[(0, 0), (100, 100)], evaluations=2)
    assert with_stored_schedule(resolved("135m", {"train.minutes": 10}), stored).evaluations == 2


def test_the_end_leaves_room_for_evaluations_that_have_grown():
    found = Simulation(lambda now: 0.25, lambda now: 0.1 if now < 60 else 8.0)
    assert found.run.steps < 0.85 * found.decided.steps
    assert found.now == pytest.approx(LIMIT, rel=0.05)


def through_a_window(guessed, settings, ahead=0):
    """A step takes 0.25 s, and 400 batches 0.5 s each to be written. The first 100 are.

    Until the steps need no more, writing keeps so many batches `ahead` of them.
    """
    now, timings = 30.0, Timings(0.25, 0.0, 0.5 * guessed, entered=100)
    run = with_stored_schedule(resolved("135m", {"train.minutes": 10} | settings), Decisions())
    run = dataclasses.replace(run, packs_per_step=1, packs_per_epoch=400, window=100, reuse=None)
    clock = Clock(lambda: now, 0.0, LIMIT / 60, {}, resumed=False)
    pacer = Pacer(run, clock, Cluster(), stream := types.SimpleNamespace(per_epoch=100))
    run, entered = pacer.decide(0, timings), 0
    for done, use in enumerate(uses(run.reuse, 100, lambda n: n * run.reuse < run.steps), 1):
        now, entered = now + 0.25, max(entered, use.batch + 1)
        while stream.per_epoch < max(entered, min(entered + ahead, run.steps / run.reuse)):
            now, stream.per_epoch = now + 0.5, stream.per_epoch + 1
        if done >= (run := pacer.review(run, done, entered, 0.0)).steps:
            break
    return now + closing_seconds(run.plan), entered, run.reuse


@pytest.mark.parametrize("guessed", [0.6, 1.0, 1.5])
def test_batches_that_cost_time_to_enter_a_window_end_with_the_steps_and_on_time(guessed):
    end, entered, _ = through_a_window(guessed, {"data.reuse_window": 100})
    assert end == pytest.approx(LIMIT, rel=0.05)
    assert entered == pytest.approx(400, rel=0.01 if guessed == 1 else 0.2)


def test_batches_that_are_written_ahead_of_the_steps_are_paid_for_once():
    end, entered, _ = through_a_window(1.0, {"data.reuse_window": 100}, ahead=60)
    assert end == pytest.approx(LIMIT, rel=0.01) and entered == pytest.approx(400, rel=0.01)


def test_a_small_window_that_the_memory_decides_is_reused_less_and_ends_on_time():
    *_, chosen = through_a_window(1.0, {"data.reuse_window": 100})
    end, entered, reuse = through_a_window(1.0, {})
    assert reuse <= 4 < chosen and entered > 400
    assert end == pytest.approx(LIMIT, rel=0.05)


def test_steps_beside_the_minutes_are_the_most_even_if_the_pace_quickens():
    found = Simulation(lambda now: 1.0 if now < 100 else 0.01, **{"train.steps": 900})
    assert found.decided.steps < found.run.steps == 900 and found.now < LIMIT / 2


@pytest.mark.parametrize(
    ("settings", "steps", "undecided"),
    [
        ({"train.minutes": 10}, 70, False),
        ({"train.minutes": 10, "train.steps": 80}, 70, False),
        ({"train.minutes": 10, "train.steps": 60}, 60, True),
        ({"train.minutes": 20, "train.steps": 80}, 80, True),
        ({"train.steps": 80}, 80, False),
    ],
)
def test_a_stored_schedule_holds_for_the_same_minutes(settings, steps, undecided):
    stored = Decisions(minutes=10, schedule_knots=[(0, 0), (50, 50), (70, 100)])
    run = with_stored_schedule(resolved("135m", settings), stored)
    assert (run.steps, run.steps_undecided) == (steps, undecided)
    assert run.progress(50) == pytest.approx(0.5 if steps == 70 else 50 / steps)


def test_earlier_starts_count_against_the_limit_only_with_what_was_kept():
    earlier = {"starting": 7.0, "writing chats": 100.0, "training": 50.0}
    left = [Clock(lambda: 10.0, 0.0, 10, earlier, resumed).left for resumed in (False, True)]
    assert left == [490, 440]
