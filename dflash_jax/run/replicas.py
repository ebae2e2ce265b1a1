"""This host's copies of the target, and what a run takes from them."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh

from dflash_jax.data.packs import PackStream
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.evaluation.evaluator import Matrices
from dflash_jax.files import digest
from dflash_jax.formats.checkpoints import CheckpointRecord
from dflash_jax.frontend import progress
from dflash_jax.logs import log
from dflash_jax.planning.supply import Need, Supply, spare_packs
from dflash_jax.run.devices import Placement
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.resolve import ResolvedRun
from dflash_jax.target.cache import FeatureCache
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.either import AnyTarget
from dflash_jax.target.features import FeatureSource
from dflash_jax.target.handoff import free_gpu_bytes, to_jax
from dflash_jax.target.isolation import release_memory
from dflash_jax.target.kept import FirstTap, keep
from dflash_jax.target.load import Target
from dflash_jax.target.served.target import ServedTarget
from dflash_jax.training import sharding


class Extractors(NamedTuple):
    """Of each replica."""

    whole: Sequence[FeatureSource]
    firsts: Sequence[FirstTap]  # none, unless kept features lack the first tap


def check_same_target(record: CheckpointRecord, target: AnyTarget, folder: RunFolder) -> None:
    """Refuse to resume for a target that gives other outputs."""
    advice = "Name another --out, with drafter.init_from to build on the run."
    pairs = [
        (record.target, target.fingerprint),
        (record.target_checksum, target.checksum),
        (record.target_matrices, target.matrices_checksum),
    ]
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise UserError(
            f"target.model={target.info.name} has other weights than the run {folder.path} was "
            f"trained for. {advice}"
        )
    was, now = record.target_config, target.info.behaviour
    if was is None:  # 0.2 did not record it
        return
    for key in sorted({*was, *now}):
        if was.get(key) != now.get(key):
            before, after = (str(x.get(key, "the default"))[:200] for x in (was, now))
            raise UserError(
                f"target.model: {key} in its config.json was {before} for the run {folder.path}, "
                f"and is now {after}. {advice}"
            )


def find_supply(run: ResolvedRun, need: Need, placement: Placement) -> Supply:
    """From the memory that is free once the replicas are loaded. A CPU keeps nothing."""
    devices, item = placement.hardware.devices, np.dtype(run.feature_dtype).itemsize
    firsts = [gpus[0] for gpus in placement.replicas if gpus]
    drafting = {d.local_hardware_id for d in placement.drafter if d in jax.local_devices()}
    rooms = [
        spare_packs(
            run.plan, item, free_gpu_bytes(gpu), len(firsts), devices if gpu in drafting else None
        )
        for gpu in firsts
    ]
    return need.supply(rooms)


def extractors_for(run: ResolvedRun, replicas: Sequence[AnyTarget], supply: Supply) -> Extractors:
    """Checks each replica against the model's own outputs, and compiles it where that pays."""
    plan, compiled, began = run.plan, run.config.target.compile, time.monotonic()
    if isinstance(replicas[0], ServedTarget):
        return Extractors([replicas[0].source(plan.taps)], [])
    if compiled is None and replicas[0].device.type == "cuda" and not supply.is_worth_compiling:
        log.info("target: compiling would not pay for its %d packs", supply.computed)
        compiled = False
    targets = cast(Sequence[Target], replicas)
    whole = [choose_extractor(target, plan.taps, plan.tokens, compiled) for target in targets]
    firsts = [
        FirstTap(choose_extractor(x, plan.taps[:1], plan.tokens, compiled), plan.spec.hidden_size)
        for x in (targets if supply.but_first else ())
    ]
    seconds = time.monotonic() - began
    log.info("target: %s; checked and ready in %.1f s", whole[0].description, seconds)
    return Extractors(whole, firsts)


def keeping(extractors: Extractors, stream: PackStream, count: int) -> Sequence[FeatureSource]:
    """The replicas, which keep the features of the first so many packs in their GPUs' memory."""
    log.info(
        f"features: those of {count} of the {stream.per_epoch} packs stay in GPU memory"
        + (", but for the first tap" if extractors.firsts else "")
    )
    release_memory()  # what answering took
    return keep(extractors.whole, count, extractors.firsts)


def compute_ahead(sources: Sequence[FeatureSource], stream: PackStream, count: int) -> None:
    """Those that `keeping` has room for. A run by the clock needs one pace in all its epochs."""
    with progress("Computing features", count) as advance:
        for index in range(count):
            sources[index % len(sources)].features(stream[index])
            advance(1)


def feature_sources(
    run: ResolvedRun,
    folder: RunFolder,
    store: TokenStore,
    target: AnyTarget,
    extractors: Sequence[FeatureSource],
) -> Sequence[FeatureSource]:
    """The replicas themselves, or the cache once they have filled it."""
    wanted, plan = run.config.data.feature_cache, run.plan
    if not wanted:
        return extractors
    home = folder.path / "features" if wanted is True else Path(wanted).expanduser()

    def cache_named(*parts: Any) -> FeatureCache:
        return FeatureCache(home / digest(*parts)[:16], store, plan.feature_width, target.dtype)

    cache = cache_named(
        target.identity, plan.taps, store.fingerprint, store.record.get("checksums")
    )
    older = cache_named(target.fingerprint, target.dtype, plan.taps, store.fingerprint)
    if "rules" not in store.record and older.folder.exists() and not cache.folder.exists():
        if older.agrees_with(extractors[0], plan.tokens, target.dtype):
            cache = older
        else:
            log.warning(
                "feature cache: %s is stale or damaged, and is computed again. You may delete it",
                older.folder,
            )
    if (
        isinstance(target, ServedTarget)
        and cache.is_begun
        and not cache.agrees_with(extractors[0], plan.tokens, target.precision)
    ):
        raise UserError(
            f"target.servers give other features than {cache.folder} holds. If their model has "
            "changed, delete that folder or point data.feature_cache elsewhere."
        )
    cache.fill(extractors, plan.tokens)
    return [cache]


def replicated_matrices(target: AnyTarget, mesh: Mesh) -> Matrices:
    """The embedding and the head, on every drafter device."""

    def replicated(matrix: Any) -> jax.Array:
        parts = [to_jax(matrix, device) for device in mesh.local_devices]
        return sharding.assemble(parts, mesh, sharding.WHOLE)

    embedding = replicated(target.embedding)
    tied = target.head.data_ptr() == target.embedding.data_ptr()
    return Matrices(embedding, embedding if tied else replicated(target.head))
