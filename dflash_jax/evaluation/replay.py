"""Acceptance by replay.

With greedy drafts, a verification round accepts exactly the drafted tokens that equal the target's
own continuation. So draft at every position of the target's answer, then walk the answer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dflash_jax.data.packs import Pack, fill_packs, make_pack
from dflash_jax.drafter.anchors import labels_at
from dflash_jax.drafter.objective import draft_states
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import Weights, build_drafter
from dflash_jax.errors import UserError
from dflash_jax.evaluation.acceptance import Acceptance, walk
from dflash_jax.evaluation.trees import tree_ranks
from dflash_jax.kernels.attention import Backend


class Drafts(NamedTuple):
    hits: Bool[Array, "A S"]  # whether each token of the chain is the true one
    ranks: Int[Array, "A S"] | None  # as `tree_ranks` gives them


Draft = Callable[..., Drafts]  # of features, tokens, positions and anchors


def tree_budgets(asked: Sequence[int] | None) -> tuple[int, ...]:
    return tuple(sorted(set(asked or ())))


def check_trees(spec: DrafterSpec, budgets: Sequence[int]) -> None:
    if budgets and not spec.variant.independent_slots:
        raise UserError(
            f"Draft trees need slots that are independent of each other, and {spec.variant.name}'s "
            "depend on the token before. Leave out the tree budgets."
        )


def jit_draft(spec: DrafterSpec, backend: Backend, budgets: Sequence[int] = ()) -> Any:
    """`draft(weights, embedding, head, features, tokens, positions, anchors)`."""
    check_trees(spec, budgets)
    return jax.jit(functools.partial(_draft, spec, backend, max(budgets, default=0)))


def _draft(
    spec: DrafterSpec,
    backend: Backend,
    budget: int,
    weights: Weights,
    embedding: Array,
    head: Array,
    *pack: Array,
) -> Drafts:
    features, tokens, positions, anchors = pack
    drafter = build_drafter(spec, weights)
    states = draft_states(drafter, embedding, features, tokens, positions, anchors, backend)
    head = spec.vocabulary.rows_of(head).astype(states.dtype)
    labels = labels_at(anchors, tokens, jnp.ones(len(tokens), bool), positions, spec.drafted)
    hits = spec.variant.choose(drafter, states, head, labels.previous[:, 0]) == labels.tokens
    if not budget:
        return Drafts(hits, None)
    rows, known = spec.vocabulary.find(labels.tokens, spec.vocab_size)
    return Drafts(
        hits, jnp.where(known, tree_ranks(states, head, spec.squash, rows, budget), budget)
    )


class Replay:
    """Prompts and the target's answers to them, packed for any drafter."""

    def __init__(
        self, prompts: Sequence[list[int]], answers: Sequence[list[int]], size: int
    ) -> None:
        self.prompts, self.answers = prompts, answers
        # Anchors are an answer's tokens but the last.
        documents = [
            (np.array(p + a), np.array([False] * len(p) + [True] * (len(a) - 1) + [False]))
            for p, a in zip(prompts, answers, strict=True)
        ]
        self.packs = [
            make_pack((documents[i] for i in group), size)._replace(documents=group)
            for group in fill_packs([len(tokens) for tokens, _ in documents], size)
        ]

    def measure(
        self,
        draft: Draft,
        features: Callable[[int, Pack], Float[ArrayLike, "T F"]],
        anchors: int,
        device: Any,
        budgets: Sequence[int] = (),
    ) -> Acceptance:
        """`features` takes a pack's number and the pack. `draft` gets `anchors` anchors a call."""
        rounds: dict[int, list[list[int]]] = {n: [[] for _ in self.answers] for n in (0, *budgets)}
        for number, pack in enumerate(self.packs):
            at = np.flatnonzero(pack.supervised).astype(np.int32)
            if not len(at):
                continue
            inputs = jax.device_put([features(number, pack), pack.tokens, pack.positions], device)
            padded = np.pad(at, (0, -len(at) % anchors), constant_values=len(pack.tokens))
            chunks = jax.device_get(
                [draft(*inputs, chunk) for chunk in padded.reshape(-1, anchors)]
            )
            hits, ranks = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
            start = 0
            for i in pack.documents:
                own = slice(start, start := start + len(self.answers[i]) - 1)
                for budget, walked in rounds.items():
                    walked[i] = walk(ranks[own] < budget if budget else hits[own])
        return Acceptance(rounds[0], {budget: Acceptance(rounds[budget]) for budget in budgets})
