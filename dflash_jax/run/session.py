"""What surrounds a run from the moment that it may write: its lock, log, watchdog and clock."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from dflash_jax import frontend
from dflash_jax.errors import Terminated
from dflash_jax.run.clock import WRITING, Clock
from dflash_jax.run.decisions import DecisionLog
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.job import Job
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.runtime.devices import Placement
from dflash_jax.runtime.isolation import keeping_compiled_programs
from dflash_jax.runtime.logfile import logging_to_file, recording_failure
from dflash_jax.runtime.watchdog import Watchdog

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Session:
    folder: RunFolder
    cluster: Cluster
    placement: Placement
    clock: Clock
    decisions: DecisionLog
    watchdog: Watchdog
    stop: threading.Event  # set once the run has been asked to end

    def supervised(self, work: Callable[[], T]) -> T:
        """Runs `work` so that an interrupt sets `stop`, and is raised only once it gives up."""
        with frontend.current().catching_termination():
            return self.watchdog.supervise(work, self.stop)

    def watched(self, work: Callable[[], T], stall_seconds: float) -> T:
        """Runs steps that come before the run's own. `work` calls `after_a_step`."""
        self.watchdog.expect_beats(stall_seconds)
        try:
            result = self.watchdog.supervise(work, self.stop)
        finally:
            self.watchdog.expect_beats(0)
        if self.stop.is_set():  # after the last step
            raise KeyboardInterrupt
        return result

    def after_a_step(self) -> None:
        """There is nothing to save yet, so an interrupt ends the work at once."""
        self.watchdog.beat()
        if self.stop.is_set():
            raise Terminated


@contextlib.contextmanager
def open_session(
    job: Job,
    cluster: Cluster,
    placement: Placement,
    clock: Clock,
    early_log: Sequence[logging.LogRecord],
) -> Iterator[Session]:
    folder = job.folder
    decisions = DecisionLog(folder.clock if cluster.is_leader else None, job.decisions, clock)

    def keep_writing_time() -> None:
        """Chats are kept as they come, so their time is too."""
        if clock.phase == WRITING:
            with contextlib.suppress(OSError):  # a full disk has its own error elsewhere
                decisions.record()

    with contextlib.ExitStack() as stack:
        if cluster.is_leader:
            stack.enter_context(folder.locked())
        cluster.barrier()
        file = stack.enter_context(logging_to_file(folder.log, cluster, early_log))
        watchdog = stack.enter_context(Watchdog(file, folder.path / ".alive", cluster).watching())
        stack.enter_context(recording_failure(file))
        if placement.on_gpu:
            stack.enter_context(keeping_compiled_programs())
        stack.enter_context(clock.ticking(keep_writing_time))
        yield Session(folder, cluster, placement, clock, decisions, watchdog, threading.Event())
