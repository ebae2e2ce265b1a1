"""Connecting a loaded target to the step and to evaluation."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, SingleDeviceSharding

from dflash_jax.drafter.weights import Weights
from dflash_jax.evaluation.answers import cached_answers
from dflash_jax.evaluation.replay import Replay, jit_draft
from dflash_jax.files import digest
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.target.cache import FeatureCache
from dflash_jax.target.extractors import Extractor
from dflash_jax.target.handoff import to_jax
from dflash_jax.target.model import Target
from dflash_jax.training import sharding
from dflash_jax.training.feed import Source
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.setup import Corpus, Setup
from dflash_jax.training.step import StepPlan, abstract_inputs


def feature_sources(
    setup: Setup, corpus: Corpus, folder: RunFolder, target: Target, extractors: list[Extractor]
) -> list[Source]:
    wanted, spec = setup.config.data.feature_cache, setup.plan.spec
    if not wanted:
        return [functools.partial(lambda e, p: e(p.tokens, p.positions), e) for e in extractors]
    home = folder.path / "features" if wanted is True else Path(wanted).expanduser()
    key = digest(target.fingerprint, target.dtype, spec.target_layers, corpus.store.fingerprint)
    cache = FeatureCache(home / key[:16], corpus.store, spec.feature_size, target.dtype)
    cache.fill(extractors, setup.plan.tokens)
    return [cache.features]


def frozen_matrices(mesh: Mesh, target: Target) -> tuple[jax.Array, jax.Array]:
    """The embedding and the head, on every drafter device."""

    def replicated(matrix: Any) -> jax.Array:
        parts = [to_jax(matrix, device) for device in mesh.local_devices]
        return sharding.assemble(parts, mesh, sharding.WHOLE)

    embedding = replicated(target.embedding)
    tied = target.head.data_ptr() == target.embedding.data_ptr()
    return embedding, embedding if tied else replicated(target.head)


def compile_draft(plan: StepPlan, mesh: Mesh, target_dtype: Any) -> jax.stages.Compiled:
    """The evaluation's program, on this process's first device."""
    device = mesh.local_devices[0]
    start, frozen, batch, _ = abstract_inputs(plan, mesh, target_dtype)

    def local(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=SingleDeviceSharding(device))

    whole = jax.tree.map(
        lambda x: local(x.shape, x.dtype), (start.weights, *[frozen.embedding] * 2)
    )
    pack = [local(x.shape[1:], x.dtype) for x in (batch.features, batch.tokens, batch.positions)]
    lowered = jit_draft(plan.spec, plan.backend).lower(*whole, *pack, local((plan.anchors,), "i4"))
    return compile_for(lowered, device)


def make_evaluator(
    setup: Setup,
    corpus: Corpus,
    folder: RunFolder,
    target: Target,
    extractor: Extractor,
    matrices: tuple[jax.Array, jax.Array],
    program: Callable[[], jax.stages.Compiled],
) -> Callable[[Weights], float] | None:
    if not corpus.prompts or not setup.team.leads:
        return None
    data, plan = setup.config.data, setup.plan
    assert data.max_length
    answers = cached_answers(
        folder.answers, target, corpus.prompts, data.eval_tokens, data.max_length
    )
    device = matrices[0].addressable_shards[0].device

    def features(pack: Any) -> np.ndarray:
        return np.array(to_jax(extractor(pack.tokens, pack.positions), device))

    replay = Replay(corpus.prompts, answers, plan.tokens, features)

    def evaluate(weights: Weights) -> float:
        local = jax.tree.map(lambda x: x.addressable_shards[0].data, (weights, *matrices))
        return replay.measure(functools.partial(program(), *local), plan.anchors, device).length

    return evaluate
