"""Time one layer's attention, forward and backward, and compare it with the dense reference.

    python scripts/benchmark_attention.py qwen3-8b-32k [--attention triton]

TFLOP/s count 3.5 times the forward pass's products on visible entries only.
"""

import argparse
import json
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from workloads import WORKLOADS

from dflash_jax import BlockLayout
from dflash_jax.kernels.attention.reference import dense_attention
from dflash_jax.kernels.backends import Chip, choose_kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--attention", choices=["auto", "hopper", "triton", "xla"], default="auto")
    args = parser.parse_args()
    w, device = WORKLOADS[args.workload], jax.devices()[0]
    kernels, _ = choose_kernels(args.attention, Chip.of(device), w.head_dim, jnp.bfloat16)

    anchors = np.sort(np.random.default_rng(0).choice(w.tokens, w.anchors, replace=False))
    ranges = BlockLayout(anchors, w.block, [w.tokens], w.windows[0])._ranges()
    queries, keys = w.anchors * w.block, iter(jax.random.split(jax.random.key(0), 6))

    def normal(rows: int, heads: int) -> jax.Array:
        return jax.random.normal(next(keys), (rows, heads, w.head_dim), jnp.bfloat16)

    q, d_out = normal(queries, w.heads), normal(queries, w.heads)
    k, v = ((normal(w.tokens, w.kv_heads), normal(queries, w.kv_heads)) for _ in range(2))

    def both_ways(function: Any, d_out: jax.Array, *inputs: Any) -> Any:
        out, pull = jax.vjp(function, *inputs)
        return out, pull(d_out)

    run = jax.jit(lambda r, *x: both_ways(lambda *qkv: kernels.attention(*qkv, r), *x))
    times = []
    for _ in range(24):
        began = time.perf_counter()
        ours = jax.block_until_ready(run(ranges, d_out, q, k, v))
        times.append(time.perf_counter() - began)
    seconds = statistics.median(times[4:])

    # The reference, in float32, on the first key/value head and its query heads.
    def first_group(x: jax.Array) -> jax.Array:
        return x[:, : x.shape[1] // w.kv_heads].astype(jnp.float32)

    dense = jax.jit(lambda r, *x: both_ways(lambda *qkv: dense_attention(*qkv, r), *x))
    reference = dense(ranges, *jax.tree.map(first_group, (d_out, q, k, v)))
    errors = jax.tree.map(
        lambda a, b: float(jnp.linalg.norm(first_group(a) - b) / jnp.linalg.norm(b)),
        ours,
        reference,
    )
    visible = int(np.asarray(ranges.stop - ranges.start).sum(dtype=np.int64))
    result = {
        "workload": args.workload,
        "device": device.device_kind,
        "attention": kernels.name,
        "ms": round(1e3 * seconds, 2),
        "tflops": round(3.5 * 4 * visible * w.heads * w.head_dim / seconds / 1e12, 1),
        "worst_relative_error": round(float(np.max(jax.tree.leaves(errors))), 4),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
