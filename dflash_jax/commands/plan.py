"""`plan`: what a run would need on each split of a host's GPUs, without loading any weights."""

import dataclasses
import itertools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dflash_jax.config.keys import Settings, build
from dflash_jax.data.survey import Survey, survey, survey_prompts
from dflash_jax.errors import UserError
from dflash_jax.planning import job as costs
from dflash_jax.planning.arithmetic import weight_count
from dflash_jax.planning.gpus import GIB, GpuSpec, found_gpu
from dflash_jax.planning.published import PUBLISHED
from dflash_jax.planning.speedup import Engine, lengths_for
from dflash_jax.planning.splits import Advice, BreakEven, Estimate, Plan, Speedup, Split
from dflash_jax.run.job import Job
from dflash_jax.run.request import RunRequest
from dflash_jax.run.stages.settle import settle
from dflash_jax.runtime.isolation import library_defaults
from dflash_jax.servers.command import layer_ids, serve_command
from dflash_jax.settings.architecture import drafter_settings
from dflash_jax.settings.estimator import Estimator, Machine, checkpoint_count, fastest
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.settings.sizes import engine_for
from dflash_jax.target.gpus import gpu_count, gpu_memories, gpu_name
from dflash_jax.target.info import target_of

_LENGTHS = 2, 3, 4, 6  # τ


class Rented(NamedTuple):
    """The machines to plan for. None is what is found here."""

    gpu: tuple[str, GpuSpec] | None  # without any here, an H100
    gpus: int | None  # of each host
    hosts: int
    price: float | None  # of a GPU for an hour


class Traffic(NamedTuple):
    """What the drafter would be served for."""

    concurrencies: Sequence[int]
    context: int | None  # None is that of the data


class _Data(NamedTuple):
    survey: Survey
    is_unwritten: bool
    most_prompts: int | None = None  # that the clock lets a run evaluate on


@library_defaults()
def plan(
    request: RunRequest, rented: Rented, traffic: Traffic, tokens: int | None, exists: bool
) -> Plan:
    """`tokens` stand in for data, which the target has to write unless it `exists`."""
    config = request.config
    named = [*(config.target.gpus or ()), *(config.train.gpus or ())]
    gpus = rented.gpus or max(gpu_count(), max(named, default=0) + 1)
    name, gpu = rented.gpu or found_gpu(gpu_name() or "h100")
    if not rented.gpu and (memories := gpu_memories()):
        gpu = gpu._replace(memory=min(memories))
    machine = Machine(name, gpu, gpus, rented.hosts)
    is_written = request.writes and request.folder.has_checkpoint()
    info = target_of(config.target, with_tokenizer=bool(request.given_data) or is_written)
    if exists:
        request = dataclasses.replace(request.with_settings({"data.answers": "keep"}), writes=False)
    job = settle(request, info, machine, tokens)
    estimator = Estimator(job.config, job.info, machine, job.existing, job.images)
    with tempfile.TemporaryDirectory() as scratch:
        data = _survey(job, estimator, tokens, Path(scratch))
        if job.decisions.fit and job.config.data.eval_prompts is None:
            data = data._replace(most_prompts=job.decisions.fit.eval_prompts)
        return _plan(job, estimator, data, rented.price, traffic)


def _survey(job: Job, estimator: Estimator, tokens: int | None, scratch: Path) -> _Data:
    request, config = job.request, job.config
    is_unwritten = request.writes and not job.earlier
    chat, amount = estimator.chat_tokens(), float(tokens or math.inf)
    if request.given_data or (request.writes and job.earlier):
        encoder = job.info.encoder(config.data, job.info.lengths(config.data).max_length)
        if not is_unwritten:
            pack = estimator.outline.tokens
            return _Data(
                survey(request.data, config.data, encoder, pack, job.reach, scratch), False
            )
        assert request.prompts
        rows, prompt = survey_prompts(request.prompts, encoder)
        chat = estimator.chat_tokens(round(prompt))
        amount = rows * chat
    elif config.generate.rows and not tokens:
        amount = config.generate.rows * chat
    if config.train.minutes and is_unwritten:
        left = 60 * config.train.minutes - costs.loading_seconds(estimator.loaded_bytes)
        amount = min(amount, max(config.train.writing_share * left, 1) * estimator.writing_rate)
    return _Data(estimator.assumed_data(round(amount), chat), is_unwritten)


def _plan(
    job: Job, estimator: Estimator, data: _Data, price: float | None, traffic: Traffic
) -> Plan:
    config, info, machine = job.config, job.info, estimator.machine
    splits = _on_all_splits(estimator, data)
    run, chosen = _on_split(estimator, data, estimator.chosen_split)
    drafter = drafter_settings(run.plan.spec) | {"weights": weight_count(run.plan)}
    if not (info.tokenizer or job.existing):
        drafter["drafter.mask_token_id"] = config.drafter.mask_token_id  # not known yet
    layers, spec = layer_ids(run.plan.taps, info.depth), run.plan.spec
    feature_server = serve_command(config.target, layers, estimator.per_replica)
    context = traffic.context or max(round(data.survey.positions.mean()), 1)
    engine = engine_for(info, spec, machine.gpu, context)
    return Plan(
        card=machine.name,
        gpus=estimator.gpus_in_use,
        hosts=machine.hosts,
        tokens=data.survey.tokens,
        drafter=drafter,
        run=chosen,
        splits=splits,
        best=fastest(splits),
        job=_whole_job(estimator, data, run, chosen, price),
        advice=None if fastest(splits) else _advice(job, estimator, data),
        context=context,
        break_even=_break_even(engine, spec.drafted, traffic.concurrencies),
        speedups=_speedups(engine, spec.drafted, traffic.concurrencies),
        published=PUBLISHED,
        feature_server=feature_server if config.target.servers else None,
    )


def _on_all_splits(estimator: Estimator, data: _Data) -> list[Estimate]:
    return [_on_split(estimator, data, split)[1] for split in estimator.splits]


def _on_split(estimator: Estimator, data: _Data, split: Split) -> tuple[ResolvedRun, Estimate]:
    """The run, with the steps that any time limit leaves, and its estimate."""
    run = estimator.run_on(data.survey, split)
    found, train = estimator.by_steps(run, data.survey, split), run.config.train
    if not train.minutes:
        return run, found
    most = math.inf if train.is_open_ended else run.steps
    prompts = min(run.eval_prompts, data.most_prompts or run.eval_prompts)
    run = dataclasses.replace(run, steps=0, eval_prompts=prompts)
    for _ in range(8):  # evaluations, checkpoints and the reuse of features grow with the steps
        around = estimator.overheads(run, found, data.survey.tokens, data.is_unwritten)
        fitting = (60 * train.minutes - sum(around.values())) / (found["step_ms"] / 1e3)
        run = dataclasses.replace(run, steps=int(np.clip(fitting, 0, most)))
        found = estimator.by_steps(run, data.survey, split)
    return run, found


def _whole_job(
    estimator: Estimator, data: _Data, run: ResolvedRun, found: Estimate, price: float | None
) -> costs.WholeJob:
    train, tokens, machine = run.config.train, data.survey.tokens, estimator.machine
    around = estimator.overheads(run, found, tokens, data.is_unwritten)
    if train.minutes and not run.steps and train.steps != 0:
        raise UserError(
            f"--minutes {train.minutes:g} leaves no time for a step. Give at least "
            f"--minutes {math.ceil(1.5 * sum(around.values()) / 60)}."
        )
    parts = {name: round(x) for name, x in around.items()} | {"training": found["seconds"]}
    hours = sum(parts.values()) / 3600 * estimator.gpus_in_use * machine.hosts
    item = estimator.target.item_bytes * bool(run.config.data.feature_cache)
    kept = min(checkpoint_count(run), train.keep_checkpoints + 2)  # the best, and one being written
    disk = costs.disk_bytes(run.plan, tokens, kept, data.is_unwritten, item)
    return costs.WholeJob(
        parts_seconds={name: parts[name] for name in costs.PARTS},
        seconds=sum(parts.values()),
        gpu_hours=round(hours, 3),
        cost=None if price is None else round(hours * price, 2),
        written_tokens=tokens * data.is_unwritten,
        written_tokens_per_s=round(estimator.writing_rate),
        epochs=round(run.steps * run.packs_per_step / run.packs_per_epoch, 2),
        disk_gib=round(sum(disk.values()) / GIB, 1),
        disk_parts_gib={name: round(size / GIB, 1) for name, size in disk.items()},
    )


def _break_even(engine: Engine, drafted: int, concurrencies: Sequence[int]) -> list[BreakEven]:
    return [
        BreakEven(
            concurrency=n, tokens=tokens, accept_length=round(engine.break_even(n, tokens), 2)
        )
        for n in concurrencies
        for tokens in sorted({min(3, drafted), drafted})
    ]


def _speedups(engine: Engine, drafted: int, concurrencies: Sequence[int]) -> list[Speedup]:
    return [
        Speedup(
            accept_length=length, concurrency=n, tokens=best.tokens, speedup=round(best.speedup, 2)
        )
        for length in _LENGTHS
        if length <= drafted + 1
        for n in concurrencies
        for best in [engine.best(n, lengths_for(length, drafted))]
    ]


def _advice(job: Job, estimator: Estimator, data: _Data) -> Advice | None:
    """The mildest settings that have been found to fit, on these GPUs or else on more."""
    machine = estimator.machine
    for gpus in [machine.gpus, *(n for n in (2, 4, 8, 16) if n > machine.gpus)]:
        for changes in _remedies(estimator, gpus):
            config = build(job.request.settings | changes)
            changed = Estimator(config, job.info, machine._replace(gpus=gpus), job.existing)
            if best := fastest(_on_all_splits(changed, data)):
                return Advice(gpus=gpus, settings=changes, split=best)
    return None


def _remedies(estimator: Estimator, gpus: int) -> list[Settings]:
    config, pack = estimator.config, estimator.outline.tokens
    anchors = estimator.outline.anchors
    fewer = [anchors >> n for n in range(1, 20) if anchors >> n >= 64]
    shorter = [pack >> n for n in range(1, 20) if pack >> n >= 1024]
    usual = estimator.per_replica
    choices: list[list[Settings]] = [
        [
            {"data.pack_tokens": n, "data.max_length": min(n, estimator.info.longest_document)}
            for n in shorter
        ],
        [{"train.anchors": n} for n in fewer],
        [{"target.gpus_per_replica": n} for n in (usual + 1, gpus) if usual < n <= gpus],
        [{"train.packs_per_step": gpus * estimator.machine.hosts}],
        [{"train.remat": True}] * (not config.train.remat),
    ]
    combinations = itertools.product(*([{}, *options] for options in choices))
    return [{k: v for part in parts for k, v in part.items()} for parts in combinations]
