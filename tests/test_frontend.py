"""Progress as log lines."""

import logging
import types

from dflash_jax import frontend


def test_a_slow_start_does_not_count_towards_the_time_left(monkeypatch, caplog):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(frontend, "time", clock)
    with caplog.at_level(logging.INFO, "dflash_jax"), frontend.progress("Work", 1000) as advance:
        for clock.now, amount in [(20, 1), (40, 0), (60, 499)]:
            advance(amount)
    assert caplog.messages == ["Work: 0%", "Work: 0%", "Work: 50%, 0:00:40 left"]
