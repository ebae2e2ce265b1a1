"""Runs whose chats overflow the memory for features, so that the target writes as they train."""

import re
import shutil

import numpy as np
import pytest

from dflash_jax.data.growing import later_groups
from dflash_jax.data.store import group_of_prompt
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.loop.programs import Step
from dflash_jax.run.recorded import held_out_prompts
from dflash_jax.target.load import Target
from tests.command_line import PAPER, invoke, metrics, refusal, train
from tests.commands.test_train_by_the_clock import UNAIDED, Killed, stored, stored_seconds, time  # noqa: F401
from tests.mock_server import written
from tests.tiny_models import write_rows

ROWS = 90
IN_TURNS = PAPER | {"data.reuse_window": 6, "train.steps": None, "train.epochs": 3}
IN_TURNS |= {"generate.max_new_tokens": 20, "generate.concurrency": 4, "loss.terms": "kl"}


@pytest.fixture
def asked(talker, tmp_path):
    rows = [{"turns": [f"{n}?", "more"][: 1 + (n % 5 == 0)]} for n in range(ROWS)]
    return IN_TURNS | {"target.model": talker, "data.path": write_rows(tmp_path / "in.jsonl", rows)}


@pytest.fixture
def batches(monkeypatch):
    """Each step's tokens and features."""

    def step(self, state, batch, rate, own=Step.__call__):
        if len(seen) == seen.kill_at:
            seen.kill_at = None
            raise Killed
        seen.append((np.array(batch.tokens), np.array(batch.positions), np.array(batch.features)))
        return own(self, state, batch, rate)

    seen = type("Seen", (list,), {"kill_at": None})()
    monkeypatch.setattr(Step, "__call__", step)
    return seen


def check_once_written_and_thrice_trained(tiny, out, asked, batches, gpus):
    from tests.features.test_extractors import load

    output = train(tiny, out, asked).stdout
    assert len(written(out / "model-written.jsonl")) == ROWS
    packs = [pack for batch in batches for pack in zip(*batch, strict=True)]
    _, uses = np.unique([tokens for tokens, *_ in packs], axis=0, return_counts=True)
    assert len(uses) > 20 and np.median(uses) == 3 == round(uses.mean())
    again = len(uses) % 2  # a pack of the next pass fills up the last step
    assert "in turns with training" in output and f"features: {again} packs were computed" in output
    rates = [rate for _, rate in metrics(out, "lr")]
    assert rates[-1] < 0.02 * max(rates)

    target, taps = load(asked["target.model"], gpus), stored(out)["drafter"]["target_layers"]
    for tokens, positions, features in packs[::7]:
        length = np.flatnonzero(positions == 0)[1]
        ids = target.embedding.new_tensor(tokens[None, :length]).long()
        own = target.tap([*taps, 4], ids)[0].cpu().numpy()
        np.testing.assert_allclose(features[: length - 1], own[:-1], atol=2e-3 * own.std())


def test_each_chat_meets_the_target_once_and_is_trained_on_for_all_epochs(
    tiny, tmp_path, asked, batches
):
    check_once_written_and_thrice_trained(tiny, tmp_path / "run", asked, batches, [])


@pytest.mark.gpu
def test_so_it_is_on_a_gpu(tiny, tmp_path, asked, batches):
    exact = asked | {"target.dtype": "fp32"}
    check_once_written_and_thrice_trained(tiny, tmp_path / "run", exact, batches, [0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_drills_leave_the_chats_features_alone(tiny, tmp_path, asked, catches_on, device):
    output = train(tiny, tmp_path / "run", asked | {"train.drills": True}).stdout
    assert "in turns with training" in output and "lesson 2 matches" in output
    assert re.search("features: [01] packs were computed", output)


def test_chats_that_fit_in_memory_are_written_first_and_not_computed_again(
    tiny, tmp_path, asked, monkeypatch
):
    def tap(self, taps, tokens, own=Target.tap, **inputs):
        documents = type(inputs.get("documents")).__name__
        packed.append(tokens.numel() * (documents == "SlicedDocuments"))
        return own(self, taps, tokens, **inputs)

    packed = []
    monkeypatch.setattr(Target, "tap", tap)
    changes = {"data.reuse_window": None, "data.eval_prompts": 0, "train.epochs": 1}
    assert "in turns" not in train(tiny, tmp_path / "run", asked | changes).stdout
    assert 0 < sum(packed) < 400  # the start-up check, against 3,000 tokens of chats


def test_killed_it_resumes_as_the_same_run(tiny, tmp_path, asked, batches):
    """With one row at a time, chats end in the same order however often the run starts."""
    asked |= {"generate.concurrency": 1, "train.save_every": 8, "data.max_rows": 60}
    train(tiny, tmp_path / "whole", asked)
    for steps in (3, 13):  # before the first checkpoint, and after it
        batches.kill_at = len(batches) + steps
        with pytest.raises(Killed):
            train(tiny, tmp_path / "run", asked)
    shutil.rmtree(tmp_path / "run" / "tokens")
    assert "cannot have data.feature_cache" in refusal(
        "train", "--out", tmp_path / "run", "data.feature_cache=true"
    )
    assert "resuming at step" in invoke("train", "--out", tmp_path / "run").stdout
    for key in ("loss", "lr"):
        found, expected = (np.array(metrics(tmp_path / name, key)) for name in ("run", "whole"))
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_later_chats_with_a_held_out_prompt_are_not_trained_on(tiny, tmp_path, asked):
    data = write_rows(tmp_path / "again.jsonl", [{"prompt": f"{n % 12}?"} for n in range(ROWS)])
    train(tiny, out := tmp_path / "run", asked | {"data.path": data, "train.epochs": 1})
    prompts, later = held_out_prompts(RunFolder(str(out))), later_groups(out / "tokens")
    held_out = np.array([group_of_prompt(np.array(x)) for x in prompts], np.uint64)
    assert len(held_out) == 3 and len(set(later)) == 9 and not set(later) & set(held_out.tolist())


def test_by_the_clock_it_ends_on_time_and_more_minutes_write_more(tiny, talker, tmp_path, time):  # noqa: F811
    changes = {"target.model": talker, "data.reuse_window": 8, "generate.concurrency": 16}
    changes |= {"train.minutes": 2, "train.writing_share": 0.5}
    output = train(tiny, tmp_path, UNAIDED | changes).stdout
    assert "in turns with training" in output and 110 <= time.now <= 126
    steps, before = stored(tmp_path)["train"]["steps"], written(tmp_path / "model-written.jsonl")
    assert steps == pytest.approx(60, rel=0.25)  # half of the time
    assert stored(tmp_path)["loss"]["vocabulary"] == "sampled"
    assert int(re.search(r"(\d+) packs were computed", output)[1]) <= 2

    spent = stored_seconds(tmp_path)
    assert spent["evaluating"] == spent["saving"] == 0  # no writing is counted as theirs
    time.now = sum(spent[phase] for phase in ("writing chats", "training", "evaluating", "saving"))
    assert invoke("train", "--out", tmp_path, "--minutes", 3).exit_code == 0
    after = written(tmp_path / "model-written.jsonl")
    assert after[: len(before)] == before and len(after) > 1.15 * len(before)
    assert (
        165 <= time.now <= 189
        and "--- document 1" in invoke("prepare", "--out", tmp_path, "--show", 1).stdout
    )
