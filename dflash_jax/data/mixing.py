"""Mixing sources by weight. No row is dropped: the sources that fall short are repeated."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.logs import log

_MAX_REPEATS = 1000


def mix(
    store: TokenStore,
    documents: Int[np.ndarray, " documents"],
    names: Sequence[str],
    weights: Sequence[float],
    seed: int,
) -> Int[np.ndarray, " repeated"]:
    """One epoch's documents, in which each source has its weight's share of the tokens."""
    parts = store.by_source(documents)
    repeats = repeats_for(np.array([store.lengths[part].sum() for part in parts]), names, weights)
    random, mixed = np.random.default_rng([seed, 3]), []
    for name, part, times in zip(names, parts, repeats, strict=True):
        log.info("data: %s is seen %.2f times an epoch", name, times)
        mixed.append(np.resize(random.permutation(part), round(times * len(part))))
    return np.concatenate(mixed)


def repeats_for(
    tokens: Float[np.ndarray, " sources"], names: Sequence[str], weights: Sequence[float]
) -> Float[np.ndarray, " sources"]:
    """How often an epoch sees each source, given its tokens."""
    if not tokens.all():
        raise UserError(f"data.weights: {names[int(tokens.argmin())]} has no row to train on.")
    repeats = np.array(weights) / tokens
    repeats /= repeats.min()
    if not repeats.max() <= _MAX_REPEATS:
        raise UserError(
            f"data.weights would repeat {names[repeats.argmax()]} {repeats.max():,.0f} times an "
            f"epoch, and the limit is {_MAX_REPEATS:,}. Lower its weight."
        )
    return repeats
