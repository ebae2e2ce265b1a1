"""The split of a host's GPUs that a run takes. `train` and `plan` both ask here."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from dflash_jax.config.keys import build, settings_of
from dflash_jax.config.schema import Config, TargetConfig
from dflash_jax.data.survey import assumed_survey
from dflash_jax.kernels.backends import Chip
from dflash_jax.planning import job
from dflash_jax.planning.arithmetic import pack_flops
from dflash_jax.planning.cards import Card
from dflash_jax.planning.memory import TargetSize, jax_share
from dflash_jax.planning.placement import gpus_per_replica, split_gpus
from dflash_jax.planning.splits import Estimate, Split, all_splits, estimate
from dflash_jax.run.resolve import Hardware, ResolvedRun, resolve
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.size import count_layer_weights, count_weights
from dflash_jax.training.plan import StepPlan

_ASSUMED_TOKENS = 10**8  # JAX must know its GPUs before the data is read


@dataclasses.dataclass(frozen=True)
class Splitter:
    config: Config
    info: TargetInfo
    card: tuple[str, Card]
    hosts: int

    def choose(self, found: int) -> tuple[list[int], list[int]]:
        """The target's GPUs and the drafter's: those named, or else the fastest split that fits."""
        named = self.config.target.gpus, self.config.train.gpus
        size = replica_size(self.config.target, self.info, self.card[1].memory)
        if found == 1 or any(named):
            return split_gpus(found, *named, size)
        splits = all_splits(found, size, self.hosts)
        runs = [self._assumed_run(split.drafter_gpus) for split in splits]
        target = target_size(self.config.target, self.info, runs[0][0].plan)
        best = fastest(
            step_estimate(run, split, self.card[1], target, positions, run.steps)
            for split, (run, positions) in zip(splits, runs, strict=True)
        )
        if not best:
            return split_gpus(found, None, None, size)
        return list(range(best["target_gpus"])), list(range(found - best["drafter_gpus"], found))

    def jax_share(self, replicas: int, drafter_gpus: int, memory: float) -> float:
        """Of a GPU that the drafter has to itself."""
        run, _ = self._assumed_run(drafter_gpus)
        return jax_share(run.plan, drafter_gpus * self.hosts, replicas, memory)

    def _assumed_run(self, drafter_gpus: int) -> tuple[ResolvedRun, np.ndarray]:
        """And the positions of its anchors."""
        # No estimate depends on the back end.
        config = build(settings_of(self.config) | {"train.attention": "xla"})
        lengths = self.info.lengths(config.data)
        chat = min(job.PROMPT_TOKENS + job.ANSWER_TOKENS, lengths.max_length)
        vocabulary = self.info.config.vocab_size
        data = assumed_survey(_ASSUMED_TOKENS, chat, config.data, lengths.pack_tokens, vocabulary)
        hardware = hardware_of(self.card, drafter_gpus * self.hosts)
        return resolve(config, self.info, hardware, None, data.counts), data.positions


def hardware_of(card: tuple[str, Card], devices: int) -> Hardware:
    name, figures = card
    return Hardware(Chip(name, figures.capability), devices, on_gpu=True)


def step_estimate(
    run: ResolvedRun,
    split: Split,
    card: Card,
    target: TargetSize,
    positions: np.ndarray,
    steps: int,
) -> Estimate:
    plan = run.plan
    # The step computes every anchor's block, padding included.
    flops = pack_flops(plan, plan.tokens, np.resize(positions, plan.anchors + len(positions)))
    return estimate(
        split,
        card,
        target,
        plan,
        steps=steps,
        packs_per_step=run.packs_per_step,
        pack_flops=flops,
        need=run.need(math.inf if run.config.train.is_open_ended else steps, split.hosts),
    )


def fastest(estimates: Iterable[Estimate]) -> Estimate | None:
    fitting = (found for found in estimates if found["fits"])
    return max(fitting, key=lambda found: found["tokens_per_s"], default=None)


def target_size(asked: TargetConfig, info: TargetInfo, plan: StepPlan) -> TargetSize:
    weights, multiplied = count_weights(info, max(plan.taps) + 1)
    narrow = count_layer_weights(info) if info.in_fp8 else 0
    item, has_experts = _item_bytes(asked), bool(info.experts)
    return TargetSize(weights, multiplied, item, has_experts, asked.compile, narrow)


def replica_size(asked: TargetConfig, info: TargetInfo, gpu_bytes: float) -> int:
    """The GPUs that one copy of the target takes."""
    return asked.gpus_per_replica or gpus_per_replica(weight_bytes(asked, info), gpu_bytes)


def weight_bytes(asked: TargetConfig, info: TargetInfo) -> int:
    """As they are loaded, before any is cast to fp8."""
    narrow = count_layer_weights(info) if info.stays_in_fp8 else 0
    return count_weights(info, info.depth)[0] * _item_bytes(asked) - narrow


def _item_bytes(asked: TargetConfig) -> int:
    return 4 if asked.dtype == "fp32" else 2
