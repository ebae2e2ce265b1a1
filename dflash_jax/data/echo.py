"""The order of a run's batches, with data echoing (Choi et al., arXiv 1907.05550).

A batch is used several times while it is in a window of recent ones, so its features are computed
once. Each use draws other anchors. New batches enter at an even pace, which suits a target that
works beside the drafter. The window empties at the end of the data, and the next pass fills it.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Use(NamedTuple):
    batch: int  # counted over all passes
    is_last: bool


def uses(reuse: float, window: int, exists: Callable[[int], bool]) -> Iterator[Use]:
    """Endless, with at most `window` batches between their first use and their last.

    `exists(n)` says whether a pass has a batch n. It is asked only when that would be used next.
    """
    most, numbers = math.ceil(reuse), itertools.count()
    gap = (max(window, 1) - 1) / max(most - 1, 1)
    ages = [int(use * gap) for use in range(most)]  # in new batches
    while True:
        recent = collections.deque[int | None](maxlen=ages[-1] + 1)
        entering = (next(numbers) for _ in itertools.takewhile(exists, itertools.count()))
        for new in itertools.chain(entering, [None] * ages[-1]):
            recent.appendleft(new)
            for use, age in enumerate(ages):
                batch = recent[age] if age < len(recent) else None
                if batch is not None and use < (times := _times(batch, reuse)):
                    yield Use(batch, use + 1 == times)


def _times(batch: int, reuse: float) -> int:
    """Whole numbers whose mean is `reuse`."""
    return min(max(int((batch + 1) * reuse) - int(batch * reuse), 1), math.ceil(reuse))
