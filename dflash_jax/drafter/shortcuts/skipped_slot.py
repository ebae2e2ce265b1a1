"""The anchor's slot predicts nothing, so in the last layer it is only a key and a value."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import Array, Float

from dflash_jax.drafter.shortcuts.shared_mask import Blocks, SharedMask, each_slot
from dflash_jax.drafter.spec import DrafterSpec

Tree = TypeVar("Tree")

_WORTH_KERNELS = 1024  # hidden size


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OutputSlots:
    """The slots of each block that get a query, and so an output, in one layer."""

    first: int = 0

    def of(self, tree: Tree) -> Tree:
        """Those slots of every [A, B, ...] array."""
        return jax.tree.map(lambda x: x[:, self.first :], tree)

    def project(self, function: Callable[[Array], Array], x: Blocks) -> Float[Array, "A slots n"]:
        """A row-wise function of those slots."""
        if isinstance(x, SharedMask):
            return self.of(each_slot(function, x))
        return function(self.of(x))


def output_slots(spec: DrafterSpec, first_wanted: int, backend: str) -> list[OutputSlots]:
    """Each layer's, when the caller reads the slots from `first_wanted` on.

    Fewer queries need Hopper kernels of their own, which take seconds to compile.
    """
    pays = backend != "hopper" or spec.hidden_size >= _WORTH_KERNELS
    last = OutputSlots(first_wanted if pays and not spec.variant.mixes_slots else 0)
    return [OutputSlots()] * (len(spec.windows) - 1) + [last]
