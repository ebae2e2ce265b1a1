"""What a run has compiled: its step, and its evaluation."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from dflash_jax.drafter.objective import Frozen
from dflash_jax.run.loop.batches import Delivery
from dflash_jax.run.loop.validation import Validation
from dflash_jax.training.state import State
from dflash_jax.training.step import Batch, Metrics


@dataclasses.dataclass(frozen=True)
class Step:
    """The compiled step, with the target's matrices that every call of it reads."""

    program: jax.stages.Compiled
    frozen: Frozen

    def __call__(self, state: State, batch: Batch, rate: float) -> tuple[State, Metrics]:
        """Queues one step and returns at once. It uses up `state`."""
        return self.program(state, self.frozen, batch, np.float32(rate))

    def take(self, state: State, delivery: Delivery, rate: float) -> tuple[State, Metrics]:
        """Any refresher comes first, and its metrics are left out."""
        if delivery.refresher:
            state, _ = self(state, delivery.refresher, rate)
        return self(state, delivery.batch, rate)


class Programs(NamedTuple):
    step: Step
    validation: Validation | None  # only the first host has one
