"""Run several replicas of a random target on one GPU, fed by one thread as in training.

    python scripts/benchmark_replicas.py qwen3-1.7b [--replicas 5]

Prints what each replica compiled, then the host's and the GPU's time for a pack. With a GPU for
each, the host keeps ahead of as many replicas as the second is a multiple of the first.
"""

import argparse
import json
import statistics
import time
from typing import Any

import jax
import torch
from benchmark_generate import random_target
from benchmark_hybrid import SIZE, chat_like_packs
from torch._dynamo.utils import counters
from workloads import TARGETS

from dflash_jax.drafter.spec import default_taps
from dflash_jax.run.isolation import library_defaults
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.features import Extractor
from dflash_jax.target.handoff import Stack

TOKENS = 512  # which every shape has; a dense model takes as long for any


def start_replica(shape: str) -> Extractor:
    torch.manual_seed(0)
    target = random_target(shape)
    began, before = time.perf_counter(), counters["stats"]["unique_graphs"]
    replica = choose_extractor(target, default_taps(target.info.depth, 5), SIZE, None)
    compiled, seconds = counters["stats"]["unique_graphs"] - before, time.perf_counter() - began
    found = {"way": replica.description, "compiled": compiled, "ready_s": round(seconds, 1)}
    print(json.dumps(found), flush=True)
    return replica


def measure(replicas: list[Extractor]) -> dict[str, Any]:
    """Each round gives all a pack, and hands the features to JAX. Streams stand for the GPUs."""
    device, packs = jax.devices()[0], chat_like_packs(12, TOKENS)
    streams, like = [torch.cuda.Stream() for _ in replicas], replicas[0].features(packs[0])
    host, total, apart = [], [], 0.0
    for pack in packs:
        torch.cuda.synchronize()
        began, features = time.perf_counter(), []
        for replica, stream in zip(replicas, streams, strict=True):
            with torch.cuda.stream(stream):
                stack = Stack((1, *like.shape), like.dtype, device)
                features.append(stack.fill([replica.features(pack)]))
        host.append(time.perf_counter() - began)
        torch.cuda.synchronize()
        total.append(time.perf_counter() - began)
        apart = max(apart, *(float(abs(own - features[0]).max()) for own in features))
    host_ms, gpu_ms = (1e3 * statistics.median(t[2:]) / len(replicas) for t in (host, total))
    times = {"host_ms": round(host_ms, 2), "gpu_ms": round(gpu_ms, 2)}
    return times | {"keeps_ahead_of": int(gpu_ms / host_ms), "largest_difference": apart}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=TARGETS)
    parser.add_argument("--replicas", type=int, default=5)
    args = parser.parse_args()
    with library_defaults():
        replicas = [start_replica(args.shape) for _ in range(args.replicas)]
        print(json.dumps(measure(replicas)))


if __name__ == "__main__":
    main()
