"""Averages over the steps between two log lines."""

import time
from typing import Any

import numpy as np

from dflash_jax.data.packs import Pack
from dflash_jax.errors import UserError
from dflash_jax.planning.arithmetic import pack_flops
from dflash_jax.training.plan import StepPlan
from dflash_jax.training.step import Metrics

MAX_BAD_STEPS = 20


class Meter:
    def __init__(self, plan: StepPlan, peak_flops: float | None, skipped: int) -> None:
        self._plan, self._peak_flops = plan, peak_flops
        self.skipped, self._skipped_in_a_row = skipped, 0
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()
        self._steps: list[Metrics] = []
        self._tokens, self._flops = 0, 0.0
        self.waited = 0.0  # seconds that the drafter stood idle for want of features

    def leave_out(self, seconds: float) -> None:
        """Time spent on evaluation or saving, which is not training."""
        self._since += seconds

    def add(self, metrics: Metrics, packs: list[Pack]) -> None:
        self._steps.append(metrics)
        for pack in packs:
            self._tokens += pack.used
            positions = pack.positions[pack.supervised]
            self._flops += pack_flops(self._plan, pack.used, positions)
        broken = bool(metrics.anchors > 0 and not metrics.applied)
        self.skipped += broken
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if broken else 0
        if self._skipped_in_a_row >= MAX_BAD_STEPS:
            raise UserError(
                f"The loss or gradient was not finite for {MAX_BAD_STEPS} steps in a row. Lower "
                "optim.lr, or raise train.precision or target.dtype, and resume."
            )

    def read(self) -> dict[str, Any]:
        seconds = time.perf_counter() - self._since
        applied = [metrics for metrics in self._steps if metrics.applied] or self._steps
        row: dict[str, Any] = {
            name: float(np.mean([getattr(metrics, name) for metrics in applied]))
            for name in ("loss", "accept", "grad_norm")
        }
        row["tokens_per_s"] = self._tokens / seconds
        row["step_ms"] = 1e3 * seconds / len(self._steps)
        row["tflops"] = self._flops / seconds / 1e12
        row["target_wait"] = self.waited / seconds
        if self._peak_flops:
            row["mfu"] = self._flops / seconds / self._peak_flops
        if self.skipped:
            row["skipped_steps"] = self.skipped
        self.restart()
        return row
