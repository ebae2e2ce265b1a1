"""Plain DFlash, and with it the points at which another kind of drafter may differ.

A kind's fields are named after their keys in an export's `config.json`.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.drafter.scoring import Scorer
from dflash_jax.kernels.vocabulary import Scores, greedy_tokens

if TYPE_CHECKING:
    from dflash_jax.drafter.model import Drafter
    from dflash_jax.drafter.spec import DrafterSpec


@dataclasses.dataclass(frozen=True)
class DFlash:
    name: ClassVar[str] = "dflash"
    architectures: ClassVar[tuple[str, ...]] = ("DFlashDraftModel",)  # the first is written
    engines: ClassVar[tuple[str, ...]] = ("vLLM", "SGLang", "dflash")
    method: ClassVar[str] = "dflash"  # the engines' name for its decoding
    block_size: ClassVar[int] = 16
    recipe: ClassVar[dict[str, Any]] = {}  # loss keys whose default is the kind's own
    reads_teacher: ClassVar[bool] = False  # whatever the loss terms are
    independent_slots: ClassVar[bool] = True  # no slot's distribution depends on an earlier token
    reducible: ClassVar[bool] = True  # engines can serve it with a reduced vocabulary

    @property
    def first_slot(self) -> int:
        """The slot that predicts the token after the anchor."""
        return 1

    def config(self, shared: dict[str, Any]) -> dict[str, Any]:
        """The export's config, from the keys that every kind has."""
        return shared | {"dflash_config": shared["dflash_config"] | dataclasses.asdict(self)}

    def check(self, spec: DrafterSpec) -> None:
        """Refuse a shape that this kind cannot take."""

    def wrapper(self, spec: DrafterSpec, rngs: nnx.Rngs) -> Any:
        """A module `wrapper(sublayer, x)` to go around each attention and MLP, or None."""
        return None

    def heads(self, spec: DrafterSpec, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        """Further modules of the drafter, by name."""
        return {}

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """None for the usual start: small random matrices, and norm weights of 1."""
        return np.zeros(shape, np.float32) if name.endswith(".bias") else None

    def counted(self, supervised: Bool[Array, "A S"]) -> Bool[Array, "A S"]:
        return supervised

    def score(self, drafter: Drafter, states: Float[Array, "rows H"], scorer: Scorer) -> Scores:
        return scorer.score(states)

    def choose(
        self,
        drafter: Drafter,
        states: Float[Array, "A S H"],
        head: Float[Array, "V H"],
        anchor_tokens: Int[Array, " A"],
    ) -> Int[Array, "A S"]:
        """The greedy draft, as the target's tokens."""
        rows = greedy_tokens(states.reshape(-1, states.shape[-1]), head)
        return drafter.spec.vocabulary.tokens_at(rows).reshape(states.shape[:2])
