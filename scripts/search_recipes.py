"""Train many drafters for one target at equal time, and compare them on its held-out prompts.

    dflash-jax generate --target MODEL --rows 4000 --out chats.jsonl generate.max_new_tokens=512
    python scripts/search_recipes.py scripts/search.yaml target.model=MODEL data.path=chats.jsonl

The file has `seconds` of training, `packs` of data, `common` settings, and `trials` of settings
over those. A trial may scale the first two with `time` and `data`, and start from
`drafter.init_from`. The rate follows the clock, and the features stay on the GPU. Prints a JSON
line for each trial.
"""

import argparse
import collections
import concurrent.futures
import functools
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

from dflash_jax.config.keys import build
from dflash_jax.config.schema import Config
from dflash_jax.config.sources import gather
from dflash_jax.data.survey import assumed_survey
from dflash_jax.evaluation.evaluator import Evaluator
from dflash_jax.evaluation.fit import read_drafter_for
from dflash_jax.evaluation.replay import Replay
from dflash_jax.run.cluster import Cluster
from dflash_jax.run.devices import place
from dflash_jax.run.gain import engine_for, found_card
from dflash_jax.run.inputs import open_data
from dflash_jax.run.isolation import keeping_compiled_programs, library_defaults
from dflash_jax.run.replicas import replicated_matrices
from dflash_jax.run.request import read_request
from dflash_jax.run.resolve import ResolvedRun, resolve
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.decoding import Sampling
from dflash_jax.target.either import answer
from dflash_jax.target.handoff import to_jax
from dflash_jax.target.info import target_of
from dflash_jax.target.load import Target
from dflash_jax.training import sharding, state
from dflash_jax.training.optimizer import learning_rate
from dflash_jax.training.step import Batch, compile_step, prepare_frozen

QUEUED = 8  # steps
PLACES = 10_000  # in the schedule


class Features:
    """Those of all the trials' taps, computed once for each pack."""

    def __init__(self, extractor: Any, taps: list[int], wanted: tuple[int, ...] = ()) -> None:
        self.extractor, self.taps, self.wanted, self.kept = extractor, taps, wanted, {}

    def only(self, wanted: tuple[int, ...]) -> "Features":
        view = Features(self.extractor, self.taps, wanted)
        view.kept = self.kept
        return view

    def whole(self, pack: Any) -> Any:
        if (key := pack.tokens.tobytes()) not in self.kept:
            self.kept[key] = self.extractor.features(pack).clone()
        return self.kept[key].unflatten(1, (len(self.taps), -1))

    def features(self, pack: Any) -> Any:
        return self.whole(pack)[:, [self.taps.index(tap) for tap in self.wanted]].flatten(1)


@functools.partial(jax.jit, static_argnums=1)
def with_taps(batch: Batch, places: tuple[int, ...]) -> Batch:
    return batch._replace(features=batch.features[:, places].reshape(1, len(batch.features), -1))


class Search:
    def __init__(self, common: dict[str, Any], trials: dict[str, Config], packs: int) -> None:
        cluster, config = Cluster.from_environment(), build(common)
        info = self.info = target_of(config.target)
        placement = place(config, info, cluster)
        self.mesh, self.device = sharding.make_mesh(placement.drafter[:1]), placement.drafter[0]
        self.card = found_card(placement.hardware.chip.name if placement.on_gpu else None)
        # Compiling needs no data, if the mask token is given and the softmax is sampled.
        tokens = info.lengths(config.data).pack_tokens
        survey = assumed_survey(packs * tokens, 64, config.data, tokens, info.config.vocab_size)
        paths = {trial.drafter.init_from for trial in trials.values()} - {None}
        self.starts = {path: read_drafter_for(path, info) for path in paths}
        hardware, self.runs = placement.hardware._replace(devices=1), {}
        for name, trial in trials.items():
            start = self.starts.get(trial.drafter.init_from)
            self.runs[name] = resolve(trial, info, hardware, start and start.spec, survey.counts)
        first = next(iter(self.runs.values()))
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            by_plan = {run.plan: run for run in self.runs.values()}
            self.programs = dict(
                zip(by_plan, pool.map(self.compile, by_plan.values()), strict=True)
            )

        data = open_data(read_request(common, None), info, cluster, None, None)
        if packs > data.corpus.stream.per_epoch:
            sys.exit(f"The trials need {packs} packs, not {data.corpus.stream.per_epoch}.")
        target = Target.load(info, placement.replicas[0], first.target_dtype)
        sampling = Sampling(config.data.eval_tokens, first.max_length)
        answers = answer(target, data.prompts, sampling, lambda _: None)
        self.replay = Replay(data.prompts, answers, tokens)
        taps = sorted({tap for plan in by_plan for tap in plan.taps})
        self.source = Features(choose_extractor(target, taps, tokens, config.target.compile), taps)
        self.matrices = replicated_matrices(target, self.mesh)
        self.batches = [self.batch(data.corpus.stream[n]) for n in range(packs)]

    def compile(self, run: ResolvedRun) -> tuple[Any, Evaluator]:
        plan, dtype = run.plan, run.feature_dtype
        shapes = {"tokens": plan.tokens, "anchors": plan.anchors, "dtype": plan.dtype}
        evaluator = Evaluator(plan.spec, plan.kernels, self.device, target_dtype=dtype, **shapes)
        return compile_step(plan, self.mesh, dtype), evaluator

    def batch(self, pack: Any) -> Batch:
        fields = (sharding.place(x[None], self.mesh, sharding.SPLIT) for x in pack[:3])
        return Batch(to_jax(self.source.whole(pack), self.device), *fields, None)

    def fresh(self, run: ResolvedRun) -> state.State:
        if start := self.starts.get(run.config.drafter.init_from):
            masters = state.place_masters(start.weights, self.mesh)
        else:
            masters = state.random_masters(run.plan.spec, run.config.train.seed, self.mesh)
        return state.new_state(run.plan, self.mesh, masters)

    def train(self, run: ResolvedRun, seconds: float, packs: int) -> tuple[state.State, int]:
        """The first steps load the programs, so the clock starts after them."""
        plan, optim, seed = run.plan, run.config.optim, run.config.train.seed
        places = tuple(map(self.source.taps.index, plan.taps))
        frozen, dice = prepare_frozen(plan, self.mesh, *self.matrices), np.random.default_rng(seed)
        order = itertools.chain.from_iterable(map(dice.permutation, itertools.repeat(packs)))
        carried, queued, began, done = self.fresh(run), collections.deque(), 0.0, 0.0
        for step in itertools.count():
            batch = with_taps(self.batches[next(order)], places)
            batch = batch._replace(anchor_seed=np.array([[seed, step]], np.uint32))
            rate = learning_rate(done * PLACES, PLACES, run.peak_rate, optim.warmup, optim.schedule)
            carried, metrics = self.programs[plan][0](carried, frozen, batch, np.float32(rate))
            queued.append(metrics)
            if step >= QUEUED:
                jax.block_until_ready(queued.popleft())
                began = began or time.perf_counter()
                if (done := (time.perf_counter() - began) / seconds) >= 1:
                    break
        return carried, step + 1

    def trial(self, run: ResolvedRun, seconds: float, packs: int) -> dict[str, Any]:
        spec = run.plan.spec
        trained, steps = self.train(run, seconds, packs) if seconds else (self.fresh(run), 0)
        arrays = jax.tree.map(lambda x: x.addressable_data(0), (trained.weights, self.matrices))
        source = self.source.only(spec.target_layers)
        length = self.programs[run.plan][1].measure(*arrays, self.replay, source).length
        engine = engine_for(self.info, spec, self.card[1], self.replay.context)
        speedup = length / engine.break_even(1, spec.drafted)
        return {"steps": steps, "tau": round(length, 4), "speedup": round(speedup, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", type=Path)
    parser.add_argument("words", nargs="*", metavar="key=value")
    args = parser.parse_args()
    asked = yaml.safe_load(args.trials.read_bytes())
    scales = {
        name: (
            trial.pop("time", 1) * asked["seconds"],
            round(trial.pop("data", 1) * asked["packs"]),
        )
        for name, trial in asked["trials"].items()
    }
    with tempfile.TemporaryDirectory() as out, library_defaults(), keeping_compiled_programs():
        common = asked["common"] | dict(word.split("=", 1) for word in args.words)
        common |= {"out": out, "train.packs_per_step": 1}
        trials = {name: build(gather(None, common | own)) for name, own in asked["trials"].items()}
        search = Search(gather(None, common), trials, max(packs for _, packs in scales.values()))
        for name, (seconds, packs) in scales.items():
            found = search.trial(search.runs[name], seconds, packs)
            print(json.dumps({"trial": name} | found), flush=True)


if __name__ == "__main__":
    main()
