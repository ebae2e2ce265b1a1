"""What a run has decided from the clock, and where its time went: the run's `clock.json`."""

import threading
from pathlib import Path
from typing import Any

import pydantic

from dflash_jax import migrations
from dflash_jax.errors import UserError
from dflash_jax.files import read_json, write_json
from dflash_jax.run.clock import Clock
from dflash_jax.settings.fit import Fit


class Decisions(pydantic.BaseModel, frozen=True, defer_build=True, allow_inf_nan=False):
    asked: dict[str, Any] = {}  # the settings that were given
    spent: dict[str, pydantic.NonNegativeFloat] = {}  # seconds, by phase, over all starts
    fit: Fit | None = None
    prompts: str | None = None  # a hash of the data that the target has answered
    writing_seconds: float | None = None  # allowed, over all starts
    written: pydantic.NonNegativeInt | None = None  # chats, once writing is over
    writing_minutes: float | None = None  # of the run that those seconds are a share of
    head_bytes: pydantic.PositiveInt | None = None  # of the chats, if training began on only those
    pack_seconds: pydantic.NonNegativeFloat = 0.0  # that it then took to write a pack
    epochs: float | None = None  # that the schedule follows, while chats are still being written
    grown_at: int | None = None  # the step at which more minutes last wrote more chats
    is_drilled: bool = False  # the drills have caught on, so the steps have refreshers
    minutes: float | None = None  # that the schedule is for
    # Pairs of a step and its place in the schedule. The last has the steps and the schedule's end.
    schedule_knots: list[tuple[pydantic.NonNegativeInt, pydantic.NonNegativeFloat]] = []
    evaluations: pydantic.PositiveInt | None = None  # along that schedule

    @classmethod
    def read(cls, path: Path) -> "Decisions":
        """A run that has no such file has decided nothing."""
        if not path.exists():
            return cls()
        remedy = "Delete the file to decide anew."
        try:
            record = read_json(path)
        except UserError as error:
            raise UserError(f"{error} {remedy}") from None
        try:
            return cls.model_validate(migrations.decisions(record, path))
        except pydantic.ValidationError as error:
            raise UserError(f"{path}: {error.errors()[0]['loc'][0]} is damaged. {remedy}") from None

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": migrations.FORMAT_VERSION, **self.model_dump()})


class DecisionLog:
    """Stores what the stages decide. Nothing is read back from it before the next start.

    With no `path`, as on every host but the first, it stores nothing.
    """

    def __init__(self, path: Path | None, earlier: Decisions, clock: Clock) -> None:
        self._path, self._stored, self._clock = path, earlier, clock
        self._lock = threading.Lock()

    def record(self, **decided: Any) -> None:
        """Writes these fields of `Decisions`, and the time that has been spent so far."""
        with self._lock:
            spent = {name: round(seconds, 2) for name, seconds in self._clock.spent().items()}
            self._stored = self._stored.model_copy(update=decided | {"spent": spent})
            if self._path:
                self._stored.write(self._path)
