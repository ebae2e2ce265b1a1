"""How long a step takes, from an H100's measured efficiency and a GPU's data sheet."""

import math

from dflash_jax.planning.arithmetic import optimizer_flops, weight_count
from dflash_jax.planning.feature_cache import FeaturePlan
from dflash_jax.planning.gpus import GpuSpec
from dflash_jax.planning.memory import TargetSize
from dflash_jax.training.plan import StepPlan

# Shares of a GPU's peak, as measured on an H100: the drafter apart from its optimizer, and a
# compiled dense target.
_DRAFTER_SHARE = {"bf16": 0.63, "fp8": 0.48, "fp32": 0.05}  # fp32 is a guess
_TARGET_SHARE = 0.56
_FP8_TARGET_SPEED = 1.45  # of that in bf16
_EAGER_SPEED = 0.58  # of a compiled target's, as measured for the hybrid
_MUON_SHARE = 0.64
_CPU_SHARE = 0.6  # of either model, at any width
_OPTIMIZER_BYTES = 28  # moved per weight
_LINK_SHARE = 0.75  # of a link's rate, assumed for collectives
_HANDOVER = 2e9  # bytes a second of features from a server, assumed for its files in memory
_NETWORK = 50e9  # bytes a second between hosts, assumed for each GPU
# Those shares are of a width of 4,096. Narrower models spend more of their time between products.
_WIDE, _HALF_SPEED = 4096, 1400


def _rate(plan: StepPlan, gpu: GpuSpec, share: float) -> float:
    """Operations a second, of a model that gets this share of a GPU's peak when it is wide."""
    if not gpu.capability:
        return _CPU_SHARE * gpu.flops
    narrowness = (1 + _HALF_SPEED / _WIDE) / (1 + _HALF_SPEED / plan.spec.hidden_size)
    return gpu.flops * share * min(1.0, narrowness)


def drafter_rate(plan: StepPlan, gpu: GpuSpec) -> float:
    """The drafter's operations a second."""
    return _rate(plan, gpu, _DRAFTER_SHARE[plan.precision] * (2 if plan.precision == "fp8" else 1))


def drafter_seconds(
    plan: StepPlan, pack_flops: float, gpu: GpuSpec, gpus: int, hosts: int = 1
) -> float:
    """A step's time on so many GPUs of each host. Nothing is taken to overlap the collectives."""
    weights, rate, devices = weight_count(plan), drafter_rate(plan, gpu), gpus * hosts
    link = gpu.link if hosts == 1 else min(gpu.link, gpus * _NETWORK)
    compute = -(-plan.packs // devices) * pack_flops * (4 / 3 if plan.remat else 1) / rate
    optimizer = _OPTIMIZER_BYTES * weights / devices / (0.9 * gpu.bandwidth)
    optimizer += optimizer_flops(plan, devices) / (gpu.flops * _MUON_SHARE)
    # Bytes of a weight through a link. Muon's rows go there and back, half of them in each hop.
    sent = 6 * (devices - 1) + 2 * math.log2(devices) * (plan.optimizer.name == "muon")
    collectives = sent * weights / devices / (_LINK_SHARE * link)
    return compute + optimizer + collectives


def eager_reason(target: TargetSize, gpu: GpuSpec, gpus: int, supply: FeaturePlan) -> str | None:
    """Why a replica on so many GPUs is not compiled into a CUDA graph, if it is not."""
    if target.served_bytes or not supply.computed:
        return None
    if target.compiled is not None:
        return None if target.compiled else "target.compile is false"
    if gpus > 1:
        return "it is spread over several GPUs"
    holds_experts = target.fp8_weights or (9 <= gpu.capability < 11 and target.item_bytes == 2)
    if target.has_experts and not holds_experts:
        return "a CUDA graph holds experts only in fp8, or in bf16 on sm90 and sm100"
    return None if supply.is_worth_compiling else "compiling would not pay for so few packs"


def target_seconds(
    plan: StepPlan, target: TargetSize, gpu: GpuSpec, is_eager: bool, gpus: int
) -> float:
    """The time of one pack on a replica of so many GPUs. Only a server's work at the same time."""
    share = _TARGET_SHARE if target.item_bytes == 2 else _DRAFTER_SHARE["fp32"]
    share *= _FP8_TARGET_SPEED if target.fp8_weights else 1
    share *= _EAGER_SPEED if is_eager else 1
    computing = 2 * target.multiplied * plan.tokens / _rate(plan, gpu, share)
    if not target.served_bytes:
        return computing
    return max(computing / gpus, target.item_bytes * plan.tokens * plan.feature_width / _HANDOVER)
