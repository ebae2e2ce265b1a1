import math

import pytest

from dflash_jax.evaluation.forecast import Finished, forecast

RUN = Finished(2.3, 2.6, 15, 2_000_000, 3.0, useful_share=0.8, room=math.inf)


@pytest.mark.parametrize("drafted", [7, 15])
def test_it_covers_a_published_curve(drafted):
    """At 27B, 5% and half of 4.7B tokens gave 84% and 98% of a τ of 4.37, with an unknown block."""
    run = Finished(0.84 * 4.37, 4.0, drafted, 235_000_000, 1.0, 1.0, math.inf)
    low, high = forecast(run).ranges[10]
    assert low < 0.98 * 4.37 < high


def test_a_drafter_that_knows_its_data_is_promised_little_on_the_same():
    known = forecast(RUN._replace(train_match=4.7, room=1))
    assert known.lacks_data and not forecast(RUN).lacks_data
    assert known.ranges[10][0] == pytest.approx(2.3) and "on the same data" in known.sentences[1]
    assert known.ranges[10][1] < forecast(RUN).ranges[10][0]


def test_prompts_that_are_left_count_as_data_until_they_run_out():
    none, some, ample = (forecast(RUN._replace(train_match=4.7, room=n)) for n in (1, 4, math.inf))
    assert some.ranges[2] == ample.ranges[2] and "same data" not in some.sentences[1]
    for end in 0, 1:
        assert none.ranges[10][end] < some.ranges[10][end] < ample.ranges[10][end]


def test_no_forecast_exceeds_the_block():
    assert forecast(RUN._replace(accept_length=3.9, drafted=3)).ranges[10][1] == 4


@pytest.mark.parametrize(("accept_length", "drafted"), [(1.9, 1), (3.9, 3), (6.68, 7), (14, 15)])
def test_no_forecast_promises_a_drafter_that_never_errs(accept_length, drafted):
    ranges = forecast(RUN._replace(accept_length=accept_length, drafted=drafted)).ranges
    assert accept_length < ranges[2][0] < ranges[10][0] < ranges[10][1] <= drafted + 1


def test_the_odds_of_a_token_grow_alike_for_any_block():
    """An endless block accepts as many tokens as the odds, and a block of one the chance."""
    endless, single = (RUN._replace(accept_length=t, drafted=n) for t, n in [(2, 255), (1.5, 1)])
    far, near = (forecast(run).ranges[10][0] for run in (endless, single))
    assert near - 1 == pytest.approx((far - 1) / far, rel=1e-4)


@pytest.mark.parametrize(
    ("accept_length", "drafted", "told"), [(6.68, 7, True), (2.8, 7, False), (14, 15, False)]
)
def test_a_short_block_that_is_mostly_accepted_is_named(accept_length, drafted, told):
    sentences = forecast(RUN._replace(accept_length=accept_length, drafted=drafted)).sentences
    assert ("drafter.block_size=16" in sentences[-1]) == told
