"""The weights that a run starts from: a checkpoint's, another drafter's, or new ones."""

from typing import Any, NamedTuple

from jax.sharding import Mesh

from dflash_jax.errors import UserError
from dflash_jax.formats import checkpoints
from dflash_jax.formats.checkpoints import CheckpointRecord
from dflash_jax.formats.engine import Stored
from dflash_jax.logs import log
from dflash_jax.run.job import Job
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.training import state


class Start(NamedTuple):
    record: CheckpointRecord | None = None  # of the checkpoint to resume
    arrays: dict[str, Any] | None = None  # of the same, or from the drills
    warm_start: Stored | None = None

    @property
    def step(self) -> int:
        return self.record.step if self.record else 0

    def make_state(self, run: ResolvedRun, mesh: Mesh) -> state.State:
        """A checkpoint's arrays are given up, since they are thrice the drafter in float32."""
        if self.arrays is not None:
            restored = state.state_from_host(run.plan, mesh, self.arrays)
            self.arrays.clear()
            return restored
        if self.warm_start:
            masters = state.place_masters(self.warm_start.weights, mesh)
        else:
            masters = state.random_masters(run.plan.spec, run.config.train.seed, mesh)
        return state.new_state(run.plan, mesh, masters)


def find_start(job: Job) -> Start:
    """The newest checkpoint that can be read comes first."""
    folder = job.folder.checkpoints
    for step in reversed(steps := checkpoints.saved_steps(folder)):
        try:
            _, arrays = checkpoints.read_checkpoint(folder / str(step), ["weights", "optimizer"])
            return Start(checkpoints.read_record(folder / str(step))[1], arrays)
        except checkpoints.Unreadable as error:
            log.warning("%s", error)
    if steps:
        raise UserError(f"No checkpoint in {folder} can be read. Name another --out.")
    return Start(warm_start=job.warm_start)
