"""Evaluating finished drafters: placing and loading what `evaluation/comparison.py` needs."""

import contextlib
import dataclasses
import itertools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from dflash_jax.config.keys import build, settings_of
from dflash_jax.config.sampler import Sampler
from dflash_jax.config.schema import Config
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.filler import Filler
from dflash_jax.data.logs.exchanges import flattened
from dflash_jax.data.messages import fields_of
from dflash_jax.data.prompts import Turn, groups_of_turn, read_turns
from dflash_jax.data.sources import Dataset, with_vision
from dflash_jax.decoding import Sampling
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError, did_you_mean
from dflash_jax.evaluation.comparison import PromptSet, compare
from dflash_jax.evaluation.fit import read_drafter_for
from dflash_jax.evaluation.summary import Summary
from dflash_jax.evaluation.trees import check_trees, tree_budgets
from dflash_jax.features.any_target import AnyTarget
from dflash_jax.features.served.target import served_target
from dflash_jax.files import trim_cache
from dflash_jax.formats.load import find_drafter
from dflash_jax.formats.notes import read_notes
from dflash_jax.planning.gpus import GpuSpec, found_gpu
from dflash_jax.planning.speedup import Engine
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.folder import run_around
from dflash_jax.run.placement import place
from dflash_jax.run.recorded import count_trained_on
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.runtime.isolation import library_defaults
from dflash_jax.settings.architecture import drafter_settings
from dflash_jax.settings.sizes import engine_if_known
from dflash_jax.target.info import target_of
from dflash_jax.target.load import Target, dtype_for

_JOINT = 8  # tokens that joining two texts may add
_BESIDE_THE_POINT = re.compile(
    r"out|(wandb|report)\..*|.*\.(servers?|key_variable)|train\.\w+_every"
)


@library_defaults()
def evaluate(
    config: Config,
    names: Sequence[str],
    datasets: Sequence[Dataset],
    *,
    prompts: int | None,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    cache: Path,
    gpu: tuple[str, GpuSpec] | None = None,
    context: int = 0,
    first_turns: bool = False,
    by: str | None = None,
) -> list[Summary]:
    """`config` gives the target, the GPUs, the template's settings and the tree budgets.

    Speed-ups are estimated for `gpu`, or else for the device that replays. With `context`
    the prompts are replayed twice: behind so many tokens of other text, and for comparison without.
    """
    trim_cache()
    budgets = tree_budgets(config.train.tree_budgets)
    info = target_of(build(with_vision(settings_of(config), *datasets)).target)
    sampler = info.sampler(config.serving)
    placement = place(config, info, Cluster(), trains=False)
    drafters = [(name, read_drafter_for(name, info)) for name in names]
    for _, drafter in drafters:
        check_trees(drafter.spec, budgets)
    encoder = info.encoder(config.data, info.longest_document)
    turns = [read_turns(x, prompts, encoder.first_prompt, first_turns, by) for x in datasets]
    prompt_sets = [
        _prompt_set(str(data), own, by) for data, own in zip(datasets, turns, strict=True)
    ]
    if context:
        prompt_sets += [
            _behind_text(plain, own, encoder, context, max_new_tokens)
            for plain, own in zip(prompt_sets, turns, strict=True)
        ]
    dtype = dtype_for(config.target, placement.on_gpu)
    sampling = Sampling(max_new_tokens, encoder.max_length, sampler.at(temperature), seed)
    with contextlib.ExitStack() as stack:
        if config.target.servers:
            taps = [tap for _, drafter in drafters for tap in drafter.spec.target_layers]
            served = served_target(config, info, taps, dtype)
            target: AnyTarget = stack.enter_context(served)
            # Their weights may change unseen, so their answers are not kept.
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            target = Target.load(info, placement.replicas[0], dtype)
        device = placement.drafter[0]
        results = compare(
            drafters, prompt_sets, target, encoder, device, sampling, sampler, cache, budgets
        )
    if context:
        without, results = results[: len(results) // 2], results[len(results) // 2 :]
        for result, plain in zip(results, without, strict=True):
            result.update(
                {"added_context": context, "accept_length_without": plain["accept_length"]}
            )
    gpu_name, figures = gpu or found_gpu(placement.hardware.chip.name if placement.on_gpu else None)
    groups = ([groups_of_turn(turn, encoder) for turn in own] for own in turns)
    pairs = itertools.product(groups, drafters)
    for result, (asked, (name, drafter)) in zip(results, pairs, strict=True):
        result.update(cast(Summary, _training_of(name, drafter.spec)))
        result["warnings"] += _warn_of_training_on(name, asked)
        if engine := engine_if_known(info, drafter.spec, figures, result["context"]):
            _add_estimate(result, engine, gpu_name, sampling.sampler)
            _add_estimate(result["sampled"], engine, gpu_name, sampler)
    return results


def _add_estimate(result: Any, engine: Engine, gpu_name: str, sampler: Sampler) -> None:
    if result:
        lengths = [at["accept_length"] for at in result["by_tokens"]]
        engine = dataclasses.replace(engine, context=result["context"], sampler=sampler)
        result.update(engine.gain(gpu_name, lengths).model_dump())


def _prompt_set(name: str, turns: list[Turn[list[int]]], by: str | None) -> PromptSet:
    labels = [turn.label(by) for turn in turns] if by else []
    if by and all(label is None for label in labels):
        columns = list(flattened(fields_of(turns[0].row.parse())))
        raise UserError(
            f"--by {by}: no row of {name} has that. {did_you_mean(by, columns)}".strip()
        )
    return PromptSet(name, [x.prompt for x in turns], sum(x.is_later for x in turns), labels)


def _behind_text(
    plain: PromptSet,
    turns: list[Turn[list[int]]],
    encoder: Encoder,
    context: int,
    max_new_tokens: int,
) -> PromptSet:
    """The same prompts as `plain`, each with room for a whole answer."""
    room = encoder.max_length - max(map(len, plain.prompts)) - max_new_tokens - _JOINT
    if context > room:
        raise UserError(
            f"--context {context} leaves no room for the prompts of {plain.name} and their answers "
            f"in the target's {encoder.max_length:,} positions. Give at most {max(room, 0)}."
        )
    filler = Filler(encoder, context)
    return plain._replace(prompts=[filler.first_prompt(turn.example) for turn in turns])


def _warn_of_training_on(name: str, prompts: list[set[int]]) -> list[str]:
    with contextlib.suppress(OSError, UserError):  # the run has lost its token store
        if (run := run_around(Path(name))) and (seen := count_trained_on(run, prompts)):
            return [
                f"The drafter was trained on {seen} of these {len(prompts)} prompts, which "
                "flatters the acceptance length."
            ]
    return []


def _training_of(name: str, spec: DrafterSpec) -> dict[str, Any]:
    """A drafter's settings, and how long its run took, as far as they are recorded."""
    path, run = find_drafter(name), run_around(Path(name))
    notes = read_notes(path) if (path / "config.json").is_file() else {}
    recipe = notes["recipe"] if isinstance(notes.get("recipe"), dict) else {}
    seconds = None
    if run:
        recipe = settings_of(run.stored_config())
        with contextlib.suppress(UserError):  # only `train` needs that file
            seconds = round(sum(Decisions.read(run.clock).spent.values()), 1) or None
    shown = {k: v for k, v in recipe.items() if not _BESIDE_THE_POINT.fullmatch(str(k))}
    return {"settings": shown | drafter_settings(spec), "train_seconds": seconds}
