"""The stage that decides which features stay in memory, and with that the order of the packs."""

import dataclasses
import math
from typing import NamedTuple

from dflash_jax.features.kept import KeptFeatures
from dflash_jax.logs import log
from dflash_jax.planning.feature_cache import (
    FeaturePlan,
    packs_within,
    plan_feature_cache,
    reuse_for,
)
from dflash_jax.run.session import Session
from dflash_jax.run.spare import memory_for_features, spare_on_gpus
from dflash_jax.run.stages.chats import Written
from dflash_jax.run.stages.tokens import TrainingData
from dflash_jax.run.start import Start
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.target.load import DTYPES


class Memory(NamedTuple):
    run: ResolvedRun  # with its window
    planned: FeaturePlan
    kept: KeptFeatures | None


def divide_memory(
    run: ResolvedRun, written: Written, data: TrainingData, start: Start, session: Session
) -> Memory:
    """Call it once the replicas are loaded."""
    asked, capture, cluster = run.config.data, written.capture, session.cluster
    kept = capture.kept if capture else memory_for_features(run, {})
    if not (written.paused and capture):  # no decoder needs any
        kept.spare |= spare_on_gpus(run, session.placement)
    capacity = packs_within(kept.total_bytes, run.plan, DTYPES[run.target_dtype].itemsize)
    steps = math.inf if run.steps_undecided else run.steps - start.step
    demand = run.feature_demand(steps, cluster.processes, is_decoded=bool(capture))
    if written.paused:
        window = asked.reuse_window or max(min(data.corpus.stream.per_epoch, capacity), 1)
        usual = reuse_for(run.epochs or demand.epochs, None if asked.reuse_window else window)
        demand = demand._replace(window=window, reuse=asked.reuse or usual)
    planned = plan_feature_cache(demand, int(cluster.from_leader(capacity)))
    if written.paused or planned.reuse > 1:
        reuse = asked.reuse or (None if run.steps_undecided else planned.reuse)
        run = dataclasses.replace(run, window=demand.window or planned.kept, reuse=reuse)
    if capture:
        capture.takes_turns = bool(written.paused)
    is_used = asked.features_in_memory and not asked.feature_cache and (planned.kept or capture)
    _describe(run, planned, capacity * cluster.processes, bool(is_used))
    return Memory(run, planned, kept if is_used else None)


def _describe(run: ResolvedRun, planned: FeaturePlan, capacity: int, is_used: bool) -> None:
    if run.window:
        uses = f"{run.reuse:.3g} times" if run.reuse else "as often as the time allows"
        log.info(f"features: each pack is used {uses}, in a window of {run.window:,} packs")
    elif planned.kept:
        log.info(
            f"features: those of {planned.kept:,} of {run.packs_per_epoch:,} packs stay in memory"
        )
    if is_used and 0.9 * min(run.window, run.packs_per_epoch) > capacity:
        log.warning(
            f"features: memory holds only {capacity:,} packs, so the rest are computed again"
        )
