"""AdamW with clipping, on each device's shard of the float32 masters, and its learning rate."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from dflash_jax.drafter.weights import Weights


@dataclasses.dataclass(frozen=True)
class AdamW:
    weight_decay: float = 0.0  # on matrices only
    clip: float = 1.0  # the largest gradient norm; 0 turns clipping off

    def init(self, masters: Weights) -> optax.ScaleByAdamState:
        return optax.scale_by_adam().init(masters)

    def update(
        self,
        masters: Weights,
        moments: optax.ScaleByAdamState,
        gradients: Weights,
        norm: Float[Array, ""],
        rate: Float[Array, ""],
        apply: Bool[Array, ""],
    ) -> tuple[Weights, optax.ScaleByAdamState]:
        """The new masters and moments, or the old ones unless `apply`.

        `norm` is that of the whole gradient: optax's own clipping would see only this shard's.
        """
        shrink = self.clip / jnp.maximum(norm, self.clip) if self.clip else 1.0
        clipped = {name: g.astype(jnp.float32) * shrink for name, g in gradients.items()}
        directions, new_moments = optax.scale_by_adam().update(clipped, moments)
        moved = {
            name: w - rate * (directions[name] + (self.weight_decay if w.ndim == 2 else 0.0) * w)
            for name, w in masters.items()
        }
        return jax.tree.map(
            lambda new, old: jnp.where(apply, new, old), (moved, new_moments), (masters, moments)
        )


def learning_rate(step: int, steps: int, peak: float, warmup: float) -> float:
    """The rate of zero-based `step`: linear over the share `warmup` of `steps`, then a cosine."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return peak * (step + 1) / rising
    return peak * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
