"""The one evaluator, which `train` and `eval` share: it drafts at every position of a replay."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.data.packs import Pack
from dflash_jax.drafter.anchors import labels_at
from dflash_jax.drafter.objective import draft_states, surroundings_of
from dflash_jax.drafter.scoring import Readout
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.variants.dflash import Wanted
from dflash_jax.drafter.weights import Weights, build_drafter, weight_shapes
from dflash_jax.evaluation.acceptance import Acceptance, walk
from dflash_jax.evaluation.replay import Replay
from dflash_jax.evaluation.trees import check_trees, tree_ranks
from dflash_jax.features.handoff import to_jax
from dflash_jax.features.sources import FeatureSource
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.kernels.interface import Kernels

LEAST_ANCHORS = 128  # worth a call, since each projects the whole context


class Matrices(NamedTuple):
    """The target's, whole."""

    embedding: Float[Array, "V H"]
    head: Float[Array, "V H"]


class _Drafts(NamedTuple):
    hits: Bool[Array, "A S"]  # whether each token of the chain is the true one
    ranks: Int[Array, "A S"] | None  # as `tree_ranks` gives them
    log_chances: Float[Array, "A S"]  # that a sampled draft has the true tokens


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
        self._spec, self._device, self._anchors, self._budgets = spec, device, anchors, budgets

        def array(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=make_single_device_sharding(device))

        matrix = array((spec.vocab_size, spec.hidden_size), target_dtype)
        lowered = jax.jit(functools.partial(_draft, spec, kernels, max(budgets, default=0))).lower(
            {name: array(shape, dtype) for name, shape in weight_shapes(spec).items()},
            Matrices(matrix, matrix),
            array((tokens, spec.feature_size), target_dtype),
            array((tokens,), jnp.int32),
            array((tokens,), jnp.int32),
            array((), jnp.float32),
            array((anchors,), jnp.int32),
            array((anchors,), jnp.int32),
        )
        self._draft = compile_for(lowered, device)

    def measure(
        self,
        weights: Weights,
        matrices: Matrices,
        replay: Replay,
        source: FeatureSource,
        by_tokens: bool = False,
    ) -> Acceptance:
        """`by_tokens` also measures every smaller number of speculative tokens."""
        drafted, temperature = self._spec.drafted, np.float32(replay.sampler.temperature)
        counts = range(1 if by_tokens else drafted, drafted + 1)
        # Each answer's rounds, by whether the drafts are sampled and by their number of tokens.
        chains: dict[tuple[int, int], list[list[int]]] = {
            key: [[] for _ in replay.answers]
            for key in itertools.product(range(2 if temperature else 1), counts)
        }
        trees = {budget: chains[0, drafted].copy() for budget in self._budgets}
        for pack in replay.packs:
            if not pack.supervised.any():
                continue
            features = to_jax(source.features(pack), self._device)
            tokens = pack.tokens.clip(min=0)  # nothing reads those of an image's rows
            inputs = jax.device_put((tokens, pack.positions, temperature), self._device)
            program = functools.partial(self._draft, weights, matrices, features, *inputs)
            hits, ranks = self._hits(program, replay, pack, by_tokens)
            for answer, own in replay.anchors_by_answer(pack):
                for (way, count), rounds in chains.items():
                    rounds[answer] = walk(hits[way, count - 1, own, :count])
                for budget, rounds in trees.items():
                    rounds[answer] = walk(ranks[own] < budget)

        def of_way(way: int) -> Acceptance:
            fewer = [Acceptance(chains[way, count]) for count in counts if by_tokens]
            return Acceptance(chains[way, drafted], by_tokens=fewer)

        return dataclasses.replace(
            of_way(0),
            trees={budget: Acceptance(rounds) for budget, rounds in trees.items()},
            with_sampled_drafts=of_way(1) if temperature else None,
        )

    def _hits(
        self, program: Callable[..., _Drafts], replay: Replay, pack: Pack, by_tokens: bool
    ) -> tuple[Bool[np.ndarray, "ways S n S"], Any]:
        """Hits of greedy and any sampled drafts with 1, 2, … tokens, and the ranks for trees."""
        anchors, drafted = np.flatnonzero(pack.supervised), self._spec.drafted
        bars, ways = replay.bars_in(pack, drafted), 2 if replay.sampler.temperature else 1

        def draft(at: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, Any]:
            drafts = self._in_calls(program, len(pack.tokens), anchors[at], counts)
            return np.stack([drafts.hits, drafts.log_chances > bars[at]][:ways]), drafts.ranks

        whole, ranks = draft(np.arange(len(anchors)), np.full(len(anchors), drafted))
        hits = np.repeat(whole[:, None], drafted, axis=1)
        if by_tokens and self._spec.looks_ahead:
            answers = [own for _, own in replay.anchors_by_answer(pack)]
            redraft_where_rounds_start(hits, answers, lambda *where: draft(*where)[0])
        return hits, ranks

    def _in_calls(
        self, program: Callable[..., _Drafts], padding: int, anchors: np.ndarray, counts: np.ndarray
    ) -> Any:
        """The `_Drafts` at these anchors, each with its count of speculative tokens."""
        spec, spare = self._spec, (0, -len(anchors) % self._anchors)
        padded = np.pad(anchors, spare, constant_values=padding)
        sizes = np.pad(counts + spec.variant.first_slot, spare, constant_values=spec.block_size)
        parts = (x.astype(np.int32).reshape(-1, self._anchors) for x in (padded, sizes))
        calls = jax.device_get(list(map(program, *parts)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(anchors)], *calls)


def redraft_where_rounds_start(
    hits: Bool[np.ndarray, "ways S n S"],
    answers: list[slice],
    draft: Callable[[np.ndarray, np.ndarray], Bool[np.ndarray, "ways some S"]],
) -> None:
    """Makes the hits with fewer tokens right wherever a round starts. They begin as the block's.

    Engines shrink the block, so its slots see fewer masks and may draft otherwise. The whole
    block's hits say where rounds will probably start, and only those places are drafted again,
    until no round starts at any other.
    """
    known = np.zeros(hits.shape[1:3], bool)
    while True:
        starts = np.zeros_like(known)
        for way, row, own in itertools.product(hits, range(len(known) - 1), answers):
            rounds = walk(way[row, own, : row + 1])
            starts[row, own][np.cumsum([0, *rounds])[:-1]] = True
        at, rows = np.nonzero((starts & ~known).T)  # in the anchors' order, for sparse tiles
        if not len(at):
            return
        hits[:, rows, at], known[rows, at] = draft(at, rows + 1), True


def _draft(
    spec: DrafterSpec,
    kernels: Kernels,
    budget: int,
    weights: Weights,
    matrices: Matrices,
    features: Float[Array, "T F"],
    tokens: Int[Array, " T"],
    positions: Int[Array, " T"],
    temperature: Float[Array, ""],
    anchors: Int[Array, " A"],
    sizes: Int[Array, " A"],
) -> _Drafts:
    drafter = build_drafter(spec, weights, kernels)
    states = draft_states(
        drafter, matrices.embedding, features, tokens, positions, anchors, sizes=sizes
    )
    head = spec.vocabulary.rows_of(matrices.head).astype(states.dtype)
    labels = labels_at(anchors, tokens, jnp.ones(len(tokens), bool), positions, spec.drafted)
    around = surroundings_of(drafter, matrices.embedding, features, positions, anchors, sizes)
    readout = Readout(head, spec.vocabulary, spec.logit_transform, around)
    hits = spec.variant.choose(drafter, states, readout, labels.previous[:, 0]) == labels.tokens
    rows, known = spec.vocabulary.find(labels.tokens, spec.vocab_size)
    wanted = Wanted(jnp.where(known, rows, -1), labels.previous)
    log_chances = jax.lax.cond(
        temperature > 0,
        lambda: spec.variant.log_chances(drafter, states, readout, wanted, temperature),
        lambda: jnp.zeros(hits.shape, jnp.float32),
    )
    if not budget:
        return _Drafts(hits, None, log_chances)
    ranks = tree_ranks(states, head, spec.logit_transform, rows, budget)
    return _Drafts(hits, jnp.where(known, ranks, budget), log_chances)
