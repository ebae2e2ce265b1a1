"""The whole command, on a tiny target."""

import json
import logging
import os
import pty
import re
import select
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import dflash_jax
from dflash_jax.run.loop.meter import Meter
from dflash_jax.run.loop.programs import Step
from tests import command_line
from tests.command_line import arguments, invoke, metrics, refusal, saved, train
from tests.forked import Forked
from tests.numeric import assert_close, assert_equal, weights_of

LONG = {"train.steps": 30, "train.save_every": 5, "train.eval_every": 10, "optim.lr": "1e-2"}
LONG |= {"train.packs_per_step": 8, "train.follow_budget": False}


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    return out, train(tiny, out, LONG | {"train.keep_checkpoints": 2})


def test_it_learns_and_reports(finished):
    out, result = finished
    losses = metrics(out)
    assert [step for step, _ in losses] == list(range(1, 31))
    assert losses[-1][1] < 0.6 * losses[0][1]
    assert result.stdout == (out / "train.log").read_text()
    assert re.search(r"^step=30 loss=\S+ train_match=\S+ tok/s=[\d,]+ ", result.stdout, re.M)
    assert "attention=xla" in result.stdout and "\x1b" not in result.stdout
    assert result.stdout.splitlines()[-1].startswith("held-out acceptance length: 1.")
    assert [step for step, _ in metrics(out, "eval_accept_length")] == [0, 10, 20, 30]


def test_the_stored_config_is_resolved(finished):
    config = yaml.safe_load((finished[0] / "config.yaml").read_text())
    assert config["format_version"] == 2 and config["versions"]["jax"] == jax.__version__
    assert config["drafter"]["mask_token_id"] == 259 and config["drafter"]["target_layers"] == [2]
    assert (config["train"]["precision"], config["loss"]["weighting"]) == ("fp32", "dpace")


def test_the_best_drafter_is_exported_and_its_checkpoint_kept(finished):
    out, _ = finished
    best, _ = max(metrics(out, "eval_accept_length")[1:], key=lambda row: row[1])
    assert {int(path.name) for path in (out / "checkpoints").iterdir()} == {best, 25, 30}
    for path in (out, out / "export", out / "checkpoints" / str(best)):
        assert_equal(weights_of(dflash_jax.load_drafter(path)), saved(out, best)["weights"])


def test_three_flags_are_a_complete_run(tiny, tmp_path):
    flags = "--target", tiny / "model", "--data", tiny / "chats.jsonl", "--out", tmp_path
    assert (
        command_line.invoke("train", *flags, "train.steps=0", "data.eval_prompts=0").exit_code == 0
    )
    spec = dflash_jax.load_drafter(tmp_path).spec
    assert (len(spec.windows), spec.block_size, spec.heads, spec.head_dim) == (3, 8, 4, 16)


def test_the_feature_cache_gives_the_live_targets_losses(tiny, tmp_path, finished):
    train(tiny, tmp_path / "run", LONG | {"data.feature_cache": tmp_path / "cache"})
    assert_close(metrics(tmp_path / "run"), metrics(finished[0]), 1e-4)


@pytest.mark.compiles
def test_nothing_compiles_or_grows_after_the_first_step(
    tiny, tmp_path, monkeypatch, caplog, on_three_devices
):
    seen, call = [], Step.__call__

    def watched(*given):
        result = call(*given)
        compilations = [r.message for r in caplog.records if "XLA compilation" in r.message]
        seen.append((compilations, sum(x.nbytes for x in jax.live_arrays())))
        return result

    monkeypatch.setattr(Step, "__call__", watched)
    jax.config.update("jax_log_compiles", True)
    try:
        with caplog.at_level(logging.WARNING, "jax"):
            train(tiny, tmp_path, LONG | {"train.packs_per_step": 3, "train.anchors": 9})
    finally:
        jax.config.update("jax_log_compiles", False)
    assert len(seen) == 30 and seen[-1][0] == seen[0][0]
    assert sum("train_step" in line for line in seen[-1][0]) == 1
    batch = 8 * 128 * (32 * 4 + 9)  # the queue holds three at most, and may be anywhere in between
    assert max(size for _, size in seen) <= seen[0][1] + 4 * batch


def test_a_warm_start_that_is_ruined_stays_the_best(tiny, own, tmp_path):
    train(tiny, good := tmp_path / "good", own | {"train.steps": 20})
    train(tiny, tmp_path, own | {"drafter.init_from": good, "optim.lr": 100, "train.eval_every": 2})
    start, *later = (score for _, score in metrics(tmp_path, "eval_accept_length"))
    assert start > max(1.1, *later)
    assert json.loads((tmp_path / "export" / "config.json").read_text())["dflash_jax"]["step"] == 0
    assert_equal(*(weights_of(dflash_jax.load_drafter(run)) for run in (tmp_path, good)))


def test_the_profiler_writes_a_trace(tiny, tmp_path):
    train(tiny, tmp_path, {"train.profile": True, "train.steps": 7})
    assert next((tmp_path / "profile").rglob("*.xplane.pb")).stat().st_size > 0


def test_a_terminal_gets_a_bar_with_the_time_left(tiny, tmp_path):
    ours, theirs = pty.openpty()
    words, screen = ["train", *arguments(tiny, tmp_path)], b""
    with Forked(words, Path(os.ttyname(theirs)), {"TERM": "xterm", "COLUMNS": "120"}) as run:
        while run.is_running or select.select([ours], [], [], 0)[0]:
            screen += os.read(ours, 65536) if select.select([ours], [], [], 0.05)[0] else b""
        assert run.wait() == 0
    assert re.search(r"Training .*100%.*\d:\d\d:\d\d.* left", screen.decode())
    assert "Training" not in (tmp_path / "train.log").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_it_learns_on_a_gpu_and_reaches_its_peak_memory_at_once(
    tiny, tmp_path, monkeypatch, precision
):
    peaks, finish = [], Meter.add

    def watched(*given, **named):
        finish(*given, **named)
        peaks.append(jax.devices()[0].memory_stats()["peak_bytes_in_use"])

    monkeypatch.setattr(Meter, "add", watched)
    changes = {"train.precision": precision, "train.packs_per_step": 2, "target.compile": False}
    train(tiny, tmp_path, LONG | command_line.PAPER | changes)
    losses = np.array(metrics(tmp_path))[:, 1]
    assert losses[-3:].mean() < 0.6 * losses[0]
    assert peaks[-1] <= 1.02 * peaks[3]


def test_a_factor_scales_the_default_rate_once_and_no_given_one(tiny, tmp_path):
    def recipe(out, *settings):
        words = "train", *arguments(tiny, tmp_path / out), "optim.name=adamw"
        return invoke(*words, "optim.lr_factor=0.25", *settings).stdout

    assert "adamw at 0.00015," in recipe("scaled")
    resumed = recipe("scaled", "train.steps=5")
    assert "resuming at step 4" in resumed and "adamw at 0.00015," in resumed
    assert "adamw at 0.002," in recipe("given", "optim.lr=0.002")


def test_adapt_goes_on_from_a_drafter_and_needs_one(tiny, tmp_path):
    def rate(result):
        return float(re.search(r"muon at ([\d.e-]+),", result.stdout)[1])

    decay = {"loss.weighting": "decay"}  # D-PACE's weights grow with skill
    adapts_loss = {"loss.terms": "kl", "loss.vocabulary": "sampled"}
    usual = rate(train(tiny, tmp_path / "old", adapts_loss | decay))
    words = "train", "adapt", *arguments(tiny, tmp_path / "new", decay)
    assert "drafter.init_from=DRAFTER" in refusal(*words) and not (tmp_path / "new").exists()
    adapted = invoke(*words, f"drafter.init_from={tmp_path / 'old'}")
    assert "recipe: kl with" in adapted.stdout and rate(adapted) == pytest.approx(usual / 10)
    assert metrics(tmp_path / "new")[0][1] < metrics(tmp_path / "old")[0][1]
    assert "resuming at step 4" in invoke(*words).stdout
