"""Features that stay in the memory of the GPUs that made them. Every epoch has the same packs."""

import itertools
from collections.abc import Iterable, Sequence

from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack
from dflash_jax.frontend import Advance
from dflash_jax.target.features import FeatureSource

Kept = dict[tuple[int, ...], Float[Tensor, "T F"]]  # by a pack's documents


def keep(
    replicas: Sequence[FeatureSource], packs: Iterable[Pack], advance: Advance
) -> list[FeatureSource]:
    """The replicas compute these packs in turn. Returns sources that only compute the others."""
    kept: Kept = {}
    for pack, replica in zip(packs, itertools.cycle(replicas), strict=False):
        kept[tuple(pack.documents)] = replica.features(pack).clone()
        advance(1)
    return [_Keeping(replica, kept) for replica in replicas]


class _Keeping(FeatureSource):
    def __init__(self, replica: FeatureSource, kept: Kept) -> None:
        self._replica, self._kept, self.is_eager = replica, kept, replica.is_eager

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        kept = self._kept.get(tuple(pack.documents))
        return self._replica.features(pack) if kept is None else kept
