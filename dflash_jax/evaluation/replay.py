"""Acceptance length by replay.

With greedy drafts, a verification round accepts exactly the drafted tokens that equal the target's
own continuation. So draft at every position of the target's answer, then walk the answer.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dflash_jax.data.packs import Pack, fill_packs, make_pack
from dflash_jax.drafter.objective import draft_states
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import Weights, build_drafter
from dflash_jax.kernels.attention import Backend
from dflash_jax.kernels.vocabulary import greedy_tokens

# (features, tokens, positions, anchors) -> the drafted tokens of slots 1 and up
Draft = Callable[..., Int[Array, "A B-1"]]


@dataclasses.dataclass(frozen=True)
class Acceptance:
    """For each answer, the tokens gained in each round, the target's own token included."""

    rounds: list[list[int]]

    @property
    def length(self) -> float:
        """τ: all tokens over all rounds. NaN if no answer is long enough for a round."""
        count = sum(map(len, self.rounds))
        return sum(map(sum, self.rounds)) / count if count else float("nan")


def walk(answer: Sequence[int], drafts: Int[np.ndarray, "length-1 B-1"]) -> list[int]:
    """Tokens gained per round. `drafts[i]` is what follows `answer[i]` in the drafter's view."""
    rounds, at = [], 0
    while at < len(answer) - 1:
        truth = np.asarray(answer[at + 1 : at + 1 + drafts.shape[1]])
        accepted = int(np.cumprod(drafts[at, : len(truth)] == truth).sum())
        rounds.append(min(accepted + 1, len(answer) - 1 - at))
        at += rounds[-1]
    return rounds


def jit_draft(spec: DrafterSpec, backend: Backend) -> Any:
    """`draft(weights, embedding, head, features, tokens, positions, anchors)`."""
    return jax.jit(functools.partial(_draft, spec, backend))


def _draft(
    spec: DrafterSpec,
    backend: Backend,
    weights: Weights,
    embedding: Array,
    head: Array,
    *pack: Array,
) -> Int[Array, "A B-1"]:
    features, tokens, positions, anchors = pack
    drafter = build_drafter(spec, weights)
    states = draft_states(drafter, embedding, features, tokens, positions, anchors, backend)
    drafted = greedy_tokens(states.reshape(-1, spec.hidden_size), head.astype(states.dtype))
    return drafted.reshape(states.shape[:2]).astype(jnp.int32)


class Replay:
    """Prompts, the target's answers and its features of both, ready for any drafter's weights."""

    def __init__(
        self,
        prompts: Sequence[list[int]],
        answers: Sequence[list[int]],
        size: int,
        features: Callable[[Pack], Float[np.ndarray, "T F"]],
    ) -> None:
        self.answers = answers
        # Anchors are an answer's tokens but the last.
        documents = [
            (np.array(p + a), np.array([False] * len(p) + [True] * (len(a) - 1) + [False]))
            for p, a in zip(prompts, answers, strict=True)
        ]
        self._groups = fill_packs([len(tokens) for tokens, _ in documents], size)
        self._packs = [make_pack((documents[i] for i in group), size) for group in self._groups]
        self._features = [features(pack) for pack in self._packs]

    def measure(self, draft: Draft, anchors: int, device: Any) -> Acceptance:
        """`draft` is called with `anchors` anchors at a time."""
        rounds: list[list[int]] = [[] for _ in self.answers]
        for group, pack, features in zip(self._groups, self._packs, self._features, strict=True):
            at = np.flatnonzero(pack.supervised).astype(np.int32)
            if not len(at):
                continue
            inputs = jax.device_put([features, pack.tokens, pack.positions], device)
            padded = np.pad(at, (0, -len(at) % anchors), constant_values=len(pack.tokens))
            chunks = [draft(*inputs, chunk) for chunk in padded.reshape(-1, anchors)]
            drafts = np.concatenate(jax.device_get(chunks))
            for i in group:
                rounds[i] = walk(self.answers[i], drafts)
                drafts = drafts[len(self.answers[i]) - 1 :]
        return Acceptance(rounds)
