"""Ends a run that has stalled or lost a peer, and says why in train.log."""

import concurrent.futures
import contextlib
import faulthandler
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

from dflash_jax import frontend
from dflash_jax.errors import Stalled
from dflash_jax.logs import log
from dflash_jax.runtime.cluster import PEER_TIMEOUT, Cluster

T = TypeVar("T")


def dump_stacks(file: IO[str]) -> None:
    print("stacks of all threads:", file=file, flush=True)
    faulthandler.dump_traceback(file)


class Watchdog:
    """Peers show that they live by rewriting a file each in `folder`.

    A process that waits in a collective cannot notice by itself that the other end has gone.
    """

    def __init__(self, file: IO[str], folder: Path, cluster: Cluster) -> None:
        self._file, self._folder, self._cluster = file, folder, cluster
        self._limit: float | None = None
        self._beat = time.monotonic()
        self._heard: dict[int, tuple[str, float]] = {}
        self._stalled: concurrent.futures.Future[None] = concurrent.futures.Future()

    def beat(self) -> None:
        self._beat = time.monotonic()

    def expect_beats(self, seconds: float) -> None:
        """Limits the time between beats. Start-up has none, since a download can take any time."""
        self.beat()
        self._limit = seconds or None

    @contextlib.contextmanager
    def watching(self) -> Iterator["Watchdog"]:
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=[stop], name="watchdog", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def supervise(self, loop: Callable[[], T], stop: threading.Event) -> T:
        """Run `loop` on a thread of its own, and wait for it.

        That leaves this thread free to raise `Stalled`, and keeps an interrupt from landing inside
        a step. The first interrupt sets `stop`, and is raised once the loop gives up; a loop that
        runs to its end returns as usual. A second one is raised at once.
        """
        ended: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            try:
                ended.set_result(loop())
            except BaseException as error:
                ended.set_exception(error)

        def wait() -> None:
            # In short waits, since a signal that lands on another thread does not wake this one.
            while not (concurrent.futures.wait([ended], 0.05).done or self._stalled.done()):
                pass
            (ended if ended.done() else self._stalled).result()

        try:
            threading.Thread(target=run, name="trainer", daemon=True).start()
            wait()
        except KeyboardInterrupt as interrupt:
            if ended.done():
                raise
            stop.set()
            try:
                wait()
            except KeyboardInterrupt:
                if not ended.done():
                    frontend.current().abort("interrupted before the run was saved", 130)
                raise interrupt from None
        return ended.result()

    def _watch(self, stop: threading.Event) -> None:
        limit = None
        while not (stop.wait(1) or self._stalled.done()):
            before, limit = limit, self._limit
            if limit or before:
                # Fires only if this thread stops too, as when a stuck call holds the GIL.
                frontend.current().set_deadline(limit and limit + 30, self._file)
            if limit and time.monotonic() - self._beat > limit:
                self._end(f"no step finished for {limit:g} s (train.stall_seconds)")
            if self._cluster.processes > 1:
                self._check_peers()
        if limit:
            frontend.current().set_deadline(None, self._file)

    def _check_peers(self) -> None:
        now = time.monotonic()
        with contextlib.suppress(OSError):  # a full disk has its own error elsewhere
            self._folder.mkdir(exist_ok=True)
            (self._folder / str(self._cluster.index)).write_text(str(now))
        for peer in set(range(self._cluster.processes)) - {self._cluster.index}:
            sign, since = self._heard.setdefault(peer, ("", now))
            with contextlib.suppress(OSError):
                if (latest := (self._folder / str(peer)).read_text()) != sign:
                    self._heard[peer], since = (latest, now), now
            if now - since > PEER_TIMEOUT:
                self._end(
                    f"process {peer} has been silent for {PEER_TIMEOUT} s. It has died, "
                    "or --out is not on a file system that all hosts share"
                )

    def _end(self, cause: str) -> None:
        if self._stalled.done():
            return
        log.error("%s", cause)
        dump_stacks(self._file)
        message = f"{cause}. The same command resumes."
        frontend.current().abort(message)
        self._stalled.set_exception(Stalled(message))
