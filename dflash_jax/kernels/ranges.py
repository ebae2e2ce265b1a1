"""A mask as integer ranges of keys, and the tiles that a kernel must visit to honour it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

PADDING = 128  # every back end's tiles divide this


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyRanges:
    """Query q sees key j iff `start[p, q] <= j < stop[p, q]` for one of two parts p.

    Part 0 lies in the first `context` keys and part 1 in the blocks' keys, which follow them.
    """

    start: Int[Array, "2 Q"]
    stop: Int[Array, "2 Q"]
    context: int = dataclasses.field(metadata={"static": True})

    def padded(self) -> "KeyRanges":
        """The ranges once queries and context are padded, so that no tile holds both parts."""
        gap = -self.context % PADDING
        shift, tail = jnp.array([[0], [gap]]), ((0, 0), (0, -self.start.shape[1] % PADDING))
        start, stop = jnp.pad(self.start + shift, tail), jnp.pad(self.stop + shift, tail)
        return KeyRanges(start, stop, self.context + gap)

    def sees(self, keys: Int[Array, " K"]) -> Bool[Array, "Q K"]:
        return ((self.start[..., None] <= keys) & (keys < self.stop[..., None])).any(0)


class Visits(NamedTuple):
    """For each tile of one axis, the tiles of the other axis that it meets, last tile first.

    Of `order[i]`, the first `unmasked[i]` entries are wholly visible, and the entries from there
    to `total[i]` need the mask.
    """

    order: Int[Array, "tiles others"]
    unmasked: Int[Array, " tiles"]
    total: Int[Array, " tiles"]


def classify_tiles(
    ranges: KeyRanges, keys: int, query_tile: int, key_tile: int
) -> tuple[Bool[Array, "q k"], Bool[Array, "q k"]]:
    """Which pairs of tiles may hold a visible entry, and which hold nothing else."""
    start, stop = (bound.reshape(2, -1, query_tile) for bound in (ranges.start, ranges.stop))
    first = jnp.arange(0, keys, key_tile)
    last = first + key_tile
    live = start < stop
    lowest = jnp.where(live, start, keys).min(-1, keepdims=True)
    highest = jnp.where(live, stop, 0).max(-1, keepdims=True)
    touched = (lowest < last) & (first < highest)
    whole = (start.max(-1, keepdims=True) <= first) & (last <= stop.min(-1, keepdims=True))
    return touched.any(0), whole.any(0)


def key_visits(ranges: KeyRanges, keys: int, query_tile: int, key_tile: int) -> Visits:
    """The key tiles that each query tile reads."""
    return _visits(*classify_tiles(ranges, keys, query_tile, key_tile))


def query_visits(ranges: KeyRanges, keys: int, query_tile: int, key_tile: int) -> Visits:
    """The query tiles that read each key tile."""
    touched, whole = classify_tiles(ranges, keys, query_tile, key_tile)
    return _visits(touched.T, whole.T)


def _visits(touched: Bool[Array, "a b"], whole: Bool[Array, "a b"]) -> Visits:
    # Descending order starts neighbouring key tiles on the same queries, which then stay in cache.
    others = touched.shape[1]
    rank = (touched.astype(jnp.int32) + whole) * others + jnp.arange(others, dtype=jnp.int32)
    order = -jnp.sort(-rank, axis=1) % others
    return Visits(order, whole.sum(1, dtype=jnp.int32), touched.sum(1, dtype=jnp.int32))
