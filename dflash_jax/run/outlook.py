"""The facts of a finished run that its forecast rests on."""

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
    job: Job, run: ResolvedRun, best: Best | None, tokens: int, session: Session
) -> list[str]:
    """Nothing for a run that went on from another drafter, whose curve is another."""
    matches = [row["accept"] for row in read_metrics(session.folder.metrics) if row.get("accept")]
    if not (best and matches) or run.config.drafter.init_from:
        return []
    spent, fit = session.clock.spent(), job.decisions.fit
    is_sampled = bool(fit and fit.settings.get("data.max_rows"))
    finished = Finished(
        accept_length=best.accept_length,
        train_match=float(np.mean(matches[int((1 - _LAST_SHARE) * len(matches)) :])),
        drafted=run.plan.spec.drafted,
        tokens=tokens,
        epochs=run.steps * run.packs_per_step / run.packs_per_epoch,
        useful_share=(spent.get(WRITING, 0) + spent.get(TRAINING, 0)) / max(sum(spent.values()), 1),
        has_more_data=is_sampled or not job.request.given_data,
    )
    return forecast(finished).sentences
