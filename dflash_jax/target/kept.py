"""Features that stay in the memory of the GPUs that made them. Every epoch has the same packs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack
from dflash_jax.target.features import FeatureSource

Kept = dict[tuple[int, ...], Float[Tensor, "T kept"]]  # by a pack's documents


class FirstTap(NamedTuple):
    """A replica's pass that ends there, which is so short that its result need not be kept."""

    source: FeatureSource
    width: int


def keep(
    replicas: Sequence[FeatureSource], count: int, firsts: Sequence[FirstTap | None] = ()
) -> list[FeatureSource]:
    """Sources that between them keep the first so many packs, if they are asked in turn."""
    kept: Kept = {}
    shares = (len(range(turn, count, len(replicas))) for turn in range(len(replicas)))
    each = zip(replicas, firsts or [None] * len(replicas), shares, strict=True)
    return [_Keeping(replica, first, share, kept) for replica, first, share in each]


class _Keeping(FeatureSource):
    def __init__(
        self, replica: FeatureSource, first: FirstTap | None, share: int, kept: Kept
    ) -> None:
        self._replica, self._first, self._share, self._kept = replica, first, share, kept
        self._vacant: list[Tensor] | None = None
        self.is_eager = replica.is_eager

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        if (key := tuple(pack.documents)) in self._kept:
            return self._completed(pack, self._kept[key])
        found = self._replica.features(pack)
        part = found[:, self._first.width :] if self._first else found
        if self._vacant is None:  # all at once, so that memory cannot run out deep in the run
            self._vacant = list(part.new_empty(self._share, *part.shape))
        if self._vacant:
            self._kept[key] = self._vacant.pop().copy_(part)
        return found

    def _completed(self, pack: Pack, part: Float[Tensor, "T kept"]) -> Float[Tensor, "T F"]:
        if not self._first:
            return part
        first = self._first.source.features(pack)
        return torch.cat([first, part.to(first.device)], dim=1)
