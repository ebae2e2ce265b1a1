"""This host's copies of the target, and what a run takes from them."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from dflash_jax.data.store import TokenStore
from dflash_jax.evaluation.evaluator import Matrices
from dflash_jax.files import digest
from dflash_jax.logs import log
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.resolve import ResolvedRun
from dflash_jax.target.cache import FeatureCache
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.features import Extractor, FeatureSource
from dflash_jax.target.handoff import to_jax
from dflash_jax.target.load import Target
from dflash_jax.training import sharding


def extractors_for(run: ResolvedRun, replicas: Sequence[Target]) -> list[Extractor]:
    """Checks each replica against the model's own outputs, and compiles it where that works."""
    plan, began = run.plan, time.monotonic()
    extractors = [
        choose_extractor(target, plan.taps, plan.tokens, run.config.target.compile)
        for target in replicas
    ]
    seconds = time.monotonic() - began
    log.info("target: %s; checked and ready in %.1f s", extractors[0].description, seconds)
    return extractors


def feature_sources(
    run: ResolvedRun,
    folder: RunFolder,
    store: TokenStore,
    target: Target,
    extractors: Sequence[Extractor],
) -> Sequence[FeatureSource]:
    """The replicas themselves, or the cache once they have filled it."""
    wanted, plan = run.config.data.feature_cache, run.plan
    if not wanted:
        return extractors
    home = folder.path / "features" if wanted is True else Path(wanted).expanduser()
    key = digest(target.fingerprint, target.dtype, plan.taps, store.fingerprint)
    cache = FeatureCache(home / key[:16], store, plan.feature_width, target.dtype)
    cache.fill(extractors, plan.tokens)
    return [cache]


def replicated_matrices(target: Target, mesh: Mesh) -> Matrices:
    """The embedding and the head, on every drafter device."""

    def replicated(matrix: Any) -> jax.Array:
        parts = [to_jax(matrix, device) for device in mesh.local_devices]
        return sharding.assemble(parts, mesh, sharding.WHOLE)

    embedding = replicated(target.embedding)
    tied = target.head.data_ptr() == target.embedding.data_ptr()
    return Matrices(embedding, embedding if tied else replicated(target.head))
