"""The whole job around the steps: its time, disk and cost. Rates are from an H100 machine."""

import dataclasses
from typing import TypedDict

import numpy as np

from dflash_jax.planning.arithmetic import pack_flops, weight_count
from dflash_jax.planning.decoding import Decoding
from dflash_jax.planning.gpus import GIB, GpuSpec
from dflash_jax.planning.timing import drafter_rate
from dflash_jax.training.plan import StepPlan

_IMPORTING, _EXITING = 19.0, 6.0  # seconds
# The drafter compiles while the target is loaded, checked and compiled, and answers prompts.
_COMPILING_DRAFTER, _CHECKING, _COMPILING_TARGET = 21.0, 15.0, 13.0
_LOADING, _SAVING, _COPYING = 1e9, 6e8, 1e9  # bytes a second: from disk, to disk, to the host
TOKENIZING = 5e5  # tokens a second
PROMPT_TOKENS, ANSWER_TOKENS = 128, 544  # of a chat that is yet to be written
_CONTEXT = 470  # of such a chat, averaged over its decoding steps
_MOST_WRITTEN = 60e3  # tokens a second, beyond which the host cannot keep up
_SAVING_SHARE, _EVALUATING_SHARE = 0.02, 0.1  # of a time limit; of the time to train in
EVALUATIONS = 10  # the most of a run by the clock, beside the first
DRILL_STEPS, DRILL_USES = 850, 3  # that they usually take; of a batch, with other anchors
REFRESH_EVERY = 6  # steps of a drilled drafter, of which the last has one more on drills before it
PARTS = "start", "answers", "features", "training", "evaluation", "saving"


class WholeJob(TypedDict):
    parts_seconds: dict[str, int]  # features that are not kept are part of training
    seconds: int
    gpu_hours: float
    cost: float | None
    written_tokens: int
    written_tokens_per_s: int
    epochs: float
    disk_gib: float
    disk_parts_gib: dict[str, float]


def written_per_second(target: Decoding, gpu: GpuSpec, gpus: int, item: int, in_fp8: bool) -> float:
    """Tokens of chats, with their prompts, that a replica on so many GPUs writes."""
    room = max(0.97 * (gpus * gpu.memory - target.weight_bytes(item)) - 4 * GIB, 0)
    cached = 1 if in_fp8 else item
    held = target.cache_bytes(cached, PROMPT_TOKENS + ANSWER_TOKENS) + 4 * target.state
    rows = int(np.clip(room / max(held, 1), 1, 2048 if gpu.capability else 32))
    reading, multiplying = 0.77 * gpu.bandwidth, (1.0 if in_fp8 else 0.68) * gpu.flops
    products = max(target.weight_bytes(item, rows) / reading, target.flops(rows) / multiplying)
    caches = rows * (target.cache_bytes(cached, _CONTEXT) + 8 * target.state) / reading
    small_kernels = target.layers * (40e-6 + rows * target.width * 70 / reading)
    chat = ANSWER_TOKENS * (products + caches + small_kernels) / rows
    chat += 1.5 * target.flops(PROMPT_TOKENS) / multiplying
    return min((PROMPT_TOKENS + ANSWER_TOKENS) / chat, _MOST_WRITTEN)


def loading_seconds(target_bytes: float) -> float:
    """The time from the command's start until the target is loaded."""
    return _IMPORTING + target_bytes / _LOADING


def start_seconds(target_bytes: float, tokens: float, compiles_target: bool) -> float:
    for_target = loading_seconds(target_bytes) + _CHECKING + _COMPILING_TARGET * compiles_target
    return tokens / TOKENIZING + max(for_target, _IMPORTING + _COMPILING_DRAFTER)


def evaluation_seconds(plan: StepPlan, gpu: GpuSpec, tokens: float, count: int) -> float:
    """`count` evaluations on so many tokens of answers, and the one for each size of block."""
    whole = dataclasses.replace(plan.objective, vocabulary=plan.spec.vocabulary, sampled=False)
    forward = pack_flops(dataclasses.replace(plan, anchors=1, objective=whole), 1, np.ones(1)) / 2.6
    rate = drafter_rate(dataclasses.replace(plan, precision="bf16"), gpu)
    exporting = 2 * weight_count(plan) / _COPYING * bool(tokens)
    passes = count + block_size_passes(plan)
    return passes * tokens * forward / rate + (count - 1) * exporting


def block_size_passes(plan: StepPlan) -> int:
    """The most that measuring τ for each number of tokens costs, in evaluations.

    A weak drafter needs nearly all of it, since a round then starts at almost every token.
    """
    return plan.spec.drafted if plan.spec.looks_ahead else 1


def checkpoint_bytes(plan: StepPlan) -> int:
    return (8 if plan.optimizer.name == "muon" else 12) * weight_count(plan)


def pause_seconds(plan: StepPlan) -> float:
    """The time for which a checkpoint holds up training."""
    return checkpoint_bytes(plan) / _COPYING


def evaluations_within(each: float, seconds: float) -> int:
    """The number of evaluations in a run by the clock. Long prompts make `each` take long."""
    return next((n for n in (EVALUATIONS, 5) if n * each <= _EVALUATING_SHARE * seconds), 2)


def checkpoints_within(plan: StepPlan, seconds: float) -> int:
    """The number of checkpoints in a run by the clock."""
    affordable = _SAVING_SHARE * seconds / pause_seconds(plan)
    return next(n for n in (10, 5, 2, 1) if n <= affordable or n == 1)


def closing_seconds(plan: StepPlan) -> float:
    """The time to write the last checkpoint, export and report, and to exit."""
    return _EXITING + (checkpoint_bytes(plan) + 2 * weight_count(plan)) / _SAVING


def disk_bytes(
    plan: StepPlan, tokens: float, checkpoints: int, writes: bool, feature_item: int
) -> dict[str, float]:
    """`feature_item` is the bytes of a cached feature, or 0 without a cache."""
    return {
        "chats": 4.5 * tokens * writes,
        "tokens": 5 * tokens,
        "features": tokens * plan.feature_width * feature_item,
        "checkpoints": checkpoints * checkpoint_bytes(plan),
        "export": 2 * weight_count(plan),
    }
