"""Documents laid end to end in packs of one length, in an order that only the seed decides.

A drafter with a window has a *reach*: it sees only so many tokens before an answer. All that a long
prompt has before those is the document's *lead*, which the target reads, but which is not packed.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from dflash_jax.data.images.tokens import has_images
from dflash_jax.data.store import TokenStore

_LOOKAHEAD = 2048
_LEAST_LEAD = 1024  # tokens; a shorter one is cheaper inside the pack


class Pack(NamedTuple):
    tokens: Int[np.ndarray, " T"]
    supervised: Bool[np.ndarray, " T"]
    positions: Int[np.ndarray, " T"]  # restart at 0 in each document
    used: int  # the rest is unsupervised padding
    documents: Sequence[int] = ()  # their numbers in the token store, if they come from one
    leads: Sequence[Int[np.ndarray, " lead"]] = ()  # one for each document, if any has one

    def whole_documents(self) -> list[tuple[Int[np.ndarray, " length"], slice]]:
        """Each document's tokens with its lead, and where the rest lies in the pack."""
        starts = [*np.flatnonzero(self.positions[: self.used] == 0).tolist(), self.used]
        spans = list(itertools.starmap(slice, itertools.pairwise(starts)))
        leads = self.leads or [self.tokens[:0]] * len(spans)
        return [(np.append(a, self.tokens[b]), b) for a, b in zip(leads, spans, strict=True)]


def cut_at(tokens: np.ndarray, supervised: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """A document with images ends with an answer's token, and so never inside an image."""
    if len(tokens) > limit and has_images(tokens):
        limit = 1 + np.flatnonzero(supervised[:limit]).max(initial=0)
    return tokens[:limit], supervised[:limit]


def lead_before(answer: int, reach: int | None) -> int:
    """The lead of a document whose first answer starts at this position."""
    return answer - reach if reach and answer - reach >= _LEAST_LEAD else 0


def packed_length(supervised: Bool[np.ndarray, " length"], size: int, reach: int | None) -> int:
    return min(len(supervised) - lead_before(int(supervised.argmax()), reach), size)


def packed_lengths(
    store: TokenStore, documents: Int[np.ndarray, " n"], size: int, reach: int | None
) -> Int[np.ndarray, " n"]:
    lengths = store.lengths[documents]
    for n in np.flatnonzero(lengths > _LEAST_LEAD + reach) if reach else ():
        lengths[n] = packed_length(store.document(documents[n])[1], size, reach)
    return np.minimum(lengths, size)


def make_pack(
    documents: Iterable[tuple[np.ndarray, np.ndarray]], size: int, reach: int | None = None
) -> Pack:
    """A pack of (tokens, supervised) pairs."""
    tokens, supervised = np.zeros(size, np.int32), np.zeros(size, bool)
    positions, used, longest, leads = np.zeros(size, np.int32), 0, 1, []
    for ids, mask in documents:
        lead = lead_before(int(mask.argmax()), reach)
        leads.append(np.asarray(ids[:lead], np.int32))
        ids, mask = cut_at(ids[lead:], mask[lead:], size)
        span = slice(used, used + len(ids))
        tokens[span], supervised[span], positions[span] = ids, mask, np.arange(len(ids))
        used, longest = span.stop, max(longest, len(ids))
    positions[used:] = np.arange(size - used) % longest  # never past what the target has to take
    return Pack(tokens, supervised, positions, used, leads=leads * any(map(len, leads)))


def fill_packs(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Groups of indices into `lengths` that each fit in `size` tokens.

    A pack takes documents in their order while they fit, so that it is a fair sample, and is then
    topped up with the longest that fit among those coming soon.
    """
    upcoming = iter(range(len(lengths)))
    by_length: list[tuple[int, int]] = []
    placed = [False] * len(lengths)
    packs: list[list[int]] = []
    room = 0

    def place(entry: int) -> None:
        nonlocal room
        length, index = by_length.pop(entry)
        packs[-1].append(index)
        placed[index] = True
        room -= length

    for index, length in enumerate(lengths):
        for soon in itertools.islice(upcoming, _LOOKAHEAD - len(by_length)):
            bisect.insort(by_length, (lengths[soon], soon))
        if placed[index]:
            continue
        if length > room:
            while fitting := bisect.bisect_left(by_length, (room + 1, 0)):
                place(fitting - 1)
            packs.append([])
            room = size
        place(bisect.bisect_left(by_length, (length, index)))
    return packs


class PackStream:
    """Endless packs. Documents are packed once, and each epoch reorders the packs."""

    def __init__(
        self,
        store: TokenStore,
        documents: np.ndarray,
        size: int,
        seed: int,
        reach: int | None = None,
    ) -> None:
        shuffled = np.random.default_rng([seed, 0]).permutation(documents)
        self.lengths = packed_lengths(store, shuffled, size, reach)
        groups = fill_packs(self.lengths.tolist(), size)
        self._documents = shuffled[np.concatenate(groups)]
        self._starts = np.cumsum([0, *map(len, groups)])
        self._store, self._seed, self.size, self.reach = store, seed, size, reach
        self.per_epoch = len(groups)
        self.fill = self.lengths.sum() / (size * len(groups))

    def __getitem__(self, index: int) -> Pack:
        return pack_of(self._store, self.documents(index), self.size, self.reach)

    def documents(self, index: int) -> list[int]:
        number = shuffled_pack(self._seed, index, self.per_epoch)
        return self._documents[self._starts[number] : self._starts[number + 1]].tolist()


def pack_of(
    store: TokenStore, documents: Sequence[int], size: int, reach: int | None = None
) -> Pack:
    return make_pack(map(store.document, documents), size, reach)._replace(documents=documents)


def shuffled_pack(seed: int, index: int, per_epoch: int) -> int:
    epoch, place = divmod(index, per_epoch)
    return int(_order(seed, epoch, per_epoch)[place])


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, packs: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, epoch]).permutation(packs)
