"""The residual stream as two terms, so that one kernel both adds an update and takes the norm."""

import dataclasses

import jax
from jaxtyping import Array, Float

from dflash_jax.drafter.layers import RMSNorm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residual:
    """Stands for `x + update`. The sum is formed by the next norm."""

    x: Float[Array, "A slots H"]
    update: Float[Array, "A slots H"] | None = None

    def __add__(self, update: Float[Array, "A slots H"]) -> "Residual":
        assert self.update is None, "a norm comes between any two updates"
        return Residual(self.x, update)

    def through(self, norm: RMSNorm) -> tuple["Residual", Float[Array, "A slots H"]]:
        """The stream, and its norm."""
        total, normed = norm.of_sum(self.x, self.update)
        return Residual(total), normed
