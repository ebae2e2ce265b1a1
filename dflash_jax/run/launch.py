"""A run from its request to its result: checks, the folder, the data, then the trainer."""

import contextlib
import logging.handlers
import time

from dflash_jax.data.corpus import Corpus, DataCounts, lengths_for
from dflash_jax.data.prepare import fingerprint_of, open_store, read_prompts
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.logs import log, logging_to
from dflash_jax.planning.arithmetic import weight_count
from dflash_jax.run.architecture import find_origin
from dflash_jax.run.checkpointer import Checkpoint, read_newest
from dflash_jax.run.cluster import Cluster
from dflash_jax.run.devices import Placement, place
from dflash_jax.run.isolation import keeping_compiled_programs, library_defaults
from dflash_jax.run.logfile import logging_to_file, recording_failure
from dflash_jax.run.request import RunRequest
from dflash_jax.run.resolve import ResolvedRun, outline_step, resolve
from dflash_jax.run.result import TrainedRun
from dflash_jax.run.trainer import Trainer, TrainingData
from dflash_jax.run.watchdog import Watchdog
from dflash_jax.target.info import TargetInfo, read_target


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
        data = _open_data(request, info, cluster, checkpoint)
        counts = data.corpus.counts(info.config.vocab_size)
        run = resolve(config, info, placement.hardware, origin.spec, counts)
        if checkpoint and checkpoint.record.step > run.steps:
            raise UserError(
                f"The run is at step {checkpoint.record.step}, past train.steps={run.steps}."
            )
        _describe(run, counts, placement)

        with Trainer(run, data, folder, placement, cluster, watchdog) as trainer:
            trainer.start(checkpoint or origin.warm_start)
            best = trainer.train(request.started)

        seconds = time.monotonic() - request.started
        log.info("exported to %s after %.0f s", folder.export, seconds)
        if best:
            log.info("held-out acceptance length: %.3f (step %d)", best.accept_length, best.step)
    return TrainedRun(
        path=folder.path,
        export=folder.export,
        step=run.steps,
        accept_length=best.accept_length if best else None,
        best_step=best.step if best else run.steps,
    )


def _open_data(
    request: RunRequest, info: TargetInfo, cluster: Cluster, checkpoint: Checkpoint | None
) -> TrainingData:
    asked, data, folder = request.config.data, request.data, request.folder
    lengths = lengths_for(asked, info.max_positions)
    encoder = info.encoder(asked.thinking, lengths.max_length)
    fingerprint = fingerprint_of(data, encoder)
    if checkpoint and checkpoint.record.data not in (None, fingerprint):
        raise UserError(
            f"data.path={data}, or the target's tokenizer or template, is not what the run "
            f"{folder.path} was trained on. Name another --out; drafter.init_from can build on it."
        )
    if cluster.is_leader:
        store = open_store(folder.tokens, fingerprint, data, encoder, asked.max_skipped)
        request.keep_rows()
    cluster.barrier()
    if not cluster.is_leader:
        store = TokenStore(folder.tokens)

    corpus = Corpus(store, asked, lengths.pack_tokens, request.config.train.seed)
    prompts = corpus.held_out
    if request.eval_data:
        prompts = read_prompts(request.eval_data, encoder, corpus.eval_prompts)
    stream = corpus.stream
    log.info(
        f"packs: {stream.per_epoch:,} of {stream.size} tokens, {stream.fill:.1%} full; "
        f"{len(prompts)} prompts to evaluate on"
    )
    if not prompts:
        log.warning("with no prompts to evaluate on, the export is the last drafter, not the best")
    return TrainingData(encoder, corpus, prompts)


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
    for reason in run.passed_over:
        log.info("attention: %s", reason)
    log.info(
        f"devices: drafter on {devices} x {chip.name} in {plan.precision}, "
        f"attention={plan.kernels.name}; "
        f"target on {f'GPUs {placement.replicas}' if on_gpu else 'cpu'} in {run.target_dtype}"
    )
