"""Which packs' features a run keeps, and how many its target has to compute."""

import math
from typing import NamedTuple

from dflash_jax.planning.gpus import GIB
from dflash_jax.planning.memory import jax_bytes, pass_bytes, torch_bytes
from dflash_jax.training.plan import StepPlan

_WORKING = 4 * GIB  # left to evaluation and to CUDA's libraries
_MARGIN = 1.25  # on the estimates of what a replica and a drafter take
_FILLED = 0.85  # of the memory; the rest takes part-empty pages, and packs on their way in
_SAFE_REUSE, _MOST_REUSE = 3, 6
_LEAST_GAP = 30  # new packs between two uses of one, in a window that the memory decides
_LEAST_KEPT = 0.25  # of an epoch; fewer gain too little for their memory
LEAST_WINDOW = 64  # packs; in a smaller one a drafter would learn them by heart
FEW_PACKS = 256  # compiling the target takes longer than it saves on so many
DECODER_SHARE = 0.6  # of a GPU's spare memory, while the target writes beside a drafter
ASSUMED_HOST_BYTES = 48 * GIB  # for features, on a machine that is only planned for


class FeatureDemand(NamedTuple):
    """What a run asks of its target."""

    steps: float
    packs_per_step: int
    per_epoch: int  # packs
    hosts: int
    on_disk: bool  # data.feature_cache
    in_memory: bool  # data.features_in_memory
    reuse: float | None = None
    window: int | None = None
    is_decoded: bool = False  # the decoder supplies the first epoch's

    @property
    def epochs(self) -> float:
        return self.steps / math.ceil(self.per_epoch / self.packs_per_step)


class FeaturePlan(NamedTuple):
    kept: int  # packs whose features stay in memory
    computed: float  # packs on each host, over the whole run
    live: float  # the share of the steps' packs that is computed while they run
    reuse: float = 1.0  # above 1, the kept packs are a window

    @property
    def is_worth_compiling(self) -> bool:
        return self.computed > FEW_PACKS


def plan_feature_cache(demand: FeatureDemand, capacity: int) -> FeaturePlan:
    """`capacity` is the packs that one host's memory holds."""
    epoch, packs = demand.per_epoch, demand.steps * demand.packs_per_step
    capacity *= demand.in_memory
    window = demand.window or min(capacity * demand.hosts, epoch)
    overflows = epoch > (demand.window or capacity) and not demand.on_disk
    has_window = capacity and (demand.window or window >= LEAST_WINDOW)
    reuse = demand.reuse or 1.0
    if overflows and has_window and not demand.reuse:
        reuse = reuse_for(demand.epochs, None if demand.window else window)
    if demand.on_disk:
        return FeaturePlan(window * (reuse > 1), epoch, 0.0, reuse)
    if reuse > 1:
        live = 1 / reuse if capacity else 1.0
        if demand.is_decoded:
            live = 0.0 if math.isinf(packs) else max(live - 1 / max(demand.epochs, 1), 0.0)
        return FeaturePlan(window, live and live * packs / demand.hosts, live, reuse)
    kept = min(capacity, epoch)
    if demand.is_decoded and kept == epoch:
        return FeaturePlan(kept, 0, 0.0)
    if demand.epochs <= demand.hosts or kept < _LEAST_KEPT * epoch:
        return FeaturePlan(0, packs / demand.hosts, 1.0)
    live = 1 - kept / epoch
    return FeaturePlan(kept, kept + (live and live * packs / demand.hosts), live)


def reuse_for(epochs: float, window: int | None) -> float:
    """The uses of a pack in each of the fewest passes that make so many epochs.

    `window` is None if the user has chosen it.
    """
    most = min(max(1 + window // _LEAST_GAP, _SAFE_REUSE), _MOST_REUSE) if window else _MOST_REUSE
    if math.isinf(epochs):
        return most
    return max(epochs / max(math.ceil(epochs / most), 1), 1.0)


def packs_within(memory: float, plan: StepPlan, item_bytes: int) -> int:
    return int(_FILLED * memory // (item_bytes * plan.tokens * plan.feature_width))


def spare_bytes(
    plan: StepPlan, item_bytes: int, free: float, replicas: int, beside: int | None
) -> int:
    """What a run leaves of the `free` bytes beside a replica.

    `beside` is the number of the drafter's devices, if this GPU is one of them.
    """
    if math.isinf(free):  # a CPU has only the host's
        return 0
    taken: float = pass_bytes(plan, item_bytes)
    if beside:
        taken += jax_bytes(plan, beside) + torch_bytes(plan, beside, replicas)
    return max(int(free - _MARGIN * taken - _WORKING), 0)
