"""Ends a run that has stalled or lost a peer, and says why in train.log."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

from dflash_jax.console import log
from dflash_jax.training import cluster
from dflash_jax.training.cluster import Cluster


def dump_stacks(file: IO[str]) -> None:
    print("stacks of all threads:", file=file, flush=True)
    faulthandler.dump_traceback(file)


class Watchdog:
    """Peers show that they live by rewriting a file each in `folder`.

    A process that waits in a collective cannot notice by itself that the other end has gone.
    """

    def __init__(self, file: IO[str], folder: Path, team: Cluster) -> None:
        self._file, self._folder, self._team = file, folder, team
        self._limit: float | None = None
        self._beat = time.monotonic()
        self._heard: dict[int, tuple[str, float]] = {}

    def beat(self) -> None:
        self._beat = time.monotonic()

    def expect_beats(self, seconds: float) -> None:
        """From now on. Start-up has no limit, since a download can take any time."""
        self.beat()
        self._limit = seconds or None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=[stop], name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            if self._limit:
                faulthandler.cancel_dump_traceback_later()

    def _watch(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            if limit := self._limit:
                # Fires only if this thread stops too, as when a stuck call holds the GIL.
                faulthandler.dump_traceback_later(limit + 30, exit=True, file=self._file)
                if time.monotonic() - self._beat > limit:
                    self._end(f"no step finished for {limit:g} s (train.stall_seconds)")
            if self._team.processes > 1:
                self._check_peers()

    def _check_peers(self) -> None:
        now = time.monotonic()
        with contextlib.suppress(OSError):  # a full disk has its own error elsewhere
            self._folder.mkdir(exist_ok=True)
            (self._folder / str(self._team.index)).write_text(str(now))
        for peer in set(range(self._team.processes)) - {self._team.index}:
            sign, since = self._heard.setdefault(peer, ("", now))
            with contextlib.suppress(OSError):
                if (latest := (self._folder / str(peer)).read_text()) != sign:
                    self._heard[peer], since = (latest, now), now
            if now - since > cluster.PEER_TIMEOUT:
                self._end(
                    f"process {peer} has been silent for {cluster.PEER_TIMEOUT} s. It has died, "
                    "or --out is not on a file system that all hosts share"
                )

    def _end(self, cause: str) -> NoReturn:
        log.error("%s", cause)
        print(f"error: {cause}. The same command resumes.", file=sys.stderr, flush=True)
        dump_stacks(self._file)
        os._exit(1)  # the main thread is stuck, so nothing gentler would end the process
