"""Any devices, replicas and processes give the same run."""

import logging
import threading
import time

import jax
import pytest

from dflash_jax.features import extractors as extractors
from dflash_jax.runtime import devices
from dflash_jax.training.optimizer import Optimizer
from tests.command_line import PAPER, metrics, saved, train
from tests.numeric import assert_close, assert_equal
from tests.steps import plan_with

SIX = PAPER | {
    "train.steps": 6,
    "train.packs_per_step": 6,
    "train.save_every": 3,
    "optim.lr": "3e-3",
}


def placed(monkeypatch, replicas, count):
    placement = devices.Placement([[]] * replicas, jax.devices()[:count])
    monkeypatch.setattr("dflash_jax.commands.train.place", lambda *_: placement)


@pytest.fixture(scope="module")
def on_one(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    with pytest.MonkeyPatch.context() as patch:
        placed(patch, 1, 1)
        train(tiny, out, SIX)
    return out


@pytest.mark.parametrize(("replicas", "count"), [(1, 2), (1, 3), (1, 8), (5, 3)])
@pytest.mark.compiles
def test_same_losses_and_one_compilation(
    tiny, tmp_path, monkeypatch, caplog, on_one, replicas, count
):
    placed(monkeypatch, replicas, count)
    used, extract = [], extractors.Packed.__call__

    def unevenly_slow(self, *pack):
        used.append(id(self))
        time.sleep(0.002 * (len(used) % 7))
        return extract(self, *pack)

    monkeypatch.setattr(extractors.Packed, "__call__", unevenly_slow)
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        output = train(tiny, tmp_path, SIX).stdout
    assert metrics(tmp_path) == [pytest.approx(row, abs=1e-5) for row in metrics(on_one)]
    assert caplog.text.count("Finished XLA compilation of jit(train_step)") == 1
    assert len(set(used[-10:])) == replicas
    assert ("2 packs of each step are empty" in output) == (count == 8)


def test_eager_replicas_work_at_the_same_time(tiny, tmp_path, monkeypatch, on_one):
    placed(monkeypatch, 3, 1)
    everyone, met, features = threading.Barrier(3), set(), extractors.Packed.features

    def meeting(self, pack):
        if threading.current_thread().name.startswith("replica") and id(self) not in met:
            everyone.wait(60)
            met.add(id(self))
        return features(self, pack)

    monkeypatch.setattr(extractors.Packed, "features", meeting)
    train(tiny, tmp_path, SIX)
    assert len(met) == 3 and metrics(tmp_path) == metrics(on_one)


@pytest.mark.parametrize("count", [1, 3])
def test_a_checkpoint_of_4_devices_restores_on_others(tiny, tmp_path, monkeypatch, on_one, count):
    from dflash_jax.formats.checkpoints import stored_spec
    from dflash_jax.training import sharding, state

    monkeypatch.chdir(tmp_path)
    placed(monkeypatch, 1, 4)
    train(tiny, "here", SIX)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    mesh, spec = sharding.make_mesh(jax.devices()[:count]), stored_spec(moved / "checkpoints")
    plan = plan_with(spec=spec, optimizer=Optimizer(scales_taps=True))
    restored = state.state_from_host(plan, mesh, saved(moved, 3))
    assert_equal(state.state_to_host(restored), saved(moved, 3))

    (moved / "checkpoints" / "6").rename(tmp_path / "gone")
    placed(monkeypatch, 1, count)
    assert "resuming at step 3" in train(tiny, moved, SIX).stdout
    assert_close(metrics(moved), metrics(on_one), 1e-6)
