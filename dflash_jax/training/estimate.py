"""Memory and time of a run, from shapes alone. docs/scaling.md compares them with measurements."""

import dataclasses
import math

from dflash_jax.drafter.weights import weight_shapes
from dflash_jax.kernels.distillation import TABLE_LOGITS
from dflash_jax.kernels.vocabulary import CHUNK_LOGITS
from dflash_jax.training.flops import optimizer_flops
from dflash_jax.training.hardware import Card
from dflash_jax.training.plan import StepPlan

# Shares of a card's peak, as measured on an H100: the drafter apart from its optimizer, and a
# compiled dense target.
_DRAFTER_SHARE = {"bf16": 0.63, "fp8": 0.48, "fp32": 0.05}  # fp32 is a guess
_TARGET_SHARE = 0.56
_MUON_SHARE = 0.64
_OPTIMIZER_BYTES = 28  # moved per weight
_LINK_SHARE = 0.75  # of a link's rate, assumed for collectives


@dataclasses.dataclass(frozen=True)
class TargetSize:
    weights: int
    multiplied: int  # weights that each token meets, up to the last tap
    item_bytes: int


def weight_count(plan: StepPlan) -> int:
    return sum(map(math.prod, weight_shapes(plan.spec).values()))


def drafter_bytes(plan: StepPlan, devices: int) -> dict[str, float]:
    """What each drafter device holds at the step's peak."""
    spec, weights = plan.spec, weight_count(plan)
    item, each = (4 if plan.precision == "fp32" else 2), -(-plan.packs // devices)
    rows, hidden = plan.anchors * spec.block_size, spec.hidden_size
    q_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    layer = rows * (4 * hidden + 3 * q_width + 3 * spec.intermediate_size)
    layer += (rows + plan.tokens) * 3 * kv_width
    layers = len(spec.windows)
    kept = layer + 2 * layers * rows * hidden if plan.remat else layers * layer
    logits = 2 * min(CHUNK_LOGITS, rows * spec.vocab_size)
    if plan.objective.distils(spec):  # float32 logits, and the teacher's
        logits = 2 * logits + 2 * min(plan.tokens * spec.vocab_size, TABLE_LOGITS)
    # Gradients take the place of activations as the backward pass frees them.
    working = item * max(kept + logits + 3 * plan.tokens * hidden, weights)
    return {
        "weights": item * weights,
        "masters and moments": (8 if plan.optimizer.name == "muon" else 12) * weights / devices,
        "embedding and head": 2 * item * spec.vocab_size * hidden,
        "features": item * each * plan.tokens * plan.feature_width,
        "activations": working,
        "float32 gradients": 4 * weights if each > 1 or devices > 1 else 0,
    }


def target_bytes(plan: StepPlan, target: TargetSize) -> float:
    """One replica: its weights, its features twice, and one layer's activations."""
    per_token = 2 * plan.feature_width + 16 * plan.spec.hidden_size
    return target.item_bytes * (target.weights + plan.tokens * per_token)


def drafter_seconds(plan: StepPlan, pack_flops: float, card: Card, devices: int) -> float:
    """One step on one host. Collectives are counted as if nothing overlapped them."""
    weights = weight_count(plan)
    rate = card.flops * _DRAFTER_SHARE[plan.precision] * (2 if plan.precision == "fp8" else 1)
    compute = -(-plan.packs // devices) * pack_flops * (4 / 3 if plan.remat else 1) / rate
    optimizer = _OPTIMIZER_BYTES * weights / devices / (0.9 * card.bandwidth)
    optimizer += optimizer_flops(plan) / devices / (card.flops * _MUON_SHARE)
    traded = 4 / devices if plan.optimizer.name == "muon" else 0  # bytes a weight, both ways
    collectives = (6 + traded) * weights * (devices - 1) / devices / (_LINK_SHARE * card.link)
    return compute + optimizer + collectives


def target_seconds(plan: StepPlan, target: TargetSize, card: Card) -> float:
    """One pack on one replica."""
    share = _TARGET_SHARE if target.item_bytes == 2 else _DRAFTER_SHARE["fp32"]
    return 2 * target.multiplied * plan.tokens / (card.flops * share)
