"""AdamW or Muon with clipping, on each device's shard of the float32 masters."""

import dataclasses
import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from dflash_jax.drafter.weights import Weights, is_hidden_matrix
from dflash_jax.kernels.interface import Kernels
from dflash_jax.training import muon

# A weight that Muon trains has its momentum in mu, and no nu.
Moments: TypeAlias = optax.ScaleByAdamState


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str = "adamw"  # or "muon", for the hidden matrices; the rest always takes AdamW
    weight_decay: float = 0.0  # on matrices only
    clip: float = 1.0  # the largest gradient norm; 0 turns clipping off

    def init(self, masters: Weights) -> Moments:
        zeros = optax.scale_by_adam().init(masters)
        by_adam = [name for name in masters if self.name == "adamw" or not is_hidden_matrix(name)]
        return zeros._replace(nu={name: jnp.zeros_like(masters[name]) for name in by_adam})

    def update(
        self,
        weights: Weights,
        masters: Weights,
        moments: Moments,
        gradients: Weights,
        norm: Float[Array, ""],
        rate: Float[Array, ""],
        apply: Bool[Array, ""],
        kernels: Kernels,
    ) -> tuple[Weights, Moments]:
        """The new masters and moments, or the old ones unless `apply`. Runs inside `shard_map`.

        `norm` is that of the whole gradient: optax's own clipping would see only this shard's.
        `weights` give the whole shapes and the precision of products.
        """
        shrink = self.clip / jnp.maximum(norm, self.clip) if self.clip else 1.0
        clipped = {name: g.astype(jnp.float32) * shrink for name, g in gradients.items()}
        mu: Weights = moments.mu
        nu: Weights = moments.nu
        by_adam = {name: clipped.pop(name) for name in nu}
        directions, new = optax.scale_by_adam().update(
            by_adam, moments._replace(mu={name: mu[name] for name in nu})
        )
        orthogonal, momenta = muon.directions(clipped, mu, weights, kernels)
        directions, new = directions | orthogonal, new._replace(mu=new.mu | momenta)
        moved = {
            name: w - rate * (directions[name] + (self.weight_decay if w.ndim == 2 else 0.0) * w)
            for name, w in masters.items()
        }
        return jax.tree.map(lambda a, b: jnp.where(apply, a, b), (moved, new), (masters, moments))


_WSD_DECAY = 0.2  # the share of the steps after the warm-up over which wsd falls

# The share of the peak rate, from the share of the steps after the warm-up that are done.
SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "wsd": lambda done: min(1.0, (1 - done) / _WSD_DECAY),
}


def learning_rate(step: float, steps: int, peak: float, warmup: float, schedule: str) -> float:
    """The rate of zero-based `step`: linear over the share `warmup` of `steps`, then falling.

    Optax's schedules would compute it in float32 on a device, queued behind the step in flight.
    """
    rising = math.ceil(warmup * steps)
    if step < rising:
        return peak * min(step + 1, rising) / rising
    return peak * SCHEDULES[schedule]((step - rising) / (steps - rising))
