"""The features of a run's packs: from memory if they are there, and otherwise from a source."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack, PackStream
from dflash_jax.features.kept import KeptFeatures
from dflash_jax.features.overlap import OnePackAhead
from dflash_jax.features.sources import FeatureSource

_PATIENCE = 8  # epochs without a pack to compute, after which there will be none


class Supply:
    """The sources take turns. One thread uses it at a time."""

    def __init__(self, sources: Sequence[FeatureSource], kept: KeptFeatures | None) -> None:
        self.sources = [
            OnePackAhead(source) if source.is_eager and len(sources) > 1 else source
            for source in sources
        ]
        self._kept, self._turns = kept, itertools.cycle(self.sources)
        self._begun: dict[tuple[int, ...], FeatureSource] = {}  # by a pack's documents
        self.computed = self.used = 0  # packs

    def expect(self, stream: PackStream, indices: Iterable[int]) -> None:
        """Lets the sources begin on those of these packs that will have to be computed."""
        lacking = self._lacking(stream, indices)
        for source in self.sources:
            source.expect(self._begun_by(source, lacking))

    def features(self, pack: Pack, comes_again: bool) -> Float[Tensor, "T F"]:
        """The next call may overwrite them."""
        self.used += 1
        found = self._kept.get(pack) if self._kept else None
        if found is None:
            source = self._begun.get(tuple(pack.documents)) or next(self._turns)
            found, self.computed = source.features(pack), self.computed + 1
            self._begun.pop(tuple(pack.documents), None)
            if self._kept and comes_again:
                self._kept.put(pack, found)
        elif self._kept and not comes_again:
            self._kept.drop(pack)
        return found

    def close(self, wait: bool) -> None:
        for source in self.sources:
            if isinstance(source, OnePackAhead):
                source.close(wait)

    def _lacking(self, stream: PackStream, indices: Iterable[int]) -> Iterator[Pack]:
        in_a_row = 0
        for index in indices:
            documents = tuple(stream.documents(index))
            if documents not in self._begun and not (self._kept and self._kept.holds(documents)):
                in_a_row = 0
                yield stream[index]
            elif (in_a_row := in_a_row + 1) > _PATIENCE * stream.per_epoch:
                return

    def _begun_by(self, source: FeatureSource, packs: Iterator[Pack]) -> Iterator[Pack]:
        for pack in packs:
            self._begun[tuple(pack.documents)] = source
            yield pack
