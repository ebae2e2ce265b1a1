"""`dflash-jax plan`: what a run would need, from configs and a sample of the data."""

import dataclasses
import datetime
import math
from typing import Any

import numpy as np

from dflash_jax.config import Config
from dflash_jax.data.prepare import sample_documents
from dflash_jax.data.sources import find_data
from dflash_jax.errors import UserError, did_you_mean
from dflash_jax.target.handoff import gpu_memories
from dflash_jax.target.info import read_target
from dflash_jax.target.size import count_weights
from dflash_jax.training import derive, estimate, recipe
from dflash_jax.training.corpus import encoder_for, lengths_for
from dflash_jax.training.devices import gpus_per_replica, split_gpus
from dflash_jax.training.flops import pack_flops
from dflash_jax.training.hardware import CARDS, Card
from dflash_jax.training.plan import StepPlan
from dflash_jax.training.setup import drafter_for

_GIB = 2**30
_QUEUED = 2  # steps' worth of features that wait beside the one in use


@dataclasses.dataclass(frozen=True)
class _Job:
    config: Config
    plan: StepPlan
    target: estimate.TargetSize
    card: Card
    packs_per_epoch: int
    pack_flops: float

    def on(self, target_gpus: int, drafter_gpus: int, shared: bool) -> dict[str, Any]:
        packs = self.config.train.packs_per_step or recipe.default_packs(self.plan, drafter_gpus)
        plan = dataclasses.replace(self.plan, packs=packs)
        size = self.target.weights * self.target.item_bytes
        group = self.config.target.gpus_per_replica or gpus_per_replica(size, self.card.memory)
        replicas = target_gpus // group

        parts = estimate.drafter_bytes(plan, drafter_gpus)
        step_bytes = sum(parts.values())
        drafter = step_bytes + _QUEUED * parts["features"]
        target = estimate.target_bytes(plan, self.target) / min(group, target_gpus)
        fullest = drafter + target - parts["embedding and head"] if shared else max(drafter, target)
        seconds = (
            estimate.drafter_seconds(plan, self.pack_flops, self.card, drafter_gpus),
            estimate.target_seconds(plan, self.target, self.card) * packs / max(replicas, 1),
        )
        step = sum(seconds) if shared else max(seconds)
        steps = recipe.step_count(self.config.train, self.packs_per_epoch, packs)
        return {
            "target_gpus": target_gpus,
            "drafter_gpus": drafter_gpus,
            "shared": shared,
            "fits": replicas > 0 and fullest < 0.95 * self.card.memory,
            "target_gib": round(target / _GIB, 1),
            "drafter_gib": round(drafter / _GIB, 1),
            "step_gib": round(step_bytes / _GIB, 1),
            "drafter_parts_gib": {name: round(size / _GIB, 1) for name, size in parts.items()},
            "steps": steps,
            "step_ms": round(1e3 * step, 1),
            "tokens_per_s": round(packs * plan.tokens / step),
            "seconds": round(steps * step),
        }


def forecast(config: Config, gpus: int | None, card_name: str) -> dict[str, Any]:
    if card_name not in CARDS:
        raise UserError(f"Unknown --card {card_name!r}. {did_you_mean(card_name, CARDS)}")
    if not (config.target.model and config.data.path):
        raise UserError("A plan needs --target and --data.")
    data = find_data("data.path", config.data.path, config.data.max_rows, config.train.seed)
    info = read_target(config.target.model, config.target.trust_remote_code)
    spec, _ = drafter_for(config.drafter, info)
    tokens, max_length = lengths_for(config.data, info)
    plan = recipe.step_plan(config, info, spec, tokens, config.train.precision or "bf16")
    weights, multiplied = count_weights(info, max(plan.taps) + 1)
    target = estimate.TargetSize(weights, multiplied, 4 if config.target.dtype == "fp32" else 2)

    documents, share = sample_documents(data, encoder_for(info, config.data.thinking, max_length))
    total = sum(len(mask) for _, mask in documents) / share
    positions = np.concatenate([np.flatnonzero(mask) for _, mask in documents])
    # The step computes every anchor's block, padding included.
    flops = pack_flops(plan, tokens, np.resize(positions, plan.anchors + len(positions)))
    job = _Job(config, plan, target, CARDS[card_name], math.ceil(total / tokens), flops)

    named = [*(config.target.gpus or ()), *(config.train.gpus or ())]
    gpus = gpus or max(len(gpu_memories()), max(named, default=0) + 1)
    splits = [job.on(n, gpus - n, False) for n in range(1, gpus)] + [job.on(gpus, gpus, True)]
    for_target, for_drafter = split_gpus(gpus, config.target.gpus, config.train.gpus)
    fitting = [split for split in splits if split["fits"]]
    return {
        "card": card_name,
        "gpus": gpus,
        "tokens": round(total),
        "drafter": derive.drafter_settings(spec) | {"weights": estimate.weight_count(plan)},
        "run": job.on(len(for_target), len(for_drafter), bool({*for_target} & {*for_drafter})),
        "splits": splits,
        "best": max(fitting, key=lambda split: split["tokens_per_s"], default=None),
    }


def describe(result: dict[str, Any]) -> str:
    def line(split: dict[str, Any]) -> str:
        gpus = "{target_gpus} shared" if split["shared"] else "{target_gpus} + {drafter_gpus}"
        columns = "{target_gib:>12} {drafter_gib:>13} {steps:>11,} {tokens_per_s:>11,}"
        time = datetime.timedelta(seconds=split["seconds"]) if split["fits"] else "does not fit"
        marks = [name for name in ("run", "best") if result[name] == split]
        figures = f"{gpus.format_map(split):>17} {columns.format_map(split)}"
        return f"{figures} {time!s:>18}  {', '.join(marks)}"

    parts = result["run"]["drafter_parts_gib"]
    rows = result["splits"] + [result["run"]] * (result["run"] not in result["splits"])
    lines = [
        f"{result['drafter']['weights'] / 1e6:,.0f}M drafter weights, about {result['tokens']:,} "
        f"tokens an epoch, {result['gpus']} x {result['card']}. All figures are estimates.",
        " target + drafter   target GiB   drafter GiB       steps    tokens/s               time",
        *(line(split).rstrip() for split in rows),
        "A drafter GPU of this run holds (GiB): "
        + ", ".join(f"{n} {s}" for n, s in parts.items() if s),
    ]
    if not (best := result["best"]):
        return "\n".join([*lines, "Nothing fits. Lower train.anchors, or set train.remat=true."])
    first = 0 if best["shared"] else best["target_gpus"]
    target, drafter = (
        ",".join(map(str, r)) for r in (range(best["target_gpus"]), range(first, result["gpus"]))
    )
    return "\n".join([*lines, f"Fastest: --target-gpus {target} --drafter-gpus {drafter}"])
