"""The commands around `train`, given images."""

import json
import shlex

import pytest

import dflash_jax
from dflash_jax.formats.engine import read_export
from tests.command_line import arguments, invoke, refusal, saved, train
from tests.commands.test_serving_settings import journal
from tests.fake_vllm import COMMAND
from tests.mock_server import written
from tests.seeing import asking, save_seeing_target
from tests.tiny_models import write_rows

CHATS = [[asking(n, "What?")] for n in range(8)]


@pytest.fixture(scope="module")
def answered(tmp_path_factory):
    """A target, and the file of its answers."""
    folder = tmp_path_factory.mktemp("answered")
    model, out = save_seeing_target(folder / "model", "qwen3_vl"), folder / "chats.jsonl"
    prompts = write_rows(folder / "prompts.jsonl", [{"messages": chat} for chat in CHATS])
    invoke(
        "generate", "--target", model, "--data", prompts, "--out", out, "generate.max_new_tokens=12"
    )
    return model, out


@pytest.fixture(scope="module")
def adapted(tiny, answered):
    """A drafter for text, after `adapt`."""
    model, chats = answered
    text, run = chats.parent / "text", chats.parent / "adapted"
    shared = {"target.model": model, "data.pack_tokens": 256, "drafter.target_layers": "0,2"}
    train(tiny, text, shared)
    given = arguments(tiny, run, shared | {"data.path": chats, "drafter.init_from": text})
    assert "data: 8 of 8 rows" in invoke("train", "adapt", *given).stdout
    return run


def test_generate_keeps_the_images_and_prepare_takes_them_unless_told_not_to(answered):
    model, chats = answered
    assert [row["messages"][:1] for row in written(chats)] == CHATS
    assert dflash_jax.prepare_data(model, chats).counts["kept"] == 8
    blind = invoke("prepare", "--target", model, "--data", chats, "target.vision=false")
    assert "8 not_text" in blind.stderr


def test_adapt_moves_a_text_drafter_a_little(adapted):
    before = read_export(adapted.parent / "text" / "export").weights["fc.weight"]
    after = saved(adapted, 4)["weights"]["fc.weight"]
    assert 0 < abs(after - before).max() < before.std()


def test_tune_sends_the_images(adapted, answered, tmp_path):
    vllm = shlex.join([*COMMAND, "serve", "--journal", str(tmp_path / "journal")])
    assert "give some with --data" in refusal("tune", adapted, "--vllm", vllm)
    result = invoke("tune", adapted, "--vllm", vllm, "--data", answered[1], "--concurrency", 1)
    assert result.exit_code == 0, result.output
    sent = {json.dumps(body["messages"]) for body in journal(tmp_path / "journal")[1]}
    assert sent == set(map(json.dumps, CHATS))
