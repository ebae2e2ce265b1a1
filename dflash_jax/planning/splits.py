"""The memory and speed of a run on one split of a host's GPUs, as `plan` reports them."""

from typing import Any, NamedTuple, TypedDict

from dflash_jax.planning.feature_cache import (
    ASSUMED_HOST_BYTES,
    DECODER_SHARE,
    FeatureDemand,
    packs_within,
    plan_feature_cache,
    spare_bytes,
)
from dflash_jax.planning.gpus import GIB, GpuSpec
from dflash_jax.planning.job import WholeJob
from dflash_jax.planning.memory import (
    TargetSize,
    drafter_bytes,
    jax_bytes,
    jax_share,
    target_bytes,
    torch_bytes,
)
from dflash_jax.planning.published import Published
from dflash_jax.planning.timing import drafter_seconds, eager_reason, target_seconds
from dflash_jax.training.plan import StepPlan


class Split(NamedTuple):
    target_gpus: int
    drafter_gpus: int
    shared: bool
    per_replica: int  # GPUs that one copy of the target is spread over
    hosts: int = 1  # each with this split

    @property
    def replicas(self) -> int:
        """Of the target, on each host."""
        return max(self.target_gpus // self.per_replica, 1)


def all_splits(gpus: int, per_replica: int, hosts: int) -> list[Split]:
    apart = [Split(n, gpus - n, False, per_replica, hosts) for n in range(1, gpus)]
    return [*apart, Split(gpus, gpus, True, per_replica, hosts)]


class Estimate(TypedDict):
    target_gpus: int
    drafter_gpus: int
    shared: bool
    fits: bool
    target_gib: float
    drafter_gib: float
    step_gib: float
    drafter_parts_gib: dict[str, float]
    jax_share: float | None  # that JAX reserves of a GPU which is not shared
    eager_target: str | None  # why the target's layers are not compiled
    kept_packs: int  # whose features stay in memory
    reuse: float  # above 1, those are a window, and each is used so often
    features_seconds: int  # before the first step, for those or for a feature cache
    steps: int
    step_ms: float
    tokens_per_s: int
    seconds: int


class Advice(TypedDict):
    gpus: int
    settings: dict[str, Any]
    split: Estimate  # that fits with them


class BreakEven(TypedDict):
    concurrency: int
    tokens: int
    accept_length: float


class Speedup(TypedDict):
    accept_length: float  # with the whole block
    concurrency: int
    tokens: int  # the best number
    speedup: float


class Plan(TypedDict):
    card: str
    gpus: int  # of each host
    hosts: int
    tokens: int
    drafter: dict[str, Any]
    run: Estimate  # the split that `train` would take
    splits: list[Estimate]
    best: Estimate | None
    job: WholeJob  # on the split of `run`
    advice: Advice | None  # if nothing fits
    context: int  # tokens in a served request's cache
    break_even: list[BreakEven]
    speedups: list[Speedup]
    published: list[Published]
    feature_server: str | None  # the command that starts one of `target.servers`


def estimate(
    split: Split,
    gpu: GpuSpec,
    target: TargetSize,
    plan: StepPlan,
    *,
    steps: int,
    packs_per_step: int,
    pack_flops: float,
    demand: FeatureDemand,
    writing_seconds: float,
) -> Estimate:
    """`writing_seconds` are those of a pack on one replica."""
    replicas, left_over = divmod(split.target_gpus, split.per_replica)
    devices = split.drafter_gpus * split.hosts
    parts, for_jax = drafter_bytes(plan, devices), jax_bytes(plan, devices)
    for_drafter = for_jax + torch_bytes(plan, devices, replicas)
    share = None if split.shared else jax_share(plan, devices, replicas, gpu.memory)
    for_target = target_bytes(plan, target) / min(split.per_replica, split.target_gpus)
    drafting = drafter_seconds(plan, pack_flops, gpu, split.drafter_gpus, split.hosts)
    free, beside = gpu.memory - for_target, devices if split.shared else None
    spare: float = replicas * spare_bytes(plan, target.item_bytes, free, replicas, beside)
    spare *= 0 if target.served_bytes else 1 - DECODER_SHARE * demand.is_decoded
    capacity = packs_within(spare + ASSUMED_HOST_BYTES, plan, target.item_bytes)
    supply = plan_feature_cache(demand, capacity)
    eager = eager_reason(target, gpu, split.per_replica, supply)
    reading = target_seconds(plan, target, gpu, bool(eager), split.per_replica) / max(replicas, 1)
    extracting = supply.live * packs_per_step / split.hosts * reading
    ahead = demand.per_epoch / split.hosts if demand.on_disk else supply.kept
    ahead *= demand.on_disk or (supply.reuse == 1 and not demand.is_decoded)
    if demand.is_decoded and supply.reuse > 1 and not split.shared:  # it writes beside the steps
        extracting += packs_per_step * writing_seconds / supply.reuse / max(replicas, 1)
    if split.shared:
        fullest = for_drafter + for_target - parts["embedding and head"]
        seconds = drafting + extracting
    else:
        fullest, seconds = max(for_drafter, for_target), max(drafting, extracting)
    has_room = fullest < 0.95 * gpu.memory and for_jax < (share or 1) * gpu.memory
    return Estimate(
        target_gpus=split.target_gpus,
        drafter_gpus=split.drafter_gpus,
        shared=split.shared,
        fits=has_room and not left_over,
        target_gib=round(for_target / GIB, 1),
        drafter_gib=round(for_drafter / GIB, 1),
        step_gib=round(sum(parts.values()) / GIB, 1),
        drafter_parts_gib={name: round(size / GIB, 1) for name, size in parts.items()},
        jax_share=share and round(share, 2),
        eager_target=eager,
        kept_packs=supply.kept,
        reuse=round(supply.reuse, 2),
        features_seconds=round(ahead * reading),
        steps=steps,
        step_ms=max(round(1e3 * seconds, 1), 0.1),
        tokens_per_s=round(packs_per_step * plan.tokens / seconds),
        seconds=round(steps * seconds),
    )
