"""Dividing a host's GPUs between the target and the drafter."""

import math

from dflash_jax.errors import UserError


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
