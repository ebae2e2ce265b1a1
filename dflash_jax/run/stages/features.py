"""The stage that opens the sources of a run's features, and makes those of its held-out answers."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
from jax.sharding import Mesh

from dflash_jax.data.chats import Chat
from dflash_jax.data.packs import PackStream, lead_before
from dflash_jax.data.rows import BadRow
from dflash_jax.data.store import TokenStore
from dflash_jax.decoding import Sampling
from dflash_jax.errors import UserError
from dflash_jax.evaluation.answers import cached_answers
from dflash_jax.evaluation.caveats import caveats_of, cut_share
from dflash_jax.evaluation.evaluator import Matrices
from dflash_jax.evaluation.replay import Replay, context_of
from dflash_jax.features.any_target import AnyTarget
from dflash_jax.features.cache import FeatureCache, cache_name
from dflash_jax.features.choice import choose_extractor
from dflash_jax.features.handoff import to_jax
from dflash_jax.features.kept import KeptFeatures
from dflash_jax.features.served.target import ServedTarget
from dflash_jax.features.sources import FeatureSource, HeldFeatures
from dflash_jax.features.supply import Supply
from dflash_jax.frontend import progress
from dflash_jax.logs import log
from dflash_jax.planning.feature_cache import FeaturePlan
from dflash_jax.run.data_checks import check_chats
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.loop.validation import NEUTRAL_QUESTION, HeldOut
from dflash_jax.run.migration import adopt_answers, adopt_feature_cache
from dflash_jax.run.session import Session
from dflash_jax.run.stages.memory import Memory
from dflash_jax.run.stages.tokens import TrainingData
from dflash_jax.run.start import Start
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.target.isolation import release_memory
from dflash_jax.target.load import Target
from dflash_jax.training import sharding


class Features(NamedTuple):
    sources: Sequence[FeatureSource]  # of the training packs
    extractors: Sequence[FeatureSource]  # of any pack
    kept: KeptFeatures | None
    held_out: HeldOut | None  # only the first host evaluates
    matrices: Matrices
    caveats: list[str]  # that go with the acceptance length


def open_features(
    memory: Memory,
    data: TrainingData,
    start: Start,
    replicas: Sequence[AnyTarget],
    session: Session,
) -> Features:
    run, planned, kept = memory
    clock, corpus, target = session.clock, data.corpus, replicas[0]
    clock.begin("checking and compiling the target")
    sources = extractors = _extractors(run, replicas, planned)
    caveats = (
        check_chats(run, corpus, target, bool(start.record)) if session.cluster.is_leader else []
    )
    if run.config.data.feature_cache:
        clock.begin("filling the feature cache")
        sources = [_filled_cache(run, corpus.store, target, extractors, session)]

    held_out = None
    if session.cluster.is_leader and data.prompts:
        clock.begin("answering held-out prompts")
        held_out = _held_out(run, data, start, target, extractors[0], session.folder)
        caveats += caveats_of(data.prompts, held_out.replay.answers[: held_out.prompts], run.target)
    for caveat in caveats:
        log.warning("%s", caveat)
    release_memory()  # what answering took
    if kept and run.steps_undecided and not run.window:
        clock.begin("computing features")  # the clock needs one pace in all epochs
        _compute_ahead(Supply(sources, kept), corpus.stream, planned.kept)
    matrices = _replicated_matrices(target, session.placement.mesh)
    return Features(sources, extractors, kept, held_out, matrices, caveats)


def _compute_ahead(supply: Supply, stream: PackStream, count: int) -> None:
    supply.expect(stream, range(count))
    with progress("Computing features", count) as advance:
        for index in range(count):
            supply.features(stream[index], comes_again=True)
            advance(1)
    supply.close(wait=True)


def _extractors(
    run: ResolvedRun, replicas: Sequence[AnyTarget], planned: FeaturePlan
) -> Sequence[FeatureSource]:
    """Checks each replica against the model's own outputs, and compiles it where that pays."""
    plan, compiled = run.plan, run.config.target.compile
    if isinstance(replicas[0], ServedTarget):
        return [replicas[0].source(plan.taps)]
    if compiled is None and replicas[0].device.type == "cuda" and not planned.is_worth_compiling:
        log.info("target: compiling would not pay for its %d packs", planned.computed)
        compiled = False
    targets = cast(Sequence[Target], replicas)
    extractors = [choose_extractor(target, plan.taps, plan.tokens, compiled) for target in targets]
    log.info("target: %s", extractors[0].description)
    return extractors


def _filled_cache(
    run: ResolvedRun,
    store: TokenStore,
    target: AnyTarget,
    extractors: Sequence[FeatureSource],
    session: Session,
) -> FeatureCache:
    wanted, plan = run.config.data.feature_cache, run.plan
    home = Path(wanted).expanduser() if isinstance(wanted, str) else session.folder.features
    folder = home / cache_name(target, plan.taps, store)
    if session.cluster.is_leader:
        adopt_feature_cache(folder, target, plan, store, extractors[0])
    session.cluster.barrier()
    cache = FeatureCache(folder, store, plan.feature_width, target.dtype)
    if (
        isinstance(target, ServedTarget)
        and cache.is_begun
        and not cache.agrees_with(extractors[0], plan.tokens, target.precision)
    ):
        raise UserError(
            f"target.servers give other features than {folder} holds. If their model has "
            "changed, delete that folder or point data.feature_cache elsewhere."
        )
    cache.fill(extractors, plan.tokens)
    return cache


def _held_out(
    run: ResolvedRun,
    data: TrainingData,
    start: Start,
    target: AnyTarget,
    source: FeatureSource,
    folder: RunFolder,
) -> HeldOut:
    prompts, reach = data.prompts, data.corpus.stream.reach
    packed = run.plan.tokens - max(len(x) - lead_before(len(x), reach) for x in prompts)
    longest = run.config.data.eval_tokens
    limits = min(longest, packed) if run.max_length > run.plan.tokens else longest, run.max_length
    sampling = Sampling(*limits, run.sampler.at(0))
    if start.record:
        adopt_answers(folder.answers, target, prompts, sampling)
    neutral = []
    with contextlib.suppress(BadRow):  # the report then has no sample
        question = Chat([{"role": "user", "content": NEUTRAL_QUESTION}])
        neutral.append(data.encoder.prompt(question))
    if isinstance(target, ServedTarget):
        neutral = [prompt for prompt in neutral if len(prompt) < target.longest]

    def answered(sampling: Sampling, extra: list[list[int]]) -> HeldOut:
        answers = cached_answers(folder.answers, target, prompts, sampling, extra)
        asked, own = [*prompts, *extra][: len(answers)], answers[: len(prompts)]
        replay = Replay.of(target, asked, answers, run.plan.tokens, sampling, reach)
        return HeldOut(
            replay,
            HeldFeatures(source, replay.packs, run.plan.spec.feature_size),
            prompts=len(prompts),
            context=context_of(prompts, own),
            cut_share=cut_share(own, run.target),
            later_turns=data.later_turns,
        )

    sampled = answered(Sampling(*limits, run.sampler), []) if run.sampler.temperature else None
    return answered(sampling, neutral)._replace(sampled=sampled)


def _replicated_matrices(target: AnyTarget, mesh: Mesh) -> Matrices:
    """The embedding and the head, on every drafter device."""

    def replicated(matrix: Any) -> jax.Array:
        parts = [to_jax(matrix, device) for device in mesh.local_devices]
        return sharding.assemble(parts, mesh, sharding.WHOLE)

    embedding = replicated(target.embedding)
    tied = target.head.data_ptr() == target.embedding.data_ptr()
    return Matrices(embedding, embedding if tied else replicated(target.head))
