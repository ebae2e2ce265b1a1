"""How long a step takes, from an H100's measured efficiency and a card's data sheet."""

from dflash_jax.planning.arithmetic import optimizer_flops, weight_count
from dflash_jax.planning.cards import Card
from dflash_jax.planning.memory import TargetSize
from dflash_jax.training.plan import StepPlan

# Shares of a card's peak, as measured on an H100: the drafter apart from its optimizer, and a
# compiled dense target.
_DRAFTER_SHARE = {"bf16": 0.63, "fp8": 0.48, "fp32": 0.05}  # fp32 is a guess
_TARGET_SHARE = 0.56
_MUON_SHARE = 0.64
_OPTIMIZER_BYTES = 28  # moved per weight
_LINK_SHARE = 0.75  # of a link's rate, assumed for collectives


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
