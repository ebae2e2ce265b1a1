"""Eager replicas side by side.

Launching an eager pass occupies a thread for most of its length, and some layers wait for their
GPU. So replicas that shared a thread would take turns.
"""

import concurrent.futures
from collections.abc import Iterable, Iterator

from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack
from dflash_jax.features.sources import FeatureSource


class OnePackAhead(FeatureSource):
    """An eager replica on a thread of its own, which begins on the pack that is to come."""

    def __init__(self, replica: FeatureSource) -> None:
        self._replica = replica
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "replica")
        self._coming: Iterator[Pack] = iter(())
        self._pack: Pack | None = None

    def expect(self, packs: Iterable[Pack]) -> None:
        self._coming = iter(packs)
        self._begin_next()

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        if not (self._pack and self._pack.documents == pack.documents):
            return self._thread.submit(self._replica.features, pack).result()
        features = self._features.result()
        self._begin_next()
        return features

    def close(self, wait: bool) -> None:
        self._thread.shutdown(wait, cancel_futures=True)

    def _begin_next(self) -> None:
        self._pack = next(self._coming, None)
        if self._pack:
            self._features = self._thread.submit(self._replica.features, self._pack)
