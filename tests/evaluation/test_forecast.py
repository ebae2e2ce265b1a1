import math

import pytest

from dflash_jax.evaluation.forecast import Finished, forecast

RUN = Finished(2.3, 2.6, 15, 2_000_000, 3.0, useful_share=0.8, room=math.inf)


def test_it_covers_a_published_curve():
    """At 27B, 5% and half of 4.7B tokens gave 84% and 98% of a τ of 4.37."""
    run = Finished(0.84 * 4.37, 4.0, 15, 235_000_000, 1.0, 1.0, math.inf)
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
    assert forecast(RUN._replace(accept_length=3.9, drafted=3)).ranges[10] == (4, 4)
