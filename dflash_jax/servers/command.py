"""How vLLM is started to hand out a target's layers.

No reply says which layers those are, so the command puts them in a second name of the model.
"""

import json
import re
import shlex
from collections.abc import Iterable

from dflash_jax.config.schema import TargetConfig

_FOLDER = "/dev/shm/dflash_features"


def layer_ids(taps: Iterable[int], depth: int) -> list[int]:
    """vLLM counts from the embedding. The last layer shows whether a server has our target."""
    return sorted({min(tap + 1, depth) for tap in taps} | {depth})


def stated_layers(name: str) -> list[int] | None:
    found = re.fullmatch(r".*@layers-(\d{1,4}(?:-\d{1,4})*)", name, re.ASCII)
    return sorted(map(int, found[1].split("-"))) if found else None


def serve_command(asked: TargetConfig, layers: list[int], gpus: int = 1) -> str:
    """`gpus` hold one copy of the target."""
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": _FOLDER},
    }
    name = f"{asked.model}@layers-{'-'.join(map(str, layers))}"
    words = [
        *("vllm", "serve", asked.model, "--served-model-name", asked.model, name),
        *("--speculative-config", json.dumps(speculation)),
        *("--kv-transfer-config", json.dumps(transfer)),
        "--no-enable-prefix-caching",  # some releases hand out too few rows after a hit
        *("--max-model-len", "auto"),  # the longest that fits
        *["--tensor-parallel-size", str(gpus)] * (gpus > 1),
        *["--enable-scale-out"] * bool(asked.vision),  # the route that takes tokens with images
        *["--trust-remote-code"] * asked.trust_remote_code,
    ]
    return shlex.join(words)
