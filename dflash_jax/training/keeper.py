"""What a run keeps: checkpoints, and an export of its best drafter, written in the background."""

import concurrent.futures
import functools
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

from dflash_jax import settings
from dflash_jax.config import Config
from dflash_jax.console import log
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.formats import checkpoints
from dflash_jax.formats.engine import HostWeights, Stored, read_notes, write_export
from dflash_jax.training import sharding
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.state import State, state_to_host

_RECIPE = (
    *("drafter.", "loss.", "optim.", "data.thinking", "data.max_length", "data.pack_tokens"),
    *("train.steps", "train.anchors", "train.packs_per_step", "train.precision", "train.seed"),
)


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


def recipe_notes(config: Config) -> dict[str, Any]:
    """What an export says of how it was trained. It is meant to be shared, so it names no data."""
    recipe = {
        key: value
        for key, value in settings.settings_of(config).items()
        if key.startswith(_RECIPE) and value is not None
    }
    return {"target": config.target.model, "recipe": recipe}


class Keeper:
    """`identity` goes into every checkpoint, and `notes` and `shipped` into every export.

    Every process helps to gather a checkpoint, and only the leader touches the folder.
    """

    def __init__(
        self,
        folder: RunFolder,
        spec: DrafterSpec,
        identity: dict[str, Any],
        keep: int,
        resumed_at: int | None,
        notes: dict[str, Any],
        shipped: HostWeights,
        team: Cluster,
    ) -> None:
        self._folder, self._spec, self._identity = folder, spec, identity
        self._keep, self._notes, self._shipped, self._team = keep, notes, shipped, team
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "keeper")
        self._writes: list[concurrent.futures.Future[None]] = []
        self._saving: concurrent.futures.Future[None] | None = None
        self.saved_at = resumed_at
        self.best: Best | None = None
        if resumed_at is not None and team.leads:
            self._set_aside_after(resumed_at)
            last = read_notes(folder.export) if folder.export.exists() else {}
            if last.get("evaluation") == identity["evaluation"] and "accept_length" in last:
                self.best = Best(last["step"], last["accept_length"])

    def _set_aside_after(self, resumed_at: int) -> None:
        for step in checkpoints.saved_steps(self._folder.checkpoints):
            if step > resumed_at:
                path = self._folder.checkpoints / str(step)
                aside = path.with_name(f"{step}.unreadable")
                shutil.rmtree(aside, ignore_errors=True)
                log.warning("moved the unreadable checkpoint to %s", path.rename(aside))

    def offer(self, state: State, step: int, accept_length: float | None) -> None:
        """Export these weights if they are the best so far, or if there is no score to go by."""
        notes = self._notes | {"step": step, "evaluation": self._identity["evaluation"]}
        if accept_length is not None:
            if self.best is not None and accept_length <= self.best.accept_length:
                return
            self.best = Best(step, accept_length)
            notes["accept_length"] = accept_length
        self.wait()
        weights = {name: sharding.to_host(weight) for name, weight in state.weights.items()}
        self.later(
            write_export, self._folder.export, Stored(self._spec, weights, self._shipped), notes
        )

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

        self._saving = self.later(write)
        self.saved_at = step

    def later(self, function: Callable[..., None], *args: Any) -> concurrent.futures.Future[None]:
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
