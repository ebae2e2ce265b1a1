"""The one evaluator, which `train` and `eval` share: it drafts at every position of a replay."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.drafter.anchors import labels_at
from dflash_jax.drafter.objective import draft_states
from dflash_jax.drafter.scoring import Readout
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import Weights, build_drafter, weight_shapes
from dflash_jax.evaluation.acceptance import Acceptance, walk
from dflash_jax.evaluation.replay import Replay
from dflash_jax.evaluation.trees import check_trees, tree_ranks
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.kernels.interface import Kernels
from dflash_jax.target.features import FeatureSource
from dflash_jax.target.handoff import to_jax


class Matrices(NamedTuple):
    """The target's, whole."""

    embedding: Float[Array, "V H"]
    head: Float[Array, "V H"]


class _Drafts(NamedTuple):
    hits: Bool[Array, "A S"]  # whether each token of the chain is the true one
    ranks: Int[Array, "A S"] | None  # as `tree_ranks` gives them


class Evaluator:
    """Measures drafters of one shape on one device. Building it compiles, and needs no weights.

    Args:
        tokens: of the replay's packs.
        anchors: drafted in one call.
        dtype: of the drafter's weights.
        target_dtype: of the features, the embedding and the head.
        budgets: the draft trees to measure beside the chain.
    """

    def __init__(
        self,
        spec: DrafterSpec,
        kernels: Kernels,
        device: Any,
        *,
        tokens: int,
        anchors: int,
        dtype: DTypeLike,
        target_dtype: DTypeLike,
        budgets: Sequence[int] = (),
    ) -> None:
        check_trees(spec, budgets)
        self._device, self._anchors, self._budgets = device, anchors, budgets

        def array(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=SingleDeviceSharding(device))

        matrix = array((spec.vocab_size, spec.hidden_size), target_dtype)
        lowered = jax.jit(functools.partial(_draft, spec, kernels, max(budgets, default=0))).lower(
            {name: array(shape, dtype) for name, shape in weight_shapes(spec).items()},
            Matrices(matrix, matrix),
            array((tokens, spec.feature_size), target_dtype),
            array((tokens,), jnp.int32),
            array((tokens,), jnp.int32),
            array((anchors,), jnp.int32),
        )
        self._draft = compile_for(lowered, device)

    def measure(
        self, weights: Weights, matrices: Matrices, replay: Replay, source: FeatureSource
    ) -> Acceptance:
        chain: list[list[int]] = [[] for _ in replay.answers]
        trees = {budget: chain.copy() for budget in self._budgets}
        for pack in replay.packs:
            anchors = np.flatnonzero(pack.supervised).astype(np.int32)
            if not len(anchors):
                continue
            features = to_jax(source.features(pack), self._device)
            tokens, positions = jax.device_put((pack.tokens, pack.positions), self._device)
            padding = -len(anchors) % self._anchors
            anchors = np.pad(anchors, (0, padding), constant_values=len(pack.tokens))
            calls = [
                self._draft(weights, matrices, features, tokens, positions, some)
                for some in anchors.reshape(-1, self._anchors)
            ]
            drafts = jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(calls))
            for answer, own in replay.anchors_by_answer(pack):
                chain[answer] = walk(drafts.hits[own])
                for budget, rounds in trees.items():
                    rounds[answer] = walk(drafts.ranks[own] < budget)
        return Acceptance(chain, {budget: Acceptance(rounds) for budget, rounds in trees.items()})


def _draft(
    spec: DrafterSpec,
    kernels: Kernels,
    budget: int,
    weights: Weights,
    matrices: Matrices,
    features: Float[Array, "T F"],
    tokens: Int[Array, " T"],
    positions: Int[Array, " T"],
    anchors: Int[Array, " A"],
) -> _Drafts:
    drafter = build_drafter(spec, weights, kernels)
    states = draft_states(drafter, matrices.embedding, features, tokens, positions, anchors)
    head = spec.vocabulary.rows_of(matrices.head).astype(states.dtype)
    readout = Readout(head, spec.vocabulary, spec.logit_transform)
    labels = labels_at(anchors, tokens, jnp.ones(len(tokens), bool), positions, spec.drafted)
    hits = spec.variant.choose(drafter, states, readout, labels.previous[:, 0]) == labels.tokens
    if not budget:
        return _Drafts(hits, None)
    rows, known = spec.vocabulary.find(labels.tokens, spec.vocab_size)
    ranks = tree_ranks(states, head, spec.logit_transform, rows, budget)
    return _Drafts(hits, jnp.where(known, ranks, budget))
