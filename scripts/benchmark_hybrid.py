"""Time a Gated DeltaNet hybrid at Qwen3.6-27B's shape (random weights, 54 GB) on chat-like lengths.

    python scripts/benchmark_hybrid.py [bucketed] [packed] [graphed]

Prints one JSON line for each way of running it. `graphed` is what training picks on one GPU, and
`bucketed` is the model's own code. Utilisation counts the products with weights up to the last
tap, over the card's data-sheet peak. With `fla-core` installed, its kernels run the recurrence.
"""

import argparse
import json
import time
from typing import Any

import numpy as np
import torch
import transformers
from workloads import TARGETS

from dflash_jax.data.packs import Pack, fill_packs, make_pack
from dflash_jax.planning.cards import peak_flops
from dflash_jax.target.features import Bucketed, Graphed, Packed
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.isolation import torch_defaults
from dflash_jax.target.load import Target

SIZE, TAPS = 4096, (1, 16, 31, 46, 61)
WAYS = {
    "bucketed": lambda target: Bucketed(target, TAPS),
    "packed": lambda target: Packed(target, TAPS),
    "graphed": lambda target: Graphed(target, TAPS, SIZE, [None]),
}
SHAPE = TARGETS["qwen3.6-27b"]


def random_target(device: str = "cuda") -> Target:
    config = transformers.AutoConfig.for_model(**SHAPE)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return Target(model, TargetInfo("random", False, config, None, frozenset(), None, {}))


def chat_like_packs(count: int, vocabulary: int) -> list[Pack]:
    """Log-normal lengths with a median of 600 tokens, cut at 3,072."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(6.4, 0.9, 500).clip(20, 3072).astype(int).tolist()
    documents = [(random.integers(vocabulary, size=n), np.ones(n, bool)) for n in lengths]
    return [
        make_pack((documents[i] for i in group), SIZE)
        for group in fill_packs(lengths, SIZE)[:count]
    ]


def seconds_for(extractor: Any, packs: list[Pack]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for pack in packs:
        extractor(pack.tokens, pack.positions)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(target: Target, way: str, packs: list[Pack], own: torch.Tensor) -> dict[str, Any]:
    """`own` is what the model's own code makes of the first pack."""
    began, extractor = time.perf_counter(), WAYS[way](target)
    features = extractor(packs[0].tokens, packs[0].positions).float()
    errors = ((features - own).norm(dim=-1) / own.norm(dim=-1))[: packs[0].used]
    ready, seconds = time.perf_counter() - began, seconds_for(extractor, packs)
    rate = sum(pack.used for pack in packs) / seconds
    weights = sum(weight.numel() for weight in target.layers[: TAPS[-1] + 1].parameters())
    peak = peak_flops(torch.cuda.get_device_name(), "bf16")
    return {
        "way": extractor.description,
        "ms_a_pack": round(1e3 * seconds / len(packs), 1),
        "tokens_per_s": round(rate),
        "utilisation": peak and round(2 * weights * rate / peak, 3),
        "median_error": round(errors.median().item(), 4),
        "ready_s": round(ready, 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }


@torch_defaults()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", help=f"of {', '.join(WAYS)}; default: all")
    ways = parser.parse_args().ways or WAYS
    target, packs = random_target(), chat_like_packs(6, SHAPE["vocab_size"])
    own = Bucketed(target, TAPS)(packs[0].tokens, packs[0].positions).float()
    for way in ways:
        print(json.dumps(measure(target, way, packs, own)), flush=True)


if __name__ == "__main__":
    main()
