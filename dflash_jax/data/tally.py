"""Accounting for every row: what was skipped and why, and when that is too much."""

import collections
import dataclasses

from dflash_jax.data.logs.exchanges import FAILED, OTHER_REQUEST
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError
from dflash_jax.logs import log

_SHOWN = 5
_ALWAYS_TOLERATED = 10


@dataclasses.dataclass
class Skipped:
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.counts.items())

    def add(self, place: str, bad: BadRow) -> None:
        self.counts[bad.reason] += 1
        if self.counts[bad.reason] <= _SHOWN:
            log.warning("%s: skipped (%s): %s", place, bad.reason, bad.detail)

    def is_too_many(self, rows: int, max_share: float) -> bool:
        usual = self.counts[FAILED] + self.counts[OTHER_REQUEST]
        return self.counts.total() - usual > max(_ALWAYS_TOLERATED, max_share * (rows - usual))

    def check(self, rows: int, source: object, max_share: float) -> None:
        lost = self.counts.total()
        if self.is_too_many(rows, max_share):
            raise UserError(
                f"{lost:,} of the {rows:,} rows of {source} are unusable ({self}). Mend them, or "
                "raise data.max_skipped."
            )

    def report(self) -> None:
        if self.counts:
            log.warning("skipped rows: %s", self)
