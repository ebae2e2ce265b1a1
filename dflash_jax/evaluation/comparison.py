"""Several drafters on the same answers of their target, as `eval` measures them."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from dflash_jax.config.sampler import Sampler
from dflash_jax.data.encoder import Encoder
from dflash_jax.decoding import Sampling
from dflash_jax.errors import UserError
from dflash_jax.evaluation.acceptance import Acceptance
from dflash_jax.evaluation.answers import cached_answers
from dflash_jax.evaluation.caveats import caveats_of, cut_share
from dflash_jax.evaluation.evaluator import LEAST_ANCHORS, Evaluator, Matrices
from dflash_jax.evaluation.fit import check_target_rows
from dflash_jax.evaluation.kinds import by_kind
from dflash_jax.evaluation.replay import Replay
from dflash_jax.evaluation.summary import AtServing, AtTokens, Group, Length, Summary
from dflash_jax.features.any_target import AnyTarget, eager_source
from dflash_jax.features.handoff import to_jax
from dflash_jax.features.sources import WatchedFeatures
from dflash_jax.formats.engine import Stored
from dflash_jax.frontend import progress
from dflash_jax.kernels.backends import Chip, choose_kernels
from dflash_jax.logs import log

_PACK_MULTIPLE = 512


class PromptSet(NamedTuple):
    name: str
    prompts: list[list[int]]
    later_turns: int = 0
    labels: Sequence[Any] = ()  # of each prompt, by which τ is also given


def compare(
    drafters: Sequence[tuple[str, Stored]],
    prompt_sets: Sequence[PromptSet],
    target: AnyTarget,
    encoder: Encoder,
    device: Any,
    sampling: Sampling,
    served: Sampler,
    cache: Path,
    budgets: Sequence[int],
) -> list[Summary]:
    """A summary for each set of prompts and each drafter, which comes with its name.

    If `served` is not greedy, each summary also has the same with that sampler.
    """
    for name, drafter in drafters:
        check_target_rows(drafter, name, target)
    results, samplings = [], [sampling]
    if served.temperature and served != sampling.sampler:
        samplings.append(sampling._replace(sampler=served))
    for data, prompts, later_turns, labels in prompt_sets:
        replays = _replays(data, prompts, target, samplings, cache)
        replay, answers = replays[0], replays[0].answers
        first: Acceptance | None = None
        for name, drafter in drafters:
            measured = measure(drafter, target, replays, device, budgets)
            found = measured[0]
            summary = Summary(
                drafter=name,
                data=data,
                prompts=len(prompts),
                later_turns=later_turns,
                by_kind=by_kind(encoder, prompts, answers, found.rounds),
                cut_share=cut_share(answers, target.info),
                warnings=caveats_of(prompts, answers, target.info),
                **_length(found),
                mean_of_means=found.mean_of_means,
                rounds=sum(map(len, found.rounds)),
                slot_acceptance=found.by_slot(drafter.spec.drafted).tolist(),
                histogram=found.histogram(drafter.spec.drafted).tolist(),
                trees={str(budget): _length(tree) for budget, tree in found.trees.items()},
                by_tokens=_by_tokens(found),
                context=replay.context,
                sampling=dataclasses.asdict(sampling.sampler),
                sampled=None,
            )
            if served.temperature:
                summary["sampled"] = _at_serving(measured[-1], replays[-1], target)
            if labels:
                summary["groups"] = _groups(found, labels)
            if labels and summary["sampled"]:
                summary["sampled"]["groups"] = _groups(measured[-1].with_better_drafts()[1], labels)
            if first:
                summary["lead"] = found.length - first.length
                summary["lead_interval"] = list(found.interval(first))
            first = first or found
            results.append(summary)
    return results


def _replays(
    data: str,
    prompts: list[list[int]],
    target: AnyTarget,
    samplings: Sequence[Sampling],
    cache: Path,
) -> list[Replay]:
    """One for each sampling, in packs of one size."""
    written = [cached_answers(cache, target, prompts, sampling) for sampling in samplings]
    if any(max(map(len, answers)) < 2 for answers in written):
        raise UserError(f"The target ends every answer to {data} at once, so nothing is drafted.")
    longest = max(len(p + a) for answers in written for p, a in zip(prompts, answers, strict=True))
    return [
        Replay.of(target, prompts, answers, longest + -longest % _PACK_MULTIPLE, sampling)
        for answers, sampling in zip(written, samplings, strict=True)
    ]


def _at_serving(found: Acceptance, replay: Replay, target: AnyTarget) -> AtServing:
    assert found.with_sampled_drafts
    drafts, better = found.with_better_drafts()
    return AtServing(
        **dataclasses.asdict(replay.sampler),  # type: ignore[typeddict-item]
        **_length(better),
        drafts=drafts,
        by_tokens=_by_tokens(better),
        by_drafts={"greedy": _by_tokens(found), "sampled": _by_tokens(found.with_sampled_drafts)},
        cut_share=cut_share(replay.answers, target.info),
        context=replay.context,
    )


def _groups(found: Acceptance, labels: Sequence[Any]) -> list[Group]:
    """The largest comes first."""
    members = collections.defaultdict[str, list[list[int]]](list)
    for label, rounds in zip(labels, found.rounds, strict=True):
        members[json.dumps(label, sort_keys=True)].append(rounds)
    return [
        Group(
            value=json.loads(label),
            prompts=len(rounds),
            accept_length=Acceptance(rounds).length if any(rounds) else None,
        )
        for label, rounds in sorted(members.items(), key=lambda item: -len(item[1]))
    ]


def _by_tokens(found: Acceptance) -> list[AtTokens]:
    return [AtTokens(tokens=n, accept_length=x.length) for n, x in enumerate(found.by_tokens, 1)]


def _length(found: Acceptance) -> Length:
    return Length(accept_length=found.length, interval=list(found.interval()))


def measure(
    drafter: Stored,
    target: AnyTarget,
    replays: Sequence[Replay],
    device: Any,
    budgets: Sequence[int] = (),
) -> list[Acceptance]:
    """Replays in the target's precision, as an engine would run the drafter."""
    spec, size = drafter.spec, len(replays[0].packs[0].tokens)
    matrices = Matrices(to_jax(target.embedding, device), to_jax(target.head, device))
    dtype = matrices.head.dtype
    weights = jax.device_put({name: w.astype(dtype) for name, w in drafter.weights.items()}, device)
    source = eager_source(target, spec.target_layers, size)
    packs = [pack for replay in replays for pack in replay.packs if pack.supervised.any()]
    source.expect(packs)
    kernels, passed_over = choose_kernels("auto", Chip.of(device), spec.head_dim, dtype)
    for reason in passed_over if device.platform == "gpu" else ():
        log.info("attention: %s", reason)
    log.info("replaying on %s in %s, attention=%s", device.device_kind, dtype, kernels.name)
    evaluator = Evaluator(
        spec,
        kernels,
        device,
        tokens=size,
        anchors=LEAST_ANCHORS,
        dtype=dtype,
        target_dtype=dtype,
        budgets=budgets,
    )
    with progress("Replaying", len(packs)) as advance:
        counted = WatchedFeatures(source, lambda: advance(1))
        return [evaluator.measure(weights, matrices, x, counted, by_tokens=True) for x in replays]
