"""The stage in which a new drafter learns to copy."""

import os
import signal

import numpy as np
import pytest

from dflash_jax.features.supply import Supply
from dflash_jax.run.session import Session
from dflash_jax.run.stages import drills
from tests.command_line import arguments, invoke, saved, train
from tests.numeric import assert_equal

DRILLED = {"train.drills": True, "train.steps": 14, "train.save_every": 7}


@pytest.mark.parametrize("more", [{}, {"data.feature_cache": True}])
def test_a_run_starts_from_the_drilled_weights_and_resumes_without_drills(
    tiny, tmp_path, catches_on, on_three_devices, more
):
    run = tmp_path / "run"
    train(tiny, run, DRILLED | more)
    whole, log = saved(run, 14), (run / "train.log").read_text()
    assert log.count("after 20 steps") == 2 and whole["optimizer"]["count"] == 14 + 2
    assert whole["weights"]["layers.0.self_attn.q_norm.weight"].mean() > 1.4

    (run / "checkpoints" / "14").rename(tmp_path / "aside")
    train(tiny, run, DRILLED | more)
    assert_equal(saved(run, 14), whole)
    assert (run / "train.log").read_text().count("drills: lesson") == 2


def test_refreshers_leave_the_run_its_own_packs_and_give_up_their_features(
    tiny, tmp_path, catches_on, monkeypatch
):
    def features(self, pack, comes_again, own=Supply.features):
        asked.append((tuple(pack.documents), comes_again))
        return own(self, pack, comes_again)

    asked, settings = [], DRILLED | {"train.steps": 120, "train.save_every": 120}
    settings |= {"train.packs_per_step": 1, "data.eval_prompts": 0}
    monkeypatch.setattr(Supply, "features", features)
    train(tiny, tmp_path / "plain", settings | {"train.drills": False})
    plain = asked.copy()
    train(tiny, tmp_path / "drilled", settings)
    assert [x for x in asked[-140:] if x[0][0] >= 0] == plain
    assert [again for pack, again in asked[-140:] if pack == (-1,)] == [True, True, False]


def test_ctrl_c_ends_the_drills_after_their_step(tiny, tmp_path, monkeypatch):
    def after_a_step(session, own=Session.after_a_step):
        steps.append(os.kill(os.getpid(), signal.SIGINT))
        assert session.stop.wait(20)
        own(session)

    steps, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(Session, "after_a_step", after_a_step)
    stopped = invoke("train", *arguments(tiny, tmp_path, DRILLED))
    signal.signal(signal.SIGINT, before)
    assert stopped.exit_code == 128 + signal.SIGINT and len(steps) == 1


def test_a_drafter_that_does_not_catch_on_is_thrown_away(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(drills, "PATIENCE", 20)
    train(tiny, tmp_path / "drilled", DRILLED)
    train(tiny, tmp_path / "plain", DRILLED | {"train.drills": False})
    assert "did not learn to copy" in (tmp_path / "drilled" / "train.log").read_text()
    assert_equal(*(saved(tmp_path / name, 14)["weights"] for name in ("drilled", "plain")))


@pytest.mark.parametrize("caught_on, is_kept", [(0, False), (1, True), (2, True)])
def test_when_their_time_is_up_what_the_first_lesson_taught_is_kept(
    tiny, tmp_path, catches_on, monkeypatch, caught_on, is_kept
):
    """The time is up in the second lesson, unless the first never catches on."""

    def take(self, lesson, state, own=drills._Drilling.take):
        taken.append(lesson)
        is_late = len(taken) == 2 or not caught_on
        learned = own(self, lesson, state)
        return learned._replace(has_caught_on=len(taken) <= caught_on, is_late=is_late)

    taken = []
    monkeypatch.setattr(drills._Drilling, "take", take)
    train(tiny, tmp_path / "run", DRILLED)
    gains = saved(tmp_path / "run", 14)["weights"]["layers.0.self_attn.q_norm.weight"]
    assert (gains.mean() > 1.4) == is_kept


def test_small_taps_start_with_as_much_weight_as_large_ones(
    tiny, tmp_path, catches_on, monkeypatch
):
    def first_state(run, features, session, own=drills._first_state):
        taps = len(run.plan.spec.target_layers)
        features = features.at[..., : run.plan.spec.hidden_size].multiply(0.01)
        state = own(run, features, session)
        parts = zip(
            *(np.split(x, taps, -1) for x in (features[0], state.weights["fc.weight"])), strict=True
        )
        sizes.extend(np.median(np.linalg.norm(x @ w.T, axis=1)) for x, w in parts)
        return state

    sizes = []
    monkeypatch.setattr(drills, "_first_state", first_state)
    train(tiny, tmp_path / "run", DRILLED | {"drafter.target_layers": "0,1"})
    assert len(sizes) > 1 and max(sizes) < 1.6 * min(sizes)
    assert saved(tmp_path / "run", 14)["optimizer"]["tap_scales"][0] >= 64
