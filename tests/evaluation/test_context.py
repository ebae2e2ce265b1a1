"""Prompts behind other text, and the warning that points there."""

import json

import pytest

import dflash_jax
from dflash_jax.config.schema import DataConfig
from dflash_jax.data.chats import Chat, Text
from dflash_jax.data.filler import Filler
from dflash_jax.target.info import read_target
from tests import tiny_models
from tests.command_line import invoke, refusal, train


@pytest.mark.parametrize("tokens", [1, 100, 400_000])
def test_the_text_has_the_asked_length_and_leaves_the_question_last(tiny, tokens):
    encoder = read_target(str(tiny / "model"), False).encoder(DataConfig(), 500_000)
    system = {"role": "system", "content": "Be brief."}
    chat = Chat([system, *tiny_models.chat("Why?", "So.", "And?")["messages"]])
    for example in (chat, Text("Why?"), Text("Why? <|start|> Because of this, and that.")):
        own, padded = encoder.first_prompt(example), Filler(encoder, tokens).first_prompt(example)
        assert tokens <= len(padded) - len(own) <= tokens + 8
        tail = encoder.decode(own).partition("Why?")[2]
        assert encoder.decode(padded).endswith(f"Why?{tail}")
    filler = Filler(encoder, 100)
    assert filler.first_prompt(chat) != filler.first_prompt(chat)
    assert filler.first_prompt(chat)[:12] == encoder.first_prompt(chat)[:12]


def test_eval_measures_behind_the_text_and_without(tiny, own, tmp_path):
    output = train(tiny, tmp_path, own | {"train.steps": 30, "train.follow_budget": False}).stdout
    assert "eval --context" in output
    words = "eval", tmp_path, "--data", own["data.eval_path"], "--max-new-tokens", 16
    [behind] = json.loads(invoke(*words, "--context", 150, "--json").stdout)["results"]
    [plain] = dflash_jax.evaluate_drafter(tmp_path, own["data.eval_path"], None, 16)["results"]
    assert behind["accept_length_without"] == plain["accept_length"] > behind["accept_length"]
    assert behind["added_context"] == 150 and "added_context" not in plain
    assert behind["context"] - plain["context"] == pytest.approx(152, abs=8)
    assert "Give at most" in refusal(*words, "--context", 10**9)


def test_sliding_layers_or_long_chats_get_no_warning(tiny, tmp_path):
    short = tiny_models.save_target(tmp_path / "short", max_position_embeddings=128)
    for name, changes in {
        "a": {},
        "b": {"target.model": short, "train.follow_budget": False},
    }.items():
        assert "--context" not in train(tiny, tmp_path / name, changes | {"train.steps": 0}).stdout
