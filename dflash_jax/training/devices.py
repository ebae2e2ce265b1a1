"""Which devices run the target and which the drafter, and how much memory JAX may take."""

import dataclasses
import importlib.metadata
import math
import os
from pathlib import Path
from typing import Any

import jax

from dflash_jax.config import TargetConfig
from dflash_jax.console import log
from dflash_jax.errors import UserError, first_line
from dflash_jax.files import cache_home
from dflash_jax.target.handoff import gpu_memories
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.model import Target
from dflash_jax.target.size import count_weights
from dflash_jax.training.cluster import Cluster


@dataclasses.dataclass(frozen=True)
class Placement:
    replicas: list[list[int]]  # the GPUs of each copy of the target on this host; none on a CPU
    drafter: list[Any]  # JAX devices, of all hosts

    @property
    def on_gpu(self) -> bool:
        return self.drafter[0].platform == "gpu"


def split_gpus(
    found: int, target: list[int] | None, drafter: list[int] | None, per_replica: int = 1
) -> tuple[list[int], list[int]]:
    """A role that is not given takes the GPUs that the other leaves, or shares if none are left."""
    for flag, gpus in (("--target-gpus", target), ("--drafter-gpus", drafter)):
        if gpus and len(set(gpus)) < len(gpus):
            raise UserError(f"{flag} names a GPU twice: {gpus}.")
        if gpus and max(gpus) >= found:
            raise UserError(f"{flag} names GPU {max(gpus)}, but only 0 to {found - 1} exist.")

    def others(gpus: list[int]) -> list[int]:
        return [gpu for gpu in range(found) if gpu not in gpus] or gpus

    half = min(found, per_replica * max(1, found // 2 // per_replica))
    target = target or (others(drafter) if drafter else list(range(half)))
    return target, drafter or others(target)


def gpus_per_replica(target_bytes: float, gpu_bytes: float) -> int:
    return math.ceil(target_bytes / (0.85 * gpu_bytes))


def group_replicas(gpus: list[int], size: int) -> list[list[int]]:
    if len(gpus) % size:
        raise UserError(
            f"A copy of the target takes {size} GPUs (target.gpus_per_replica), so --target-gpus "
            f"must name a multiple of {size}, not {gpus}."
        )
    return [gpus[first : first + size] for first in range(0, len(gpus), size)]


def place(
    asked: TargetConfig, drafter_gpus: list[int] | None, info: TargetInfo, team: Cluster
) -> Placement:
    """Call before anything starts JAX's back end."""
    if not (memories := _usable_gpus(bool(asked.gpus or drafter_gpus))):
        team.join(None)
        return Placement([[]], jax.devices("cpu"))

    _check_one_cuda_family()
    size = _replica_size(asked, info, memories)
    target, drafter = split_gpus(len(memories), asked.gpus, drafter_gpus, size)
    replicas = group_replicas(target, size)
    # JAX never opens the target's GPUs. On its own it leaves room for torch to deliver features;
    # on a shared one it takes only what it needs.
    shared = bool(set(target) & set(drafter))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", str(not shared).lower())
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95" if shared else "0.8")
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, sorted(drafter))))
    team.join(sorted(drafter))
    try:
        devices = jax.devices("cuda")
    except RuntimeError as error:
        raise _no_gpu(f"JAX found only the CPU ({first_line(error)})") from None
    return Placement(replicas, devices)


def load_alone(asked: TargetConfig, info: TargetInfo) -> Target:
    """One copy of the target, for work that has no drafter."""
    gpus: list[int] = []
    if memories := _usable_gpus(bool(asked.gpus)):
        size = _replica_size(asked, info, memories)
        gpus = group_replicas(split_gpus(len(memories), asked.gpus, None, size)[0], size)[0]
    log.info("target: one copy, on %s", f"GPUs {gpus}" if gpus else "the CPU")
    return Target.load(info, gpus, asked.dtype or ("bf16" if gpus else "fp32"))


def _usable_gpus(named: bool) -> list[int]:
    """The bytes of each GPU. Finding none is an error if some are named or plainly there."""
    cpu_asked = os.environ.get("JAX_PLATFORMS") == "cpu"
    memories = [] if cpu_asked else gpu_memories()
    hidden = cpu_asked or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not memories and (named or (not hidden and Path("/dev/nvidia0").exists())):
        raise _no_gpu("JAX_PLATFORMS=cpu hides them" if cpu_asked else "torch sees none")
    return memories


def _replica_size(asked: TargetConfig, info: TargetInfo, memories: list[int]) -> int:
    size = count_weights(info, 0)[0] * (4 if asked.dtype == "fp32" else 2)
    return asked.gpus_per_replica or gpus_per_replica(size, min(memories))


def _no_gpu(problem: str) -> UserError:
    torch_version = importlib.metadata.version("torch")
    return UserError(
        f"Cannot use GPUs: {problem}. Installed: jax {jax.__version__}, torch {torch_version}. "
        "Install the extra for your driver, `.[cuda12]` or `.[cuda13]`; or, to train on the CPU, "
        "name no GPUs and set JAX_PLATFORMS=cpu."
    )


def _check_one_cuda_family() -> None:
    def installed(name: str) -> bool:
        return any(importlib.metadata.distributions(name=name))

    for library in ("cudnn", "nccl"):
        if installed(f"nvidia-{library}-cu12") and installed(f"nvidia-{library}-cu13"):
            raise UserError(
                f"nvidia-{library}-cu12 and -cu13 are both installed and overwrite each other's "
                "files. Make a fresh environment with just one extra, `.[cuda12]` or `.[cuda13]`."
            )


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has chosen a place for it."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
