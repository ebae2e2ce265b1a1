"""The cost model of `planning/`, applied to one config, target and machine.

The split of the GPUs, what suits a time limit and all that `plan` prints come from here.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dflash_jax.config.keys import build, settings_of
from dflash_jax.config.schema import Config
from dflash_jax.config.values import addresses_in
from dflash_jax.data.survey import MUCH_DATA, Survey, assumed_survey
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.kernels.backends import Chip
from dflash_jax.planning import job
from dflash_jax.planning.arithmetic import pack_flops
from dflash_jax.planning.decoding import Decoding
from dflash_jax.planning.gpus import GpuSpec
from dflash_jax.planning.images import Images, ImageSeconds, image_seconds
from dflash_jax.planning.memory import TargetSize, jax_share
from dflash_jax.planning.placement import split_gpus
from dflash_jax.planning.speedup import engine_gpus
from dflash_jax.planning.splits import Estimate, Split, all_splits, estimate
from dflash_jax.planning.timing import drafter_seconds, target_seconds
from dflash_jax.settings.resolve import ResolvedRun, decoder_supplies, outline_step, resolve
from dflash_jax.settings.sizes import replica_size, target_size
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.size import decoding_counts
from dflash_jax.training.plan import Hardware, StepPlan


class Machine(NamedTuple):
    name: str  # of its kind of GPU
    gpu: GpuSpec
    gpus: int  # of each host; a CPU counts as one
    hosts: int
    is_known: bool = True  # or else the figures are another GPU's


class Estimator:
    """`existing` is the drafter that the run goes on from, if any."""

    def __init__(
        self,
        config: Config,
        info: TargetInfo,
        machine: Machine,
        existing: DrafterSpec | None,
        images: Images | None = None,
    ) -> None:
        # No estimate depends on the back end, and this machine's jax need not be the run's.
        self.config = build(settings_of(config) | {"train.attention": "xla"})
        self.info, self.machine, self._existing = info, machine, existing
        self.images = images or Images()

    @functools.cached_property
    def outline(self) -> StepPlan:
        return outline_step(self.config, self.info, self._hardware(1), self._existing)[0]

    @functools.cached_property
    def target(self) -> TargetSize:
        return target_size(self.config.target, self.info, self.outline)

    @property
    def servers(self) -> int:
        """The number of `target.servers`."""
        return len(addresses_in(self.config.target.servers))

    @functools.cached_property
    def per_replica(self) -> int:
        """The GPUs of one copy of the target."""
        if self.servers:
            weights = Decoding(**decoding_counts(self.info)).weight_bytes(self.target.item_bytes)
            return self.config.target.gpus_per_replica or engine_gpus(weights, self.machine.gpu)
        return max(replica_size(self.config.target, self.info, self.machine.gpu.memory), 1)

    @functools.cached_property
    def chosen_gpus(self) -> tuple[list[int], list[int]]:
        """The target's GPUs and the drafter's: those named, or else the fastest split that fits."""
        named, found = (self.config.target.gpus, self.config.train.gpus), self.machine.gpus
        if found == 1 or any(named):
            return split_gpus(found, *named, self.per_replica)
        estimates = (self.by_steps(*self.assumed_run(split), split) for split in self.splits)
        if not (best := fastest(estimates)):
            return split_gpus(found, None, None, self.per_replica)
        return list(range(best["target_gpus"])), list(range(found - best["drafter_gpus"], found))

    @property
    def chosen_split(self) -> Split:
        """Servers come on top of the host's GPUs, if they would leave the drafter none."""
        if served := self.servers * self.per_replica:
            drafting = len(self.config.train.gpus or ()) or max(self.machine.gpus - served, 1)
            return Split(served, drafting, False, self.per_replica, self.machine.hosts)
        target, drafter = self.chosen_gpus
        shared = bool(set(target) & set(drafter))
        return Split(len(target), len(drafter), shared, self.per_replica, self.machine.hosts)

    @property
    def splits(self) -> list[Split]:
        if not self.servers:
            return all_splits(self.machine.gpus, self.per_replica, self.machine.hosts)
        every = all_splits(self.gpus_in_use, self.per_replica, self.machine.hosts)
        return [x for x in every if not (x.shared or x.target_gpus % self.per_replica)]

    @property
    def gpus_in_use(self) -> int:
        """Of each host."""
        split = self.chosen_split
        return split.target_gpus + split.drafter_gpus if self.servers else self.machine.gpus

    @functools.cached_property
    def writing_rate(self) -> float:
        """Tokens of chats a second, from all replicas of the first host."""
        gpus = len(self.config.target.gpus or range(self.machine.gpus))
        return (self.servers or max(gpus // self.per_replica, 1)) * self._replica_writing_rate

    @functools.cached_property
    def _replica_writing_rate(self) -> float:
        target = Decoding(**decoding_counts(self.info))
        if in_fp8 := self.info.in_fp8 and not self.servers:
            target = dataclasses.replace(target, shared_bytes=1, expert_bytes=1)
        elif not self.servers:
            target = dataclasses.replace(target, shared_bytes=None, expert_bytes=None)
        item = self.target.item_bytes
        rate = job.written_per_second(target, self.machine.gpu, self.per_replica, item, in_fp8)
        seeing = self.image_seconds.alone / self.images.chat_tokens
        return rate / (self.images.text_share + rate * seeing)

    @functools.cached_property
    def image_seconds(self) -> ImageSeconds:
        return image_seconds(self.images, self.target.multiplied, self.info.depth, self.machine.gpu)

    @property
    def is_decoded(self) -> bool:
        return decoder_supplies(self.config, self.machine.hosts)

    @property
    def loaded_bytes(self) -> int:
        return 0 if self.config.target.servers else 2 * self.target.weights

    def chat_tokens(self, prompt: int = job.PROMPT_TOKENS) -> int:
        """The likely length of a chat that is yet to be written."""
        answer = min(job.ANSWER_TOKENS, self.config.generate.max_new_tokens)
        return min(prompt + answer, self.info.lengths(self.config.data).max_length)

    def assumed_data(self, tokens: int, chat: int) -> Survey:
        vocabulary = self.info.config.vocab_size
        return assumed_survey(tokens, chat, self.config.data, self.outline.tokens, vocabulary)

    def assumed_run(self, split: Split) -> tuple[ResolvedRun, Survey]:
        """The run on much data of the usual kind, and that data."""
        longest = self.info.lengths(self.config.data).max_length
        chat = min(job.PROMPT_TOKENS + job.ANSWER_TOKENS, longest)
        data = self.assumed_data(MUCH_DATA, chat)
        run = self.run_on(data, split)
        if self.config.train.is_open_ended and not self.is_decoded:  # time may allow no more
            run = dataclasses.replace(run, steps=run.packs_per_epoch // run.packs_per_step)
        return run, data

    def run_on(self, data: Survey, split: Split) -> ResolvedRun:
        hardware = self._hardware(split.drafter_gpus * split.hosts)
        return resolve(self.config, self.info, hardware, self._existing, data.counts)

    def jax_share(self, replicas: int, drafter_gpus: int, memory: float) -> float:
        """The fraction of a drafter-only GPU's memory that JAX may reserve."""
        run, _ = self.assumed_run(Split(replicas, drafter_gpus, False, 1, self.machine.hosts))
        return jax_share(run.plan, drafter_gpus * self.machine.hosts, replicas, memory)

    def by_steps(self, run: ResolvedRun, data: Survey, split: Split) -> Estimate:
        """The memory and speed of `run.steps` steps."""
        plan, positions = run.plan, data.positions
        # The step computes every anchor's block, padding included.
        flops = pack_flops(plan, plan.tokens, np.resize(positions, plan.anchors + len(positions)))
        flops *= 1 + run.config.train.drills / job.REFRESH_EVERY
        return estimate(
            split,
            self.machine.gpu,
            self.target,
            plan,
            steps=run.steps,
            packs_per_step=run.packs_per_step,
            pack_flops=flops,
            demand=run.feature_demand(run.steps, split.hosts, self.is_decoded),
            writing_seconds=self.is_decoded and plan.tokens / self._replica_writing_rate,
        )

    @functools.cached_property
    def drill_seconds(self) -> float:
        """What the drills would take."""
        split, gpu = self.chosen_split, self.machine.gpu
        run, data = self.assumed_run(split)
        plan = dataclasses.replace(run.plan, packs=split.drafter_gpus * split.hosts)
        flops = pack_flops(plan, plan.tokens, np.resize(data.positions, plan.anchors))
        step = drafter_seconds(plan, flops, gpu, split.drafter_gpus, split.hosts)
        reading = split.drafter_gpus * self.reading_seconds(plan, is_eager=True)
        return job.DRILL_STEPS * (step + reading / job.DRILL_USES)

    def reading_seconds(self, plan: StepPlan, is_eager: bool) -> float:
        """What a pack's features take, with all replicas of one host at work."""
        split = self.chosen_split
        pack = target_seconds(plan, self.target, self.machine.gpu, is_eager, split.per_replica)
        return pack / split.replicas

    def overheads(
        self, run: ResolvedRun, found: Estimate, tokens: int, writes: bool
    ) -> dict[str, float]:
        """The seconds of all but the `run.steps` steps, for data of so many tokens."""
        plan, config = run.plan, run.config
        evaluations = 1 + math.ceil(run.steps / config.train.eval_every)
        evaluations += job.EVALUATIONS * bool(config.train.minutes)
        beside_the_steps = self.is_decoded and found["reuse"] > 1 and not found["shared"]
        evaluated = run.replays * run.eval_prompts * min(config.data.eval_tokens, run.max_length)
        evaluating = job.evaluation_seconds(plan, self.machine.gpu, evaluated, evaluations)
        evaluating += run.replays * run.eval_prompts * self.image_seconds.evaluated
        return {
            "start": self.start_seconds(found, tokens),
            "answers": (writes and not beside_the_steps) * tokens / self.writing_rate,
            "features": found["features_seconds"],
            "evaluation": evaluating,
            "saving": checkpoint_count(run) * job.pause_seconds(plan) + job.closing_seconds(plan),
        }

    def start_seconds(self, found: Estimate, tokens: float) -> float:
        drills = self.drill_seconds if self.config.train.drills and not self._existing else 0
        return drills + job.start_seconds(self.loaded_bytes, tokens, self._compiles(found))

    def _compiles(self, found: Estimate) -> bool:
        """Whether the start has to compile the target."""
        is_here = self.machine.gpu.capability and not self.config.target.servers
        return bool(is_here and not (found["eager_target"] or self.is_decoded))

    def _hardware(self, devices: int) -> Hardware:
        name, capability = self.machine.name, self.machine.gpu.capability
        return Hardware(Chip(name, capability), devices, on_gpu=bool(capability))


def fastest(estimates: Iterable[Estimate]) -> Estimate | None:
    fitting = (found for found in estimates if found["fits"])
    return max(fitting, key=lambda found: found["tokens_per_s"], default=None)


def checkpoint_count(run: ResolvedRun) -> int:
    train = run.config.train
    if not train.minutes:
        return math.ceil(run.steps / train.save_every)
    return run.steps // train.save_every + job.checkpoints_within(run.plan, 60 * train.minutes)
