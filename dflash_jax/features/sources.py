"""What the trainer and the evaluator know of where features come from."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack

_FEW = 1 << 27  # values


class FeatureSource(Protocol):
    """A replica of the target, servers that run it, or features that were kept."""

    is_eager: bool = False  # a call keeps its thread busy, and returns a tensor of its own

    def expect(self, packs: Iterable[Pack]) -> None:
        """Announces the packs that will be asked for next, so that servers can begin on them."""
        return None

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        """A pack's features, on any device. The next call may overwrite them."""


class HeldFeatures(FeatureSource):
    """The first `width` features of a few packs, computed once. Many go to the host's memory."""

    def __init__(self, source: FeatureSource, packs: Sequence[Pack], width: int) -> None:
        source.expect(packs)
        where = None if width * sum(len(pack.tokens) for pack in packs) <= _FEW else "cpu"
        self._kept = {
            tuple(pack.documents): source.features(pack)[:, :width].to(device=where, copy=True)
            for pack in packs
        }

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        return self._kept[tuple(pack.documents)]


class WatchedFeatures(FeatureSource):
    def __init__(self, source: FeatureSource, before_a_pack: Callable[[], None]) -> None:
        self._source, self._before_a_pack = source, before_a_pack

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        self._before_a_pack()
        return self._source.features(pack)
