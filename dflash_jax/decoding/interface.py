"""What a decoder is asked for, and how it is driven."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jaxtyping import Float
from torch import Tensor

from dflash_jax.config.sampler import GREEDY, Sampler


@dataclasses.dataclass(eq=False)
class Request:
    """A prompt, and the answer that a decoder appends to. It ends with a stop token or is cut."""

    prompt: list[int]
    limit: int  # the longest answer
    stops: frozenset[int]
    sampler: Sampler = GREEDY  # a plain one, or that of the decoder's `Demand`
    seed: int = 0  # below 2**31
    should_abort: Callable[[list[int]], bool] | None = None  # asked now and then; true cuts it
    owner: Any = None  # for the caller's use
    answer: list[int] = dataclasses.field(default_factory=list)
    wants_features: bool = False
    # Gives those from a position on, if the decoder has them at the end. Call it once, which frees
    # the row's pages.
    take_features: Callable[[int], Float[Tensor, "length F"]] | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def stopped(self) -> bool:
        return bool(self.answer) and self.answer[-1] in self.stops

    def extend(self, tokens: list[int]) -> bool:
        """Take what belongs to the answer. Returns whether it has ended."""
        if not self.stops.isdisjoint(tokens):
            tokens = tokens[: 1 + min(map(tokens.index, self.stops.intersection(tokens)))]
        self.answer += tokens[: self.limit - len(self.answer)]
        return self.stopped or len(self.answer) >= self.limit


class Demand(NamedTuple):
    """The most that a decoder will be asked for, which bounds the memory that it takes."""

    max_length: int  # of a prompt and its answer together
    rows: int | None = None  # answered at once; None is as many as fit
    memory_share: float = 1.0  # of what is free
    sampler: Sampler = GREEDY  # the only one with filters or penalties
    cache_in_fp8: bool = False
    taps: tuple[int, ...] = ()  # whose features requests may want
    most_bytes: float = math.inf  # of each GPU


class Decoder(Protocol):
    """Call `launch` and `collect` in turn. Between them the host is free for other work."""

    description: str
    is_eager: bool  # a round keeps its thread busy

    @property
    def wanted(self) -> int:
        """How many more requests would keep it busy."""

    @property
    def busy(self) -> bool: ...

    def add(self, request: Request) -> None: ...

    def launch(self) -> None: ...

    def collect(self, seconds: float | None = None) -> list[Request]:
        """The requests that have ended. Work that would outlast `seconds` may be cut."""

    def drain(self) -> list[Request]:
        """The requests that `collect` has left, as far as they have got."""
