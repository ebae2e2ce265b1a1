"""What a job would need on each split of a host's GPUs, from configs and a sample of any data."""

import dataclasses
import itertools
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

from dflash_jax.config.keys import Settings, build
from dflash_jax.config.schema import Config
from dflash_jax.data.survey import Survey, assumed_survey, survey, survey_prompts
from dflash_jax.errors import UserError
from dflash_jax.planning import job
from dflash_jax.planning.arithmetic import weight_count
from dflash_jax.planning.cards import GIB, Card
from dflash_jax.planning.decoding import Decoding
from dflash_jax.planning.speedup import CONCURRENCIES, Engine
from dflash_jax.planning.splits import Advice, BreakEven, Estimate, Plan, Split, all_splits
from dflash_jax.run.architecture import drafter_settings, find_origin
from dflash_jax.run.best import best_settings
from dflash_jax.run.gain import found_card
from dflash_jax.run.isolation import library_defaults
from dflash_jax.run.pacing import EVALUATIONS
from dflash_jax.run.request import RunRequest
from dflash_jax.run.resolve import Hardware, ResolvedRun, outline_step, resolve
from dflash_jax.run.splitting import (
    Splitter,
    fastest,
    hardware_of,
    replica_size,
    step_estimate,
    target_size,
)
from dflash_jax.target.handoff import gpu_count, gpu_name
from dflash_jax.target.info import target_of
from dflash_jax.target.served.command import layer_ids, serve_command
from dflash_jax.target.size import decoding_counts


class Machines(NamedTuple):
    card: tuple[str, Card] | None  # None is the one that is found, or else an H100
    gpus: int | None  # of each host
    hosts: int
    price: float | None  # of a GPU for an hour


@library_defaults()
def forecast(request: RunRequest, machines: Machines, tokens: int | None, exists: bool) -> Plan:
    """`tokens` stand in for data, which the target has to write unless it `exists`."""
    config = request.config
    named = [*(config.target.gpus or ()), *(config.train.gpus or ())]
    machines = machines._replace(
        card=machines.card or found_card(gpu_name() or "h100"),
        gpus=machines.gpus or max(gpu_count(), max(named, default=0) + 1),
    )
    with tempfile.TemporaryDirectory() as scratch:
        return _Forecast(request, machines, tokens, exists, Path(scratch)).plan()


class _Forecast:
    def __init__(
        self,
        request: RunRequest,
        machines: Machines,
        tokens: int | None,
        exists: bool,
        scratch: Path,
    ) -> None:
        assert machines.card and machines.gpus
        (self._card_name, self._card), self._gpus = machines.card, machines.gpus
        self._hosts, self._price = machines.hosts, machines.price
        self._is_written = request.writes and request.folder.has_checkpoint()
        self._writes = request.writes and not (self._is_written or exists)
        reads = bool(request.given_data) or self._is_written
        self._info = target_of(request.config.target, reads)
        # No estimate depends on the back end, and this machine's jax need not be the run's.
        self._settings = request.settings | {"train.attention": "xla"}
        self._settings |= best_settings(request.settings, self._info)
        self._config = config = build(self._settings)
        self._existing = find_origin(config.drafter, request.folder, self._info).spec
        outline, _ = outline_step(config, self._info, self._hardware(1), self._existing)
        self._target = target_size(config.target, self._info, outline)
        self._decoding = Decoding(**decoding_counts(self._info))

        self._per_replica = size = replica_size(config.target, self._info, self._card.memory)
        item = self._target.item_bytes
        replicas = max(len(config.target.gpus or range(self._gpus)) // size, 1)  # of the first host
        stored = 1 if self._info.in_fp8 else None
        loaded = dataclasses.replace(self._decoding, shared_bytes=stored, expert_bytes=stored)
        self._writing_rate = replicas * job.written_per_second(loaded, self._card, size, item)
        self._data = self._survey(request, tokens, outline.tokens, scratch)

    def _survey(self, request: RunRequest, tokens: int | None, pack: int, scratch: Path) -> Survey:
        config, info = self._config, self._info
        longest = info.lengths(config.data).max_length
        answer = min(job.ANSWER_TOKENS, config.generate.max_new_tokens)
        chat, amount = min(job.PROMPT_TOKENS + answer, longest), float(tokens or math.inf)
        if request.given_data or self._is_written:
            encoder = info.encoder(config.data, longest)
            if not self._writes:
                return survey(request.data, config.data, encoder, pack, scratch)
            assert request.prompts
            rows, prompt = survey_prompts(request.prompts, encoder)
            chat = min(round(prompt) + answer, longest)
            amount = rows * chat
        elif config.generate.rows and not tokens:
            amount = config.generate.rows * chat
        if config.train.minutes and self._writes:
            left = 60 * config.train.minutes - job.loading_seconds(self._target)
            amount = min(amount, max(config.train.writing_share * left, 1) * self._writing_rate)
        return assumed_survey(round(amount), chat, config.data, pack, info.config.vocab_size)

    def plan(self) -> Plan:
        config, data = self._config, self._data
        splitter = Splitter(config, self._info, (self._card_name, self._card), self._hosts)
        for_target, for_drafter = splitter.choose(self._gpus)
        shared = bool(set(for_target) & set(for_drafter))
        chosen = Split(len(for_target), len(for_drafter), shared, self._per_replica, self._hosts)
        estimates = self._estimates(config, self._gpus)
        best, run = fastest(estimates), self._resolved(config, chosen)
        drafter = drafter_settings(run.plan.spec) | {"weights": weight_count(run.plan)}
        if not (self._info.tokenizer or self._existing):
            drafter["drafter.mask_token_id"] = config.drafter.mask_token_id  # not known yet
        own = self._estimate(run, chosen)
        return Plan(
            card=self._card_name,
            gpus=self._gpus,
            hosts=self._hosts,
            tokens=data.tokens,
            drafter=drafter,
            run=own,
            splits=estimates,
            best=best,
            job=self._job(run, own),
            advice=None if best else self._advice(),
            break_even=self._break_even(run),
            feature_server=serve_command(config.target, layer_ids(run.plan.taps, self._info.depth))
            if config.target.servers
            else None,
        )

    def _hardware(self, devices: int) -> Hardware:
        return hardware_of((self._card_name, self._card), devices)

    def _resolved(self, config: Config, split: Split) -> ResolvedRun:
        hardware = self._hardware(split.drafter_gpus * split.hosts)
        return resolve(config, self._info, hardware, self._existing, self._data.counts)

    def _estimates(self, config: Config, gpus: int) -> list[Estimate]:
        size = config.target.gpus_per_replica or self._per_replica
        splits = all_splits(gpus, size, self._hosts)
        return [self._estimate(self._resolved(config, split), split) for split in splits]

    def _estimate(self, run: ResolvedRun, split: Split) -> Estimate:
        train, positions = run.config.train, self._data.positions

        def with_steps(steps: int) -> Estimate:
            return step_estimate(run, split, self._card, self._target, positions, steps)

        found = with_steps(run.steps)
        if not train.minutes:
            return found
        steps, step_seconds = 0, found["step_ms"] / 1e3
        for _ in range(3):  # evaluations and checkpoints grow with the steps
            left = 60 * train.minutes - sum(self._around(run, found, steps).values())
            steps = max(int(left / step_seconds), 0)
        return with_steps(steps if train.is_open_ended else min(steps, run.steps))

    def _around(self, run: ResolvedRun, found: Estimate, steps: int) -> dict[str, float]:
        """The seconds of all but the steps."""
        plan, config, tokens = run.plan, run.config, self._data.tokens
        evaluations = 1 + math.ceil(steps / config.train.eval_every)
        evaluations += EVALUATIONS * bool(config.train.minutes)
        evaluated = run.eval_prompts * min(config.data.eval_tokens, run.max_length)
        return {
            "start": job.start_seconds(self._target, tokens, not found["eager_target"]),
            "answers": self._writes * tokens / self._writing_rate,
            "features": found["features_seconds"],
            "evaluation": job.evaluation_seconds(plan, self._card, evaluated, evaluations),
            "saving": _checkpoints(run, steps) * job.pause_seconds(plan)
            + job.closing_seconds(plan),
        }

    def _job(self, run: ResolvedRun, found: Estimate) -> job.Job:
        plan, config, steps, tokens = run.plan, run.config, found["steps"], self._data.tokens
        if config.train.minutes and not steps and config.train.steps != 0:
            least = math.ceil(1.5 * sum(self._around(run, found, 0).values()) / 60)
            raise UserError(
                f"--minutes {config.train.minutes:g} leaves no time for a step. Give at least "
                f"--minutes {least}."
            )
        around = {name: round(x) for name, x in self._around(run, found, steps).items()}
        parts = around | {"training": found["seconds"]}
        hours = sum(parts.values()) / 3600 * self._gpus * self._hosts
        item = self._target.item_bytes * bool(config.data.feature_cache)
        most = config.train.keep_checkpoints + 2  # the best, and one being written
        kept = min(_checkpoints(run, steps), most)
        disk = job.disk_bytes(plan, tokens, kept, self._writes, item)
        return job.Job(
            parts_seconds={name: parts[name] for name in job.PARTS},
            seconds=sum(parts.values()),
            gpu_hours=round(hours, 3),
            cost=None if self._price is None else round(hours * self._price, 2),
            written_tokens=tokens * self._writes,
            written_tokens_per_s=round(self._writing_rate),
            epochs=round(steps * run.packs_per_step / self._data.counts.packs_per_epoch, 2),
            disk_gib=round(sum(disk.values()) / GIB, 1),
            disk_parts_gib={name: round(size / GIB, 1) for name, size in disk.items()},
        )

    def _break_even(self, run: ResolvedRun) -> list[BreakEven]:
        spec, context = run.plan.spec, round(self._data.positions.mean())
        engine = Engine(self._decoding, Decoding.of_drafter(spec), self._card, context)
        return [
            BreakEven(
                concurrency=n, tokens=tokens, accept_length=round(engine.break_even(n, tokens), 2)
            )
            for n in CONCURRENCIES
            for tokens in sorted({min(3, spec.drafted), spec.drafted})
        ]

    def _advice(self) -> Advice | None:
        """The mildest settings that have been found to fit, on these GPUs or else on more."""
        for gpus in [self._gpus, *(n for n in (2, 4, 8, 16) if n > self._gpus)]:
            for changes in self._remedies(gpus):
                if best := fastest(self._estimates(build(self._settings | changes), gpus)):
                    return Advice(gpus=gpus, settings=changes, split=best)
        return None

    def _remedies(self, gpus: int) -> list[Settings]:
        config, pack = self._config, self._info.lengths(self._config.data).pack_tokens
        fewer = [config.train.anchors >> n for n in range(1, 20) if config.train.anchors >> n >= 64]
        shorter = [pack >> n for n in range(1, 20) if pack >> n >= 1024]
        usual = self._per_replica
        choices: list[list[Settings]] = [
            [
                {"data.pack_tokens": n, "data.max_length": min(n, self._info.longest_document)}
                for n in shorter
            ],
            [{"train.anchors": n} for n in fewer],
            [{"target.gpus_per_replica": n} for n in (usual + 1, gpus) if usual < n <= gpus],
            [{"train.packs_per_step": gpus * self._hosts}],
            [{"train.remat": True}] * (not config.train.remat),
        ]
        combinations = itertools.product(*([{}, *options] for options in choices))
        return [{k: v for part in parts for k, v in part.items()} for parts in combinations]


def _checkpoints(run: ResolvedRun, steps: int) -> int:
    train = run.config.train
    if not train.minutes:
        return math.ceil(steps / train.save_every)
    return steps // train.save_every + job.checkpoints_within(run.plan, 60 * train.minutes)
