"""Tiny random targets that take images, with their real templates, and pictures for them."""

import base64
import io

import numpy as np
import PIL.Image
import torch
import transformers

from tests.real_templates import source_of
from tests.tiny_models import GEMMA4, HYBRID, SHAPE, make_tokenizer

_QWEN = (
    "<|im_end|>",
    "<|im_start|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
_GEMMA = "<turn|>", "<|turn>", "<|image>", "<image|>", "<|image|>", "<|video|>"
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2, "patch_size": 4}
_QWEN_TOWER = _TOWER | {
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
_IDS = {"image_token_id": 4, "video_token_id": 5}
_QWEN_IDS = _IDS | {"vision_start_token_id": 2, "vision_end_token_id": 3}


def _rope(sections, **more):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": sections,
            **more,
        }
    }


KINDS = {
    "qwen3_vl": (_rope([2, 3, 3]), _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}, _QWEN_IDS),
    "qwen3_5": (HYBRID | _rope([2, 1, 1], partial_rotary_factor=0.5), _QWEN_TOWER, _QWEN_IDS),
    "gemma4": (
        GEMMA4 | {"use_bidirectional_attention": "vision", "pad_token_id": 7},
        _TOWER
        | {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "position_embedding_size": 256,
        },
        _IDS | {"boi_token_id": 2, "eoi_token_id": 3, "audio_token_id": 263},
    ),
}


def save_seeing_target(folder, kind, other_text=(), other_tower=()):
    torch.manual_seed(0)
    text, tower, ids = KINDS[kind]
    text = SHAPE | text | {"max_position_embeddings": 1024} | dict(other_text)
    tower = tower | dict(other_tower)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    template = {"qwen3_5": "qwen3_5_nothink"}.get(kind, kind)
    source = source_of(template)
    tokenizer = make_tokenizer(
        source, (*(_GEMMA if kind == "gemma4" else _QWEN), "<|unused|>", "<pad>")
    )
    tokenizer.pad_token = "<pad>"
    if kind == "gemma4":
        names = {"boi_token": 2, "eoi_token": 3, "image_token": 4, "boa_token": 5, "eoa_token": 5}
        tokenizer._set_model_specific_special_tokens({name: _GEMMA[n] for name, n in names.items()})
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    else:
        size = {"shortest_edge": 256, "longest_edge": 1024}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    return folder


def picture(seed, form="PNG"):
    """Of a size of its own."""
    dice = np.random.default_rng(seed)
    pixels = dice.integers(256, size=(*dice.integers(16, 48, 2), 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), form)
    return file.getvalue()


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A user's message of texts and of pictures, which are given by their seeds."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(picture(part))}}
        for part in parts
    ]
    return {"role": "user", "content": content}
