"""A small Qwen3-VL whose answer depends on the picture, with data for `check_vllm`.

    python -m scripts.small_seeing_target DIR

It learns to recite one of a few texts, by the picture's colour. DIR gets `model`, `prompts.jsonl`
and its model-written `chats.jsonl`. It needs the tests' packages, and a few minutes of a CPU.
"""

import io
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch

import dflash_jax
from dflash_jax.config.keys import build
from dflash_jax.config.sources import recipes
from dflash_jax.data.chats import Forms
from dflash_jax.data.rows import Row
from dflash_jax.target.info import target_of
from tests import seeing

_COLOURS = list(itertools.product((40, 215), repeat=3))
_STEPS, _BATCH, _LETTERS = 400, 8, 100
_TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6, "head_dim": 64}
_TEXT |= {"max_position_embeddings": 4096, "num_attention_heads": 2, "num_key_value_heads": 1}
_ROPE = {"rope_theta": 1e4, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
_TOWER = {"hidden_size": 128, "intermediate_size": 128, "out_hidden_size": 128}


def question(number: int) -> dict[str, Any]:
    dice = np.random.default_rng(number)
    pixels = dice.normal(_COLOURS[number % len(_COLOURS)], 15, (*dice.integers(16, 48, 2), 3))
    PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    image = {"type": "image_url", "image_url": {"url": seeing.url_of(file.getvalue())}}
    return {"role": "user", "content": [image, {"type": "text", "text": "Recite."}]}


def teach(folder: Path) -> None:
    info = target_of(build({"target.model": str(folder), "target.vision": True}).target)
    model, encoder = info.loader.from_pretrained(folder), info.encoder(build({}).data, 512)
    lines = recipes()["quickstart"].with_suffix(".jsonl").read_bytes().splitlines()
    texts = [json.loads(line)["messages"][1]["content"][:_LETTERS] for line in lines[::50]]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(_STEPS):
        for number in range(step * _BATCH, (step + 1) * _BATCH):
            answer = {"role": "assistant", "content": texts[number % len(_COLOURS)]}
            row = Row("", json.dumps({"messages": [question(number), answer]}))
            [(tokens, supervised)], _ = encoder.documents(Forms().read(row))
            inputs = info.vision.inputs([tokens], model.device, model.dtype)
            labels = inputs["input_ids"].where(torch.from_numpy(supervised), -100)
            model(**inputs, labels=labels).loss.backward()
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / _STEPS)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)


def main() -> None:
    folder = Path(sys.argv[1])
    text = _TEXT | {"rope_parameters": {"rope_type": "default", **_ROPE}, "initializer_range": 0.02}
    teach(seeing.save_seeing_target(folder / "model", "qwen3_vl", text, _TOWER))
    videos = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 4}  # vLLM loads one
    (folder / "model" / "video_preprocessor_config.json").write_text(json.dumps(videos))
    rows = [{"messages": [question(10**6 + number)]} for number in range(320)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:64]))
    asked = {"generate.max_new_tokens": 2 * _LETTERS}
    dflash_jax.generate_chats(folder / "model", rows[64:], folder / "chats.jsonl", asked)


if __name__ == "__main__":
    main()
