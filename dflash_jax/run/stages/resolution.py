"""The stage that derives the settings which depend on the data, and says what they are."""

import dataclasses
import math

from dflash_jax.data.corpus import DataCounts
from dflash_jax.data.growing import GrowingStream
from dflash_jax.errors import UserError
from dflash_jax.formats.serving import serving
from dflash_jax.logs import log
from dflash_jax.planning.arithmetic import weight_count
from dflash_jax.run.job import Job
from dflash_jax.run.loop.pacing import following_epochs, with_stored_schedule
from dflash_jax.run.session import Session
from dflash_jax.run.stages.chats import Written
from dflash_jax.run.stages.tokens import TrainingData
from dflash_jax.run.start import Start
from dflash_jax.runtime.devices import Placement
from dflash_jax.settings.resolve import EPOCHS, ResolvedRun, resolve


def warn_of_settings(job: Job, placement: Placement) -> None:
    """Says what needs no data before the target writes any, which may take half of the run."""
    run = job.likely_run(placement.hardware)
    if caveats := serving(run.plan.spec, run.target.model_type).caveats:
        log.warning("serving: %s", " ".join(caveats))
    if run.config.loss.gamma and run.plan.objective.weighting == "dpace":
        log.warning("loss.gamma has no effect with loss.weighting=dpace")
    if empty := run.plan.packs - run.packs_per_step:
        log.warning(
            f"train.packs_per_step={run.packs_per_step} is no multiple of "
            f"{placement.hardware.devices} devices, so {empty} packs of each step are empty"
        )


def resolve_run(
    job: Job, written: Written, data: TrainingData, start: Start, session: Session
) -> ResolvedRun:
    counts = data.corpus.counts(job.info.config.vocab_size)
    config, stream = written.request.config, data.stream
    if written.paused and isinstance(stream, GrowingStream):
        packs = stream.expected_packs(stream.per_epoch)
        if config.train.minutes:
            packs = min(packs, stream.head.per_epoch + written.paused.affordable)
        packs = max(packs, stream.per_epoch) if math.isfinite(packs) else stream.per_epoch
        counts = dataclasses.replace(counts, packs_per_epoch=math.ceil(packs))
    run = resolve(config, job.info, session.placement.hardware, job.existing, counts)
    run = with_stored_schedule(run, job.decisions)
    if written.paused and not (config.train.minutes or run.epochs) and config.train.steps is None:
        run = following_epochs(run, config.train.epochs or EPOCHS)
    if start.step > run.steps:
        raise UserError(f"The run is at step {start.step}, past train.steps={run.steps}.")
    _describe(run, counts, session.placement)
    return run


def _describe(run: ResolvedRun, counts: DataCounts, placement: Placement) -> None:
    """Logs what was derived."""
    plan, spec, objective, optim = run.plan, run.plan.spec, run.plan.objective, run.config.optim
    chip, devices, on_gpu = placement.hardware
    if spec.vocabulary.tokens:
        covered = spec.vocabulary.rows_of(counts.trained_tokens).sum() / counts.trained_tokens.sum()
        log.info(
            f"vocabulary: {len(spec.vocabulary.tokens)} tokens, which cover {covered:.1%} of the "
            "data. SGLang does not serve that"
        )
    elif run.config.loss.vocabulary != "all":
        drawn = ", drawn for each pack" * objective.sampled
        log.info(f"loss: over {plan.scored_tokens} of the {spec.vocab_size} tokens{drawn}")
    log.info(
        f"recipe: {'+'.join(dict(objective.terms))} with {objective.weighting} weights; "
        f"{optim.name} at {run.peak_rate:g}, {optim.schedule}; "
        f"{'' if run.steps_undecided else f'{run.steps} '}steps of {run.packs_per_step} packs"
    )
    if plan.precision == "fp8" and not plan.fp8_head:
        log.info("precision: with this loss the head runs in bf16")
    log.info(
        f"drafter: {len(spec.windows)} layers, {weight_count(plan) / 1e6:.1f}M weights, block "
        f"{spec.block_size}, taps {list(spec.target_layers)}, mask token {spec.mask_token_id}"
    )
    where = f"GPUs {placement.replicas}" if on_gpu else "cpu"
    for reason in run.passed_over:
        log.info("attention: %s", reason)
    log.info(
        f"devices: drafter on {devices} x {chip.name} in {plan.precision}, "
        f"attention={plan.kernels.name}; "
        f"target on {where if placement.replicas else 'servers'} in "
        f"{run.config.target.precision or run.target_dtype}"
    )
