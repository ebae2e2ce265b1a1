"""A drafter's `config.json`, as vLLM, SGLang and dflash read it.

Engines fail silently on a key that they miss, so whatever they disagree on is written both ways.
"""

import math
from typing import Any

from dflash_jax.drafter.spec import DrafterSpec, default_taps
from dflash_jax.errors import UserError

_ARCHITECTURE = "DFlashDraftModel"


def config_of(spec: DrafterSpec, dtype: str) -> dict[str, Any]:
    window = next(filter(None, spec.windows), None)
    dflash: dict[str, Any] = {
        "block_size": spec.block_size,
        "mask_token_id": spec.mask_token_id,
        "target_layer_ids": list(spec.target_layers),
    }
    if spec.embedding_scale != 1:
        dflash["input_embedding_scale"] = spec.embedding_scale
    config = {
        "architectures": [_ARCHITECTURE],
        "model_type": "qwen3",
        "dtype": dtype,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": len(spec.windows),
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": spec.norm_eps,
        "vocab_size": spec.vocab_size,
        "tie_word_embeddings": False,
        "max_position_embeddings": spec.max_positions,
        "rope_theta": spec.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_theta},
        "layer_types": ["sliding_attention" if w else "full_attention" for w in spec.windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "block_size": spec.block_size,
        "num_target_layers": spec.target_depth,
        "dflash_config": dflash,
    }
    return config if spec.causal is None else config | {"is_causal": spec.causal}


class _Reader:
    def __init__(self, config: dict[str, Any], source: str) -> None:
        self._source = source
        self.values = dict(config)
        for section in ("rope_scaling", "rope_parameters", "dflash_config"):
            nested = config.get(section) or {}
            if not isinstance(nested, dict):
                raise self.error(f"{section} must be an object")
            self.values |= nested

    def error(self, problem: str) -> UserError:
        return UserError(f"{self._source}: {problem}.")

    def number(self, key: str, kind: type = int, default: Any = None, least: float = 1) -> Any:
        value = self.values.get(key)
        value = default if value is None else value
        if value is None:
            raise self.error(f"{key} is missing")
        if type(value) not in (int, kind) or not least <= value < 2**40:
            raise self.error(f"{key} must be a number of at least {least}, not {value!r}")
        return kind(value)

    def only(self, key: str, *supported: Any) -> None:
        if self.values.get(key) not in (None, *supported):
            raise self.error(f"{key}={self.values[key]!r} is not supported, only {supported[0]!r}")


def spec_of(config: dict[str, Any], source: str) -> DrafterSpec:
    read = _Reader(config, source)
    read.only("architectures", [_ARCHITECTURE])
    read.only("hidden_act", "silu")
    read.only("attention_bias", False)
    read.only("rope_type", "default")
    read.only("type", "default")
    read.only("partial_rotary_factor", 1)
    read.only("is_causal", True, False)

    layers, depth = read.number("num_hidden_layers"), read.number("num_target_layers")
    if layers > 1024:
        raise read.error(f"num_hidden_layers={layers} is past the limit of 1024")
    kinds = config.get("layer_types") or ["full_attention"] * layers
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise read.error(f"layer_types must list {layers} of {' or '.join(known)}")
    taps = read.values.get("target_layer_ids") or list(default_taps(depth, layers))
    if not isinstance(taps, list) or any(type(tap) is not int for tap in taps):
        raise read.error("target_layer_ids must be a list of whole numbers")
    hidden, heads = read.number("hidden_size"), read.number("num_attention_heads")
    tiny = math.ulp(0)
    fields = {
        "hidden_size": hidden,
        "intermediate_size": read.number("intermediate_size"),
        "heads": heads,
        "kv_heads": read.number("num_key_value_heads", default=heads),
        "head_dim": read.number("head_dim", default=128),  # Qwen3's default, not hidden / heads
        "windows": tuple(read.number("sliding_window") if k == known[1] else None for k in kinds),
        "block_size": read.number("block_size", least=2),
        "target_layers": tuple(taps),
        "target_depth": depth,
        "vocab_size": read.number("vocab_size"),
        "mask_token_id": read.number("mask_token_id", least=0),
        "rope_theta": read.number("rope_theta", float, least=tiny),
        "max_positions": read.number("max_position_embeddings", default=32768),
        "norm_eps": read.number("rms_norm_eps", float, 1e-6, least=tiny),
        "causal": read.values.get("is_causal"),
        "embedding_scale": read.number("input_embedding_scale", float, 1.0, least=tiny),
    }
    try:
        return DrafterSpec(**fields)
    except UserError as error:
        raise read.error(str(error).rstrip(".")) from None
