"""What a run keeps: checkpoints, and an export of its best drafter, written in the background."""

import concurrent.futures
import functools
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dflash_jax.console import log
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.formats import checkpoints
from dflash_jax.formats.engine import read_notes, write_export
from dflash_jax.training import sharding
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.state import State, state_to_host


class Best(NamedTuple):
    step: int
    accept_length: float


class Saved(NamedTuple):
    """A checkpoint as it was read."""

    record: dict[str, Any]
    arrays: dict[str, Any]


def read_newest(folder: RunFolder) -> Saved | None:
    """The newest checkpoint that can be read."""
    steps = checkpoints.saved_steps(folder.checkpoints)
    for step in reversed(steps):
        path = folder.checkpoints / str(step)
        try:
            _, arrays = checkpoints.read_checkpoint(path, ["weights", "optimizer"])
            return Saved(checkpoints.read_record(path), arrays)
        except checkpoints.Unreadable as error:
            log.warning("%s", error)
    if steps:
        raise UserError(f"No checkpoint in {folder.checkpoints} can be read. Name another --out.")
    return None


class Keeper:
    """`identity` goes into every checkpoint; `embedding` is as `write_export` takes it.

    Every process helps to gather a checkpoint, and only the leader touches the folder.
    """

    def __init__(
        self,
        folder: RunFolder,
        spec: DrafterSpec,
        identity: dict[str, Any],
        keep: int,
        resumed_at: int | None,
        embedding: np.ndarray | None,
        team: Cluster,
    ) -> None:
        self._folder, self._spec, self._identity = folder, spec, identity
        self._keep, self._embedding, self._team = keep, embedding, team
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "keeper")
        self._writes: list[concurrent.futures.Future[None]] = []
        self._saving: concurrent.futures.Future[None] | None = None
        self.saved_at = resumed_at
        self.best: Best | None = None
        if resumed_at is not None and team.leads:
            self._set_aside_after(resumed_at)
            notes = read_notes(folder.export) if folder.export.exists() else {}
            if notes.get("evaluation") == identity["evaluation"] and "accept_length" in notes:
                self.best = Best(notes["step"], notes["accept_length"])

    def _set_aside_after(self, resumed_at: int) -> None:
        for step in checkpoints.saved_steps(self._folder.checkpoints):
            if step > resumed_at:
                path = self._folder.checkpoints / str(step)
                aside = path.with_name(f"{step}.unreadable")
                shutil.rmtree(aside, ignore_errors=True)
                log.warning("moved the unreadable checkpoint to %s", path.rename(aside))

    def offer(self, state: State, step: int, accept_length: float | None) -> None:
        """Export these weights if they are the best so far, or if there is no score to go by."""
        notes = {"step": step, "evaluation": self._identity["evaluation"]}
        if accept_length is not None:
            if self.best is not None and accept_length <= self.best.accept_length:
                return
            self.best = Best(step, accept_length)
            notes["accept_length"] = accept_length
        self.wait()
        weights = {name: sharding.to_host(weight) for name, weight in state.weights.items()}
        self._later(write_export, self._folder.export, self._spec, weights, notes, self._embedding)

    def save(self, state: State, step: int, skipped_steps: int) -> None:
        if step == self.saved_at:
            return
        if self._saving:
            self._saving.result()  # one copy of the state on the host at a time
        record = {"step": step, "skipped_steps": skipped_steps, **self._identity}
        folder = self._folder.checkpoints
        arrays, best = state_to_host(state), self.best.step if self.best else None

        begin = functools.partial(
            checkpoints.begin_checkpoint, folder / str(step), self._spec, arrays, record
        )
        begun = begin() if self._team.processes > 1 else None

        def write() -> None:
            (begun or begin())()
            if self._team.leads:
                checkpoints.prune(folder, self._keep, best)

        self._saving = self._later(write)
        self.saved_at = step

    def _later(self, function: Callable[..., None], *args: Any) -> concurrent.futures.Future[None]:
        self._writes.append(self._thread.submit(function, *args))
        return self._writes[-1]

    def check(self, block: bool = False) -> None:
        """Raise what a finished write raised."""
        while self._writes and (block or self._writes[0].done()):
            self._writes.pop(0).result()

    def wait(self) -> None:
        self.check(block=True)

    def close(self) -> None:
        self._thread.shutdown()
