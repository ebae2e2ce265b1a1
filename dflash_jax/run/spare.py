"""The memory that a run can spare for features, once its replicas are loaded."""

import jax

from dflash_jax.features.kept import HOST, KeptFeatures
from dflash_jax.features.leads import KEPT_LENGTHS
from dflash_jax.planning.decoding import Decoding
from dflash_jax.planning.feature_cache import spare_bytes
from dflash_jax.planning.gpus import GIB
from dflash_jax.runtime import host
from dflash_jax.runtime.devices import Placement
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.target.gpus import free_gpu_bytes
from dflash_jax.target.load import DTYPES
from dflash_jax.target.size import decoding_counts

_HOST_SHARE = 0.4  # of what is available; checkpoints and data need some too
_MOST_HOST = 128 * GIB  # for each replica, since pinning memory takes time


def spare_on_gpus(run: ResolvedRun, placement: Placement) -> dict[int, int]:
    """The bytes on each replica's first GPU."""
    devices, item = placement.hardware.devices, DTYPES[run.target_dtype].itemsize
    firsts = [gpus[0] for gpus in placement.replicas if gpus]
    drafting = {d.local_hardware_id for d in placement.drafter if d in jax.local_devices()}
    leads = 0.0
    if firsts and run.max_length > run.plan.tokens:  # transformers grows a cache by copying it
        caches = Decoding(**decoding_counts(run.target)).cache_bytes(item, run.max_length)
        leads = (KEPT_LENGTHS + 2) * caches
    return {
        gpu: spare_bytes(
            run.plan,
            item,
            free_gpu_bytes(gpu) - leads,
            len(firsts),
            devices if gpu in drafting else None,
        )
        for gpu in firsts
    }


def memory_for_features(run: ResolvedRun, on_gpus: dict[int, int]) -> KeptFeatures:
    on_host = min(int(_HOST_SHARE * host.available_bytes()), _MOST_HOST * max(len(on_gpus), 1))
    return KeptFeatures(run.plan.feature_width, DTYPES[run.target_dtype], on_gpus | {HOST: on_host})
