"""Where the tokens of one pass through the target belong, and where their past is kept.

A row is a request that is being answered, and holds a slot. A pass takes a run of consecutive
tokens from each of some rows: one to decode, many to prefill. Every run starts at a multiple of
`stride`, so that a kernel's tile never holds tokens of two rows.
"""

from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

PAGE = 32  # tokens whose keys and values are allotted together
PADDING = -1  # as a position


class Layout(NamedTuple):
    positions: Int[Tensor, " T"]
    slots: Int[Tensor, " T"]
    counts: Int[Tensor, " T"]  # a run's length at its first token, and 0 elsewhere
    table: Int[Tensor, "slots pages"]  # each row's pages, in order
    stride: int


class Paged(NamedTuple):
    """A layer's keys or its values. In fp8, each head's peak for a token is fp8's largest value."""

    numbers: Float[Tensor, "pages M PAGE D"]
    peaks: Float[Tensor, "pages M PAGE"] | None = None
