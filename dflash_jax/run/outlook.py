"""The facts of a finished run that its forecast rests on."""

import math
from collections.abc import Mapping

import numpy as np

from dflash_jax.evaluation.forecast import Finished, forecast
from dflash_jax.run.checkpointer import Best
from dflash_jax.run.clock import TRAINING, WRITING
from dflash_jax.run.job import Job
from dflash_jax.run.metrics import read_metrics
from dflash_jax.run.session import Session
from dflash_jax.settings.resolve import ResolvedRun

_LAST_SHARE = 0.1  # of the logged steps


def outlook(
    job: Job, run: ResolvedRun, best: Best | None, counts: Mapping[str, int], session: Session
) -> list[str]:
    """Nothing for a run that went on from another drafter, whose curve is another."""
    matches = [row["accept"] for row in read_metrics(session.folder.metrics) if row.get("accept")]
    if not (best and matches) or run.config.drafter.init_from:
        return []
    spent = session.clock.spent()
    finished = Finished(
        accept_length=best.accept_length,
        train_match=float(np.mean(matches[int((1 - _LAST_SHARE) * len(matches)) :])),
        drafted=run.plan.spec.drafted,
        tokens=counts["tokens"],
        epochs=run.steps * run.packs_per_step / run.packs_per_epoch,
        useful_share=(spent.get(WRITING, 0) + spent.get(TRAINING, 0)) / max(sum(spent.values()), 1),
        room=_room(job, counts["kept"]),
    )
    return forecast(finished).sentences


def _room(job: Job, rows: int) -> float:
    """The user's limits on the rows would hold for a longer run too, and the clock's would not."""
    request, fit = job.request, job.decisions.fit
    if fit and fit.settings.get("data.max_rows"):
        return math.inf
    if not request.writes:
        return 1
    if prompts := request.prompts:
        most = min(prompts.count_all(), prompts.max_rows or math.inf)
    else:
        most = job.decisions.asked.get("generate.rows") or math.inf
    return max(most / rows, 1)
