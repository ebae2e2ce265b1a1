"""A run from its request to its result: checks, the folder, the data, then the trainer."""

import contextlib
import logging.handlers
import math
import time

from dflash_jax.config.schema import Config
from dflash_jax.data.corpus import DataCounts
from dflash_jax.errors import UserError
from dflash_jax.formats.serving import serving
from dflash_jax.logs import log, logging_to
from dflash_jax.planning.arithmetic import weight_count
from dflash_jax.run.architecture import find_origin
from dflash_jax.run.checkpointer import read_newest
from dflash_jax.run.cluster import Cluster
from dflash_jax.run.devices import Placement, place
from dflash_jax.run.inputs import open_data
from dflash_jax.run.isolation import keeping_compiled_programs, library_defaults
from dflash_jax.run.logfile import logging_to_file, recording_failure
from dflash_jax.run.metrics import read_metrics
from dflash_jax.run.request import RunRequest
from dflash_jax.run.resolve import ResolvedRun, outline_step, resolve
from dflash_jax.run.result import TrainedRun
from dflash_jax.run.trainer import Trainer
from dflash_jax.run.watchdog import Watchdog
from dflash_jax.target.info import read_target
from dflash_jax.training.optimizer import learning_rate


@library_defaults()
def train(request: RunRequest, cluster: Cluster) -> TrainedRun:
    config, folder = request.config, request.folder
    # Nothing is written until the settings are known to work. Meanwhile log lines wait here.
    with logging_to(early := logging.handlers.BufferingHandler(10_000)):
        info = read_target(config.target.model, config.target.trust_remote_code)
        placement = place(config.target, config.train.gpus, info, cluster)
        origin = find_origin(config.drafter, folder, info)
        outline_step(config, info, placement.hardware, origin.spec)
        records = list(early.buffer)

    with contextlib.ExitStack() as stack:
        if cluster.is_leader:
            stack.enter_context(folder.locked())
        cluster.barrier()
        file = stack.enter_context(logging_to_file(folder, cluster, records))
        watchdog = stack.enter_context(Watchdog(file, folder.path / ".alive", cluster).watching())
        stack.enter_context(recording_failure(file))
        if placement.on_gpu:
            stack.enter_context(keeping_compiled_programs())

        checkpoint = read_newest(folder)
        data = open_data(request, info, cluster, checkpoint.record if checkpoint else None)
        counts = data.corpus.counts(info.config.vocab_size)
        run = resolve(config, info, placement.hardware, origin.spec, counts)
        if checkpoint and checkpoint.record.step > run.steps:
            raise UserError(
                f"The run is at step {checkpoint.record.step}, past train.steps={run.steps}."
            )
        _describe(run, counts, placement)
        if checkpoint:
            _warn_of_a_jump(run, folder.stored_config(), checkpoint.record.step)
        elif cluster.is_leader:
            folder.set_export_aside()
        cluster.barrier()  # all have read the stored config before the leader replaces it

        with Trainer(run, data, folder, placement, cluster, watchdog) as trainer:
            trainer.start(checkpoint or origin.warm_start)
            best = trainer.train(request.started)

        seconds = time.monotonic() - request.started
        log.info("exported to %s after %.0f s", folder.export, seconds)
        if best and best.step == 0 < run.steps:
            lengths = [row.get("eval_accept_length") for row in read_metrics(folder.metrics)]
            log.warning(
                f"training did not help: the acceptance length went from {best.accept_length:.3f} "
                f"to {[*filter(None, lengths)][-1]:.3f}, so the export is the starting drafter"
            )
        if best:
            log.info("held-out acceptance length: %.3f (step %d)", best.accept_length, best.step)
    return TrainedRun(
        path=folder.path,
        export=folder.export,
        step=run.steps,
        accept_length=best.accept_length if best else None,
        best_step=best.step if best else run.steps,
    )


def _warn_of_a_jump(run: ResolvedRun, before: Config, step: int) -> None:
    """The schedule spans the whole run, so another length or rate moves the present rate too."""
    optim, steps = before.optim, before.train.steps or 0
    if not (optim.lr and 0 < step < run.steps and step <= steps):
        return
    was = learning_rate(step - 1, steps, optim.lr, optim.warmup, optim.schedule)
    if not math.isclose(was, run.learning_rate(step - 1), rel_tol=0.2):
        log.warning(
            f"the learning rate jumps from {was:.2e} to {run.learning_rate(step):.2e}, since the "
            f"schedule is laid anew over {run.steps} steps. Set optim.lr to soften that"
        )


def _describe(run: ResolvedRun, counts: DataCounts, placement: Placement) -> None:
    """Log what was derived."""
    plan, spec, objective, optim = run.plan, run.plan.spec, run.plan.objective, run.config.optim
    chip, devices, on_gpu = placement.hardware
    if spec.vocabulary.tokens:
        covered = spec.vocabulary.rows_of(counts.trained_tokens).sum() / counts.trained_tokens.sum()
        log.info(
            f"vocabulary: {len(spec.vocabulary.tokens)} tokens, which cover {covered:.1%} of the "
            "data. Only vLLM serves that"
        )
    elif run.config.loss.vocabulary == "seen":
        scored = objective.vocabulary.size(spec.vocab_size)
        log.info(f"loss: over {scored} of the {spec.vocab_size} tokens")
    log.info(
        f"recipe: {'+'.join(dict(objective.terms))} with {objective.weighting} weights; "
        f"{optim.name} at {run.peak_rate:g}, {optim.schedule}; "
        f"{run.steps} steps of {run.packs_per_step} packs"
    )
    if run.config.loss.gamma and objective.weighting == "dpace":
        log.warning("loss.gamma has no effect with loss.weighting=dpace")
    if empty := plan.packs - run.packs_per_step:
        log.warning(
            f"train.packs_per_step={run.packs_per_step} is no multiple of {devices} devices, so "
            f"{empty} packs of each step are empty"
        )
    if plan.precision == "fp8" and not plan.fp8_head:
        log.info("precision: this loss needs finer logits than fp8's, so the head runs in bf16")
    log.info(
        f"drafter: {len(spec.windows)} layers, {weight_count(plan) / 1e6:.1f}M weights, block "
        f"{spec.block_size}, taps {list(spec.target_layers)}, mask token {spec.mask_token_id}"
    )
    if caveats := serving(spec, run.target.model_type).caveats:
        log.warning("serving: %s", " ".join(caveats))
    for reason in run.passed_over:
        log.info("attention: %s", reason)
    log.info(
        f"devices: drafter on {devices} x {chip.name} in {plan.precision}, "
        f"attention={plan.kernels.name}; "
        f"target on {f'GPUs {placement.replicas}' if on_gpu else 'cpu'} in {run.target_dtype}"
    )
