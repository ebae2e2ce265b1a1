"""Needs no torch, so that CI can also run it with the newest jax."""

import threading
import types

import pytest

import dflash_jax
from dflash_jax.formats import checkpoints
from dflash_jax.training.optimizer import Optimizer
from tests.numeric import assert_equal, weights_of
from tests.steps import Trainer, plan_with, random_pack


def test_a_step_after_a_checkpoint_is_the_step_without_it(tmp_path):
    plan = plan_with(packs=2, optimizer=Optimizer("muon"))
    trainer, packs = Trainer(plan, 2), [random_pack(plan, seed) for seed in range(2)]
    trainer(packs)
    checkpoints.begin_checkpoint(
        tmp_path / "1", plan.spec, trainer.arrays(), checkpoints.CheckpointRecord(step=1)
    )()
    assert_equal(weights_of(dflash_jax.load_drafter(tmp_path / "1")), trainer.arrays()["weights"])
    spec, saved = checkpoints.read_checkpoint(tmp_path / "1", ["weights", "optimizer"])
    restored = Trainer(plan, 2, saved=saved)
    assert spec == plan.spec and restored(packs) == trainer(packs)
    assert_equal(restored.arrays(), trainer.arrays())


def test_a_write_that_lands_after_the_failure_is_removed_too(tmp_path, monkeypatch):
    late = threading.Timer(0.1, (tmp_path / ".1.partial.orbax-checkpoint-tmp").mkdir)

    def fail():
        late.start()
        raise ValueError("Failed writing [os_error_code='28']")

    failing = types.SimpleNamespace(result=fail)
    monkeypatch.setattr(checkpoints._orbax(), "save_checkpointables_async", lambda *_: failing)
    record = checkpoints.CheckpointRecord(step=1)
    with pytest.raises(OSError, match="No space left on device"):
        checkpoints.begin_checkpoint(tmp_path / "1", plan_with().spec, {}, record)()
    late.join()
    assert not list(tmp_path.iterdir())
