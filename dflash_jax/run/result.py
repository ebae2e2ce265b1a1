"""What a finished run hands back to its caller."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflash_jax.run.folder import RunFolder
from dflash_jax.run.metrics import read_metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A finished run. It can be passed wherever its folder's path can.

    Attributes:
        path: the run folder.
        export: the best drafter, as engines load it.
        step: the optimizer steps that the run has taken.
        accept_length: the export's held-out τ for greedy requests, or None without evaluation.
        best_step: the step that the export is from.
        sampled_accept_length: the same τ at the serving settings, unless those are greedy.
        start_accept_length: `accept_length` of `drafter.init_from`, on the same prompts.
    """

    path: Path
    export: Path
    step: int
    accept_length: float | None
    best_step: int
    sampled_accept_length: float | None = None
    start_accept_length: float | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return read_metrics(RunFolder(str(self.path)).metrics)

    def plot(self) -> "Figure":
        """Draw the curves of report.html."""
        from dflash_jax.plots.curves import plot_curves

        return plot_curves(self.metrics())
