"""When writing has to wind up."""

import dataclasses
import math
import time
from collections.abc import Callable


@dataclasses.dataclass
class Deadline:
    """Whoever has made it may move it."""

    at: float = math.inf  # on the clock `now`
    now: Callable[[], float] = time.monotonic

    @property
    def is_set(self) -> bool:
        return self.at < math.inf

    @property
    def left(self) -> float:
        return max(self.at - self.now(), 0.0)

    @property
    def has_passed(self) -> bool:
        return self.now() > self.at
