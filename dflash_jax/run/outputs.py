"""All that training writes: the run's settings, checkpoints, export, metrics and report."""

import dataclasses
from collections.abc import Callable, Sequence

from dflash_jax.run.checkpointer import Checkpointer
from dflash_jax.run.clock import SAVING
from dflash_jax.run.metrics import MetricsLog
from dflash_jax.run.session import Session
from dflash_jax.settings.resolve import ResolvedRun


@dataclasses.dataclass(frozen=True)
class Outputs:
    checkpointer: Checkpointer
    metrics: MetricsLog | None  # only the first host has one
    store_settings: Callable[[ResolvedRun], None]
    report: Callable[[ResolvedRun, Sequence[str]], None]  # in the background
    caveats: Sequence[str]  # that go with the acceptance length

    def wait(self, session: Session) -> None:
        """Returns once everything is written, on every host."""
        session.clock.switch(SAVING)
        self.checkpointer.wait()
        session.cluster.barrier()
