"""The shapes that `speed` times: each target's, and that of its drafter in the paper's recipe."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Workload:
    """A drafter and its pack, which is one fully supervised document."""

    hidden: int = 4096
    intermediate: int = 12288
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 151936
    taps: int = 5
    windows: tuple[int | None, ...] = (None,) * 5
    block: int = 16
    tokens: int = 4096
    anchors: int = 512


WORKLOADS = {
    "qwen3-8b": Workload(),
    "qwen3.6-27b": Workload(5120, 17408, vocab=248320, windows=(2048,) * 4 + (None,)),
    "qwen3-30b-a3b": Workload(2048, 6144, kv_heads=4),
    "tiny": Workload(64, 128, 4, 2, 16, 512, 2, (32, None), 8, 128, 16),
}

# Arguments of transformers' AutoConfig.for_model.
TARGETS: dict[str, dict[str, Any]] = {
    "qwen3-8b": {
        "model_type": "qwen3",
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "qwen3.6-27b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "vocab_size": 248320,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "num_experts": 128,
    },
    "gemma3-4b": {  # for writing, so it has no workload
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
    "qwen3-vl-8b": {
        "model_type": "qwen3_vl",
        "text_config": {
            "intermediate_size": 12288,
            "num_hidden_layers": 36,
            "num_key_value_heads": 8,
        },
        "vision_config": {"out_hidden_size": 4096},
        "image_token_id": 4,
    },
    "tiny": {
        "model_type": "qwen3",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 512,
        "head_dim": 16,
    },
}
