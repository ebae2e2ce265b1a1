"""Loading the target, and connecting it to the step and to evaluation."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from dflash_jax.console import log
from dflash_jax.drafter.objective import Frozen
from dflash_jax.errors import UserError
from dflash_jax.evaluation.answers import cached_answers
from dflash_jax.evaluation.replay import Replay, tree_budgets
from dflash_jax.files import digest
from dflash_jax.formats.engine import HostWeights, shipped_rows
from dflash_jax.target.agreement import report_agreement
from dflash_jax.target.cache import FeatureCache
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.extractors import Extractor
from dflash_jax.target.handoff import to_jax
from dflash_jax.target.model import Target
from dflash_jax.training import sharding
from dflash_jax.training.corpus import Corpus
from dflash_jax.training.derive import check_shipped
from dflash_jax.training.evaluator import Evaluator
from dflash_jax.training.feed import Source
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.setup import Setup
from dflash_jax.training.step import prepare_frozen


@dataclasses.dataclass(frozen=True)
class Wired:
    """All that a run takes from its target."""

    sources: list[Source]
    frozen: Frozen
    evaluator: Evaluator | None
    shipped: HostWeights  # its rows that an export carries


def load_targets(setup: Setup, folder: RunFolder, trained_for: str | None) -> list[Target]:
    """This host's replicas. `trained_for` is the target's fingerprint in a resumed checkpoint."""
    config = setup.config
    assert config.target.dtype
    targets = [
        Target.load(setup.info, gpus, config.target.dtype) for gpus in setup.placement.replicas
    ]
    if trained_for not in (None, targets[0].fingerprint):
        raise UserError(
            f"target.model={config.target.model} has other weights than the run {folder.path} "
            "was trained for. Name another --out, with drafter.init_from to build on it."
        )
    if setup.warm_start:
        check_shipped(setup.warm_start, str(config.drafter.init_from), targets[0])
    return targets


def wire(
    setup: Setup,
    corpus: Corpus,
    folder: RunFolder,
    targets: list[Target],
    mesh: Mesh,
    draft: Callable[[], jax.stages.Compiled],
    resuming: bool,
) -> Wired:
    """`draft` waits for the evaluation's program."""
    config, plan, target, began = setup.config, setup.plan, targets[0], time.monotonic()
    extractors = [
        choose_extractor(t, plan.taps, plan.tokens, config.target.compile) for t in targets
    ]
    log.info(
        "target: %s; checked and ready in %.1f s",
        extractors[0].description,
        time.monotonic() - began,
    )
    if setup.team.leads and not resuming:
        sample = (n for index in range(4) for n in corpus.stream[index].documents)
        report_agreement(target, map(corpus.store.document, sample))
    sources = _feature_sources(setup, corpus, folder, target, extractors)
    matrices = _frozen_matrices(mesh, target)

    evaluator = None
    if corpus.prompts and setup.team.leads:
        limits = config.data.eval_tokens, corpus.encoder.max_length
        answers = cached_answers(folder.answers, target, corpus.prompts, *limits)
        replay, budgets = (
            Replay(corpus.prompts, answers, plan.tokens),
            tree_budgets(config.train.tree_budgets),
        )
        evaluator = Evaluator(plan, replay, extractors[0], matrices, draft, budgets)
    shipped = shipped_rows(plan.spec, plan.dtype, *(x.addressable_data(0) for x in matrices))
    return Wired(sources, prepare_frozen(plan, mesh, *matrices), evaluator, shipped)


def _feature_sources(
    setup: Setup, corpus: Corpus, folder: RunFolder, target: Target, extractors: list[Extractor]
) -> list[Source]:
    wanted, plan = setup.config.data.feature_cache, setup.plan
    if not wanted:
        return [functools.partial(lambda e, p: e(p.tokens, p.positions), e) for e in extractors]
    home = folder.path / "features" if wanted is True else Path(wanted).expanduser()
    key = digest(target.fingerprint, target.dtype, plan.taps, corpus.store.fingerprint)
    cache = FeatureCache(home / key[:16], corpus.store, plan.feature_width, target.dtype)
    cache.fill(extractors, setup.plan.tokens)
    return [cache.features]


def _frozen_matrices(mesh: Mesh, target: Target) -> tuple[jax.Array, jax.Array]:
    """The embedding and the head, on every drafter device."""

    def replicated(matrix: Any) -> jax.Array:
        parts = [to_jax(matrix, device) for device in mesh.local_devices]
        return sharding.assemble(parts, mesh, sharding.WHOLE)

    embedding = replicated(target.embedding)
    tied = target.head.data_ptr() == target.embedding.data_ptr()
    return embedding, embedding if tied else replicated(target.head)
