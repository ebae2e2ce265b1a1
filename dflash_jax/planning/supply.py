"""Which packs' features a run keeps, and how many its target has to compute."""

from collections.abc import Sequence
from typing import NamedTuple

from dflash_jax.planning.cards import GIB
from dflash_jax.planning.memory import jax_bytes, pass_bytes, torch_bytes
from dflash_jax.training.plan import StepPlan

_WORKING = 4 * GIB  # left to evaluation and to CUDA's libraries
_MARGIN = 1.25  # on the estimates of what a replica and a drafter take
_LEAST_EPOCHS, _LEAST_KEPT = 1.5, 0.25  # below either, keeping gains too little for its memory
_SHORT_PASS = 24  # a pass that ends at the first tap takes the memory of so many taps
FEW_PACKS = 256  # compiling the target takes longer than it saves on so many


class Need(NamedTuple):
    """Of one host."""

    packs: float  # that it trains on
    per_epoch: int
    on_disk: bool  # data.feature_cache
    in_memory: bool  # data.features_in_memory
    taps: tuple[int, ...]

    def supply(self, rooms: Sequence[int]) -> "Supply":
        """`rooms` are the packs that each replica's GPU could hold."""
        if self.on_disk:
            return Supply(kept=0, computed=self.per_epoch, live=0.0)
        room, count = min(rooms, default=0), len(self.taps)
        best = self._keeping(len(rooms) * room)
        if count > 1:  # the first tap takes as much memory as any other, and the fewest layers
            more = max((room - 1) * count - _SHORT_PASS, 0) // (count - 1)
            best = min(best, self._keeping(len(rooms) * more, but_first=True), key=lambda x: x.live)
        repeats = self.packs >= _LEAST_EPOCHS * self.per_epoch
        pays = self.in_memory and repeats and 1 - best.live >= _LEAST_KEPT
        return best if pays else self._keeping(0)

    def _keeping(self, room: int, but_first: bool = False) -> "Supply":
        kept = min(room, self.per_epoch)
        layers = self.taps[0] + 2 if but_first else 0  # launching and joining count as one
        live = 1 - kept / self.per_epoch * (1 - layers / (self.taps[-1] + 1))
        return Supply(kept, kept + (live * self.packs if live else 0), live, but_first)


class Supply(NamedTuple):
    kept: int  # packs whose features stay on the replicas' GPUs
    computed: float  # packs, over the whole run
    live: float  # the share of the target's work that is left in later epochs
    but_first: bool = False  # whether the first tap is left out of those kept, and computed anew

    @property
    def is_worth_compiling(self) -> bool:
        return self.computed > FEW_PACKS


def spare_packs(
    plan: StepPlan, item_bytes: int, free: float, replicas: int, beside: int | None
) -> int:
    """Those whose features fit in the `free` bytes beside a replica.

    `beside` is the number of the drafter's devices, if this GPU is one of them.
    """
    taken: float = pass_bytes(plan, item_bytes)
    if beside:
        taken += jax_bytes(plan, beside) + torch_bytes(plan, beside, replicas)
    pack = item_bytes * plan.tokens * plan.feature_width
    return max(int((free - _MARGIN * taken - _WORKING) // pack), 0)
