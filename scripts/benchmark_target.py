"""Time the target alone on 4,096-token packs: on the GPU, and on the host that launches it.

    python scripts/benchmark_target.py MODEL

MODEL may be the folder that `benchmark_command.py` writes.
"""

import argparse
import json
import statistics
import time

import numpy as np
import torch

from dflash_jax.drafter.spec import default_taps
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.info import read_target
from dflash_jax.target.isolation import torch_defaults
from dflash_jax.target.load import Target

SIZE = 4096


@torch_defaults()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--fp8", action="store_true", help="as target.precision=fp8")
    args = parser.parse_args()
    target = Target.load(read_target(args.model, False), [0], "bf16")
    if args.fp8:
        target.use_fp8()
    extractor = choose_extractor(target, default_taps(target.info.depth, 5), SIZE, None)
    tokens = np.random.default_rng(0).integers(len(target.info.tokenizer), size=SIZE)
    for length in (SIZE, 500, 16):
        host, total = [], []
        for _ in range(12):
            began = time.perf_counter()
            extractor(tokens, np.arange(SIZE) % length).clone()
            host.append(time.perf_counter() - began)
            torch.cuda.synchronize()
            total.append(time.perf_counter() - began)
        times = {"host_ms": host, "total_ms": total}
        medians = {name: round(1e3 * statistics.median(t[2:]), 2) for name, t in times.items()}
        print(json.dumps({"mode": extractor.description, "document_tokens": length, **medians}))


if __name__ == "__main__":
    main()
