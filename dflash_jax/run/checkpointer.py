"""What a run keeps: checkpoints, and an export of its best drafter, written in the background."""

import concurrent.futures
import contextlib
import math
import shutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dflash_jax.config.stored import recipe_notes
from dflash_jax.errors import UserError
from dflash_jax.formats import checkpoints
from dflash_jax.formats.checkpoints import CheckpointRecord
from dflash_jax.formats.engine import HostWeights, Stored, add_notes, read_export, write_export
from dflash_jax.formats.gain import GAIN_KEYS, Gain, Sampled
from dflash_jax.formats.notes import read_notes
from dflash_jax.logs import log
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.metrics import read_metrics
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.training import sharding
from dflash_jax.training.state import State, state_to_host


class Best(NamedTuple):
    step: int
    accept_length: float  # for greedy requests
    sampled: Sampled | None

    @classmethod
    def in_metrics(cls, row: Mapping[str, Any], run: ResolvedRun) -> "Best | None":
        if not (row.get("eval_accept_length") or math.nan) > 0:
            return None
        return cls(row["step"], row["eval_accept_length"], Sampled.in_metrics(row, run.sampler))

    @property
    def as_served(self) -> float:
        """τ at the serving settings, by which a drafter is chosen."""
        return (self.sampled or self).accept_length


class Checkpointer:
    """Every process helps to gather a checkpoint, and only the leader touches the folder.

    Args:
        record: where the run stands as it starts. Later checkpoints change only its counts.
        resumed: whether that is a checkpoint's.
        target_rows: what every export carries of the target's matrices.
        notes: gives what an export says of the data and of the evaluation.
    """

    def __init__(
        self,
        run: ResolvedRun,
        folder: RunFolder,
        cluster: Cluster,
        record: CheckpointRecord,
        resumed: bool,
        target_rows: HostWeights,
        notes: Callable[[], dict[str, Any]],
    ) -> None:
        self._folder, self._cluster = folder, cluster
        self._record, self._target_rows, self._notes = record, target_rows, notes
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpointer")
        self._writes: list[concurrent.futures.Future[None]] = []
        self._saving: concurrent.futures.Future[None] | None = None
        self.best: Best | None = None
        self.gains: list[Gain] = []  # of the best, once they have been estimated
        self.has_export = False
        if resumed and cluster.is_leader:
            self._set_aside_after(record.step)
            self._recover_best(run)

    def start(self, run: ResolvedRun) -> Best | None:
        """How `drafter.init_from` did, unless the run has since been given other prompts."""
        record = self._record
        if not run.config.drafter.init_from or record.first_evaluation != record.evaluation:
            return None
        rows = (row for row in read_metrics(self._folder.metrics) if row["step"] == 0)
        return next(filter(None, (Best.in_metrics(row, run) for row in rows)), None)

    def _recover_best(self, run: ResolvedRun) -> None:
        """The best is the export, once that has been read back, or else a checkpoint."""
        export = self._folder.export
        try:
            read_export(export)
            notes = read_notes(export)
        except UserError as error:
            if export.exists():
                log.warning("%s It is rebuilt from a checkpoint", error)
            self._rebuild_export(run)
            return
        self.has_export = True
        if notes.get("evaluation") == self._record.evaluation and "accept_length" in notes:
            self.best = Best(
                notes["step"], notes["accept_length"], Sampled.read(notes.get("sampled"))
            )
            self.gains = Gain.noted(notes)

    def _rebuild_export(self, run: ResolvedRun) -> None:
        saved = checkpoints.saved_steps(self._folder.checkpoints)
        rows = [row for row in read_metrics(self._folder.metrics) if row["step"] in saved]
        scored = filter(None, (Best.in_metrics(row, run) for row in rows))
        for best in sorted(scored, key=lambda best: -best.as_served):
            path = self._folder.checkpoints / str(best.step)
            with contextlib.suppress(checkpoints.Unreadable):
                if checkpoints.read_record(path)[1].evaluation == self._record.evaluation:
                    masters = checkpoints.read_checkpoint(path, ["weights"])[1]["weights"]
                    weights = {n: w.astype(run.plan.dtype) for n, w in masters.items()}
                    return self._export(run, weights, best.step, best)

    def _set_aside_after(self, resumed_at: int) -> None:
        for step in checkpoints.saved_steps(self._folder.checkpoints):
            if step > resumed_at:
                path = self._folder.checkpoints / str(step)
                aside = path.with_name(f"{step}.unreadable")
                shutil.rmtree(aside, ignore_errors=True)
                log.warning("moved the unreadable checkpoint to %s", path.rename(aside))

    def export_if_best(self, run: ResolvedRun, state: State, step: int, found: Best | None) -> None:
        """Without an acceptance length to go by, the newest weights count as the best."""
        if found is None or self.best is None or found.as_served > self.best.as_served:
            self.wait()
            weights = {name: sharding.to_host(weight) for name, weight in state.weights.items()}
            self._export(run, weights, step, found)

    def _export(
        self, run: ResolvedRun, weights: HostWeights, step: int, found: Best | None
    ) -> None:
        notes = recipe_notes(run.stored_config()) | self._notes()
        notes["target_model_type"] = run.target.model_type
        if adapter := run.target.adapter:
            notes["adapter"] = adapter.notes(notes["target"])
        notes |= {"step": step, "evaluation": self._record.evaluation}
        if found:
            self.best, notes["accept_length"] = found, found.accept_length
            notes |= {"sampled": found.sampled.model_dump()} if found.sampled else {}
        self.has_export, self.gains = True, []
        drafter = Stored(run.plan.spec, weights, self._target_rows)
        self.in_background(write_export, self._folder.export, drafter, notes)

    def note_gains(self, run: ResolvedRun, gains: list[Gain]) -> None:
        self.gains = gains
        notes = {key: gain.model_dump() for key, gain in zip(GAIN_KEYS, gains, strict=False)}
        self.in_background(add_notes, self._folder.export, run.plan.spec, notes)

    def save(self, run: ResolvedRun, state: State, step: int, skipped_steps: int) -> None:
        if self._saving:
            self._saving.result()  # one copy of the state on the host at a time
        record = self._record.model_copy(update={"step": step, "skipped_steps": skipped_steps})
        folder, arrays = self._folder.checkpoints, state_to_host(state)
        best = self.best.step if self.best else None

        def begin() -> Callable[[], None]:
            spec = run.plan.spec
            return checkpoints.begin_checkpoint(folder / str(step), spec, arrays, record)

        # Orbax's collectives must not overtake the step's, so several processes begin at once.
        begun = begin() if self._cluster.processes > 1 else None

        def write() -> None:
            finish = begun or begin()
            finish()
            if self._cluster.is_leader:
                checkpoints.prune(folder, run.config.train.keep_checkpoints, best)

        self._saving = self.in_background(write)

    def in_background(
        self, write: Callable[..., None], *args: Any
    ) -> concurrent.futures.Future[None]:
        """Writes happen one at a time, in order."""
        self._writes.append(self._thread.submit(write, *args))
        return self._writes[-1]

    def raise_failures(self) -> None:
        """Raise what a finished write raised."""
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()

    def wait(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def close(self, wait: bool) -> None:
        self._thread.shutdown(wait)
