"""What a run would need on each split of a host's GPUs, from configs and a sample of the data."""

import tempfile
from pathlib import Path

import numpy as np

from dflash_jax.config.keys import build, settings_of
from dflash_jax.data.survey import survey
from dflash_jax.kernels.backends import Chip
from dflash_jax.planning.arithmetic import pack_flops, weight_count
from dflash_jax.planning.cards import CARDS
from dflash_jax.planning.memory import TargetSize
from dflash_jax.planning.placement import split_gpus
from dflash_jax.planning.splits import Estimate, Plan, Split, estimate
from dflash_jax.run.architecture import drafter_settings, find_origin
from dflash_jax.run.devices import replica_size
from dflash_jax.run.isolation import library_defaults
from dflash_jax.run.request import RunRequest
from dflash_jax.run.resolve import Hardware, outline_step, resolve
from dflash_jax.target.handoff import gpu_count
from dflash_jax.target.info import read_target
from dflash_jax.target.size import count_weights


@library_defaults()
def forecast(request: RunRequest, gpus: int | None, card_name: str) -> Plan:
    # No estimate depends on the back end, and this machine's jax need not be the run's.
    config = build(settings_of(request.config) | {"train.attention": "xla"})
    card = CARDS[card_name]
    chip = Chip(card_name, card.capability)
    named = [*(config.target.gpus or ()), *(config.train.gpus or ())]
    gpus = gpus or max(gpu_count(), max(named, default=0) + 1)

    info = read_target(config.target.model, config.target.trust_remote_code)
    per_replica = replica_size(config.target, info, card.memory)
    for_target, for_drafter = split_gpus(gpus, config.target.gpus, config.train.gpus, per_replica)
    shared = bool(set(for_target) & set(for_drafter))
    chosen = Split(len(for_target), len(for_drafter), shared, per_replica)
    splits = [Split(n, gpus - n, False, per_replica) for n in range(1, gpus)]
    splits.append(Split(gpus, gpus, True, per_replica))

    existing = find_origin(config.drafter, request.folder, info).spec
    outline, _ = outline_step(config, info, Hardware(chip, 1, on_gpu=True), existing)
    weights, multiplied = count_weights(info, max(outline.taps) + 1)
    target = TargetSize(weights, multiplied, 4 if config.target.dtype == "fp32" else 2)
    encoder = info.encoder(config.data, info.lengths(config.data).max_length)
    with tempfile.TemporaryDirectory() as scratch:
        data = survey(request.data, config.data, encoder, outline.tokens, Path(scratch))
        runs = {
            devices: resolve(
                config, info, Hardware(chip, devices, on_gpu=True), existing, data.counts
            )
            for devices in range(1, gpus + 1)
        }
    plan = runs[chosen.drafter_gpus].plan
    # The step computes every anchor's block, padding included.
    positions = np.resize(data.positions, plan.anchors + len(data.positions))
    flops = pack_flops(plan, plan.tokens, positions)

    def on(split: Split) -> Estimate:
        run = runs[split.drafter_gpus]
        return estimate(
            split,
            card,
            target,
            run.plan,
            steps=run.steps,
            packs_per_step=run.packs_per_step,
            pack_flops=flops,
        )

    estimates = [on(split) for split in splits]
    fitting = [found for found in estimates if found["fits"]]
    return Plan(
        card=card_name,
        gpus=gpus,
        tokens=data.tokens,
        drafter=drafter_settings(plan.spec) | {"weights": weight_count(plan)},
        run=on(chosen),
        splits=estimates,
        best=max(fitting, key=lambda found: found["tokens_per_s"], default=None),
    )
