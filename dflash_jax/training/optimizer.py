"""AdamW or Muon with clipping, on each device's shard of the float32 masters."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.drafter.layers import INITIAL_SIZE
from dflash_jax.drafter.weights import Weights, is_hidden_matrix
from dflash_jax.kernels.interface import Kernels
from dflash_jax.training import muon


class Moments(NamedTuple):
    steps: Int[Array, ""]
    mu: Weights  # of the weights that AdamW trains
    nu: Weights
    momenta: muon.Momenta  # of the others
    tap_scales: Float[Array, " taps"] | None = None  # as `tap_scales` found them at the start


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str = "adamw"  # or "muon", for the hidden matrices; the rest always takes AdamW
    weight_decay: float = 0.0  # on matrices only
    clip: float = 1.0  # the largest gradient norm; 0 turns clipping off
    scales_taps: bool = False  # whether `fc` learns as if each tap had been scaled

    def init(self, weights: Weights, masters: Weights) -> Moments:
        alike = muon.names_by_shape(weights) if self.name == "muon" else {}
        momenta = {
            shape: jnp.zeros((len(names), *masters[names[0]].shape))
            for shape, names in alike.items()
        }
        by_adam = {name: w for name, w in masters.items() if not (alike and is_hidden_matrix(name))}
        adam = optax.scale_by_adam().init(by_adam)
        scales = tap_scales(weights["fc.weight"]) if self.scales_taps else None
        return Moments(adam.count, adam.mu, adam.nu, momenta, scales)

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
        count, mu, nu, momenta, scales = moments
        clipped = _by_taps(clipped, scales)
        directions, adam = optax.scale_by_adam().update(
            {name: clipped[name] for name in mu}, optax.ScaleByAdamState(count, mu, nu)
        )
        orthogonal, momenta = muon.directions(clipped, momenta, weights, kernels)
        directions = _by_taps(directions | orthogonal, scales)
        new = Moments(adam.count, adam.mu, adam.nu, momenta, scales)
        moved = {
            name: w - rate * (directions[name] + (self.weight_decay if w.ndim == 2 else 0.0) * w)
            for name, w in masters.items()
        }
        return jax.tree.map(lambda a, b: jnp.where(apply, a, b), (moved, new), (masters, moments))


def tap_scales(fc: Float[Array, "H F"]) -> Float[Array, " taps"]:
    """How many times larger each tap's weights are than the smallest's, and than new ones.

    They are powers of two, so that noise changes none.
    """
    squares = jnp.square(fc.astype(jnp.float32)).reshape(len(fc), -1, len(fc)).mean((0, 2))
    sizes = jnp.maximum(jnp.sqrt(squares), INITIAL_SIZE)
    doublings = jnp.round(jnp.log2(sizes / sizes.min()))
    return jnp.ldexp(1.0, doublings.astype(jnp.int32))


def _by_taps(values: Weights, scales: Float[Array, " taps"] | None) -> Weights:
    """To train W = W'·s as if it were W', the gradient and the update each take a factor s."""
    if scales is None:
        return values
    fc = values["fc.weight"]
    return values | {"fc.weight": fc * jnp.repeat(scales, fc.shape[1] // len(scales))}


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
