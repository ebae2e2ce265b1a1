"""Which of this host's GPUs run the target, and which the drafter."""

import os

import jax

from dflash_jax.config.schema import Config, TargetConfig
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.logs import log
from dflash_jax.planning.gpus import GPUS, GpuSpec, cpu_with, gpu_of_device
from dflash_jax.planning.placement import group_replicas, split_gpus
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.runtime.devices import (
    Placement,
    check_one_cuda_family,
    check_room,
    gpus_of_jax,
    start_jax,
    usable_gpus,
)
from dflash_jax.settings.estimator import Estimator, Machine
from dflash_jax.settings.sizes import replica_size, weight_bytes
from dflash_jax.target.gpus import free_gpu_bytes, gpu_name
from dflash_jax.target.info import TargetInfo


def find_machine(config: Config, cluster: Cluster) -> Machine:
    if not (memories := usable_gpus(bool(config.target.gpus or config.train.gpus))):
        return Machine(*cpu_with(len(os.sched_getaffinity(0))), 1, cluster.processes)
    is_known = bool(gpu_of_device(gpu_name() or ""))
    return Machine(*_kind_of_gpu(min(memories)), len(memories), cluster.processes, is_known)


def place(
    config: Config,
    info: TargetInfo,
    cluster: Cluster,
    existing: DrafterSpec | None = None,
    trains: bool = True,
) -> Placement:
    """Starts JAX's back end to suit the placement. If it has started already, it must allow it."""
    asked, drafter_gpus = config.target, config.train.gpus
    if not (memories := usable_gpus(bool(asked.gpus or drafter_gpus))):
        cluster.join(None)
        return Placement([] if asked.servers else [[]], jax.devices("cpu"))

    check_one_cuda_family()
    if not (asked.gpus or drafter_gpus) and 0 < len(opened := gpus_of_jax()) < len(memories):
        drafter_gpus = opened
    machine = find_machine(config, cluster)
    estimator = Estimator(config, info, machine, existing)
    size = 1 if asked.servers else estimator.per_replica
    if trains and not (asked.servers or drafter_gpus):
        target, drafter = estimator.chosen_gpus
    else:
        target, drafter = split_gpus(len(memories), asked.gpus, drafter_gpus, size)
    if asked.servers:
        target, drafter = [], drafter if asked.gpus or drafter_gpus else _idle_gpus(memories)
    replicas = group_replicas(target, size)
    has_own = trains and not set(target) & set(drafter)
    share = estimator.jax_share(len(replicas), len(drafter), min(memories)) if has_own else None
    devices = start_jax(drafter, share, cluster)
    for device in jax.local_devices(backend="cuda"):
        if (gpu := device.local_hardware_id) in target:
            check_room(device, memories[gpu], weight_bytes(asked, info) / size)
    return Placement(replicas, devices)


def _kind_of_gpu(memory: int) -> tuple[str, GpuSpec]:
    """With the memory that was measured. A GPU that is not known is taken for an H100."""
    name = gpu_of_device(gpu_name() or "") or "h100"
    return name, GPUS[name]._replace(memory=memory)


def _idle_gpus(memories: list[int]) -> list[int]:
    """The GPUs on which no server seems to run."""
    idle = [gpu for gpu, memory in enumerate(memories) if free_gpu_bytes(gpu) > 0.85 * memory]
    if not idle:
        raise UserError(
            "Every GPU is in use, so none is left for the drafter. Start the servers on fewer, or "
            "name some to share with --drafter-gpus."
        )
    return idle


def gpus_for_writing(asked: TargetConfig, info: TargetInfo) -> list[list[int]]:
    """The GPUs of each replica while no drafter needs any: all, unless some are named."""
    if not (memories := usable_gpus(bool(asked.gpus))):
        return [[]]
    size = replica_size(asked, info, _kind_of_gpu(min(memories))[1].memory)
    if asked.gpus:
        return group_replicas(split_gpus(len(memories), asked.gpus, None, size)[0], size)
    needed, everyone = weight_bytes(asked, info) / size, list(range(len(memories)))
    free = [gpu for gpu in everyone if free_gpu_bytes(gpu) > 1.1 * needed + 2**30]
    if len(free) < size:
        free = everyone[:size]  # loading says what is wrong
    elif taken := sorted(set(everyone) - set(free)):
        log.warning("target: GPUs %s have too little free memory for a replica", taken)
    return group_replicas(free[: len(free) - len(free) % size or None], size)
