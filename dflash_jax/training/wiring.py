"""Connecting a loaded target to the step."""

import functools
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from dflash_jax.files import digest
from dflash_jax.target.cache import FeatureCache
from dflash_jax.target.extractors import Extractor
from dflash_jax.target.handoff import to_jax
from dflash_jax.target.model import Target
from dflash_jax.training import sharding
from dflash_jax.training.corpus import Corpus
from dflash_jax.training.feed import Source
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.setup import Setup


def feature_sources(
    setup: Setup, corpus: Corpus, folder: RunFolder, target: Target, extractors: list[Extractor]
) -> list[Source]:
    wanted, plan = setup.config.data.feature_cache, setup.plan
    if not wanted:
        return [functools.partial(lambda e, p: e(p.tokens, p.positions), e) for e in extractors]
    home = folder.path / "features" if wanted is True else Path(wanted).expanduser()
    key = digest(target.fingerprint, target.dtype, plan.taps, corpus.store.fingerprint)
    cache = FeatureCache(home / key[:16], corpus.store, plan.feature_width, target.dtype)
    cache.fill(extractors, setup.plan.tokens)
    return [cache.features]


def frozen_matrices(mesh: Mesh, target: Target) -> tuple[jax.Array, jax.Array]:
    """The embedding and the head, on every drafter device."""

    def replicated(matrix: Any) -> jax.Array:
        parts = [to_jax(matrix, device) for device in mesh.local_devices]
        return sharding.assemble(parts, mesh, sharding.WHOLE)

    embedding = replicated(target.embedding)
    tied = target.head.data_ptr() == target.embedding.data_ptr()
    return embedding, embedding if tied else replicated(target.head)
