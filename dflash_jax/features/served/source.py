"""A pack's features from servers: a request for each document, a few packs ahead."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack
from dflash_jax.features.served.client import Client
from dflash_jax.features.sources import FeatureSource
from dflash_jax.servers.endpoints import Endpoint
from dflash_jax.servers.hedging import HedgedRequest, HedgedRequests


class ServedFeatures(FeatureSource):
    """A tap equal to `depth` is the final normed state. At most `ahead` packs are under way."""

    def __init__(
        self,
        client: Client,
        hedging: HedgedRequests,
        taps: Sequence[int],
        depth: int,
        dtype: torch.dtype,
        ahead: int,
    ) -> None:
        self._client, self._hedging, self._dtype, self._ahead = client, hedging, dtype, ahead
        self._columns = [client.layers.index(min(tap + 1, depth)) for tap in taps]
        self._ends_normed = taps[-1] == depth
        self._coming: Iterator[Pack] = iter(())
        self._ordered: collections.deque[tuple[Pack, list[HedgedRequest]]] = collections.deque()

    def expect(self, packs: Iterable[Pack]) -> None:
        for hedged in self._under_way():
            hedged.reply.cancel()
        self._ordered.clear()
        self._coming = iter(packs)

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        self._order()
        if not (self._ordered and _are_alike(self._ordered[0][0], pack)):
            self._ordered.appendleft((pack, self._requests(pack)))
        under_way = self._under_way()
        rows = torch.cat([self._hedging.finish(e, under_way) for e in self._ordered[0][1]])
        self._ordered.popleft()
        self._order()
        return torch.nn.functional.pad(rows, (0, 0, 0, len(pack.tokens) - pack.used))

    def _order(self) -> None:
        for pack in itertools.islice(self._coming, max(self._ahead - len(self._ordered), 0)):
            self._ordered.append((pack, self._requests(pack)))

    def _requests(self, pack: Pack) -> list[HedgedRequest]:
        return [
            self._hedging.start(functools.partial(self._fetch, ids.tolist(), at.stop - at.start))
            for ids, at in pack.whole_documents()
        ]

    def _under_way(self) -> list[HedgedRequest]:
        return [hedged for _, hedging in self._ordered for hedged in hedging]

    def _fetch(
        self, tokens: list[int], count: int, tried: list[Endpoint]
    ) -> Float[Tensor, "count F"]:
        states = self._client.states(tokens, tried)[-count:, self._columns]
        features = states.to(self._dtype)
        if self._ends_normed:
            features[:, -1] = self._client.norm(states[:, -1])
        return features.flatten(1)


def _are_alike(a: Pack, b: Pack) -> bool:
    same_leads = len(a.leads) == len(b.leads) and all(map(np.array_equal, a.leads, b.leads))
    return (
        same_leads
        and a.used == b.used
        and np.array_equal([a.tokens, a.positions], [b.tokens, b.positions])
    )
