"""List the collectives of the compiled step and their bytes, on virtual CPU devices.

    python scripts/collectives.py qwen3-8b 8

Nothing is allocated or run. XLA's CPU compiler widens bf16 collectives to float32, so the bytes of
the program as it is handed to the compiler are given too.
"""

import argparse
import collections
import dataclasses
import json
import math
import re

import jax
from benchmark import plan_for
from workloads import WORKLOADS

from dflash_jax.training import sharding
from dflash_jax.training.step import abstract_inputs, jit_step


def tally(hlo: str, devices: int) -> dict[str, dict[str, int]]:
    """Count and bytes by kind. The bytes are those of the whole array, not of a shard."""
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    kinds = "all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute"
    for result, kind in re.findall(rf"= (\S+|\(.*?\)) ({kinds})\(", hlo):
        totals[kind]["count"] += 1
        for bits, shape in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", result):
            size = math.prod(map(int, filter(None, shape.split(",")))) * int(bits) // 8
            totals[kind]["bytes"] += size * (devices if kind == "reduce-scatter" else 1)
    return {kind: dict(total) for kind, total in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("devices", type=int)
    parser.add_argument("--packs-per-device", type=int, default=1)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)
    plan, mesh = plan_for(WORKLOADS[args.workload], "bf16"), sharding.make_mesh(jax.devices())
    plan = dataclasses.replace(plan, packs=args.devices * args.packs_per_device)
    lowered = jit_step(plan, mesh).lower(*abstract_inputs(plan, mesh, plan.dtype))
    programs = {"lowered": lowered.as_text("hlo"), "compiled": lowered.compile().as_text() or ""}
    print(json.dumps({stage: tally(hlo, args.devices) for stage, hlo in programs.items()}))


if __name__ == "__main__":
    main()
