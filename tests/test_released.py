"""What version 1 of each format stored must open in every later release.

fixtures/v1 was written by the first release, and must never be written again: a tiny random target,
its chats, and a run of 4 steps with its token store, feature cache, answers, checkpoint and export.
"""

import shutil
from pathlib import Path

import pytest

import dflash_jax
from dflash_jax.target.cache import FeatureCache
from tests.commands import invoke, metrics, saved, snapshot
from tests.numeric import assert_equal, weights_of


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures" / "v1", tmp_path / "v1"))
    return Path("run")


@pytest.mark.parametrize("rebuilt", [False, True], ids=["as stored", "tokens and features deleted"])
def test_a_run_resumes_with_the_losses_that_its_own_release_would_have(run, monkeypatch, rebuilt):
    kept = "tokens", "features", "answers"
    before = [snapshot(run / name) for name in kept]
    if rebuilt:
        shutil.rmtree(run / "tokens")
        shutil.rmtree(run / "features")
    else:
        monkeypatch.setattr(FeatureCache, "_write", None)
        monkeypatch.setattr("dflash_jax.data.prepare._tokenize", None)
    result = invoke("train", "--out", run, "train.steps=6", "train.log_every=1")
    assert result.exit_code == 0 and "resuming at step 4" in result.stdout, result.output
    assert [loss for _, loss in metrics(run)[-2:]] == pytest.approx([5.97789, 5.69799], abs=1e-4)
    assert rebuilt or [snapshot(run / name) for name in kept] == before


def test_its_export_and_checkpoint_load_and_export(run):
    assert invoke("export", run, "again", "--step", 4).exit_code == 0
    for path in (run, run / "checkpoints" / "4", "again"):
        assert_equal(weights_of(dflash_jax.load_drafter(path)), saved(run, 4)["weights"])
    assert len(dflash_jax.inspect_step(run, 4, 1).layouts[0].anchors) == 8
