"""A token store as a run uses it: the prompts that it holds out, and its stream of packs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int

from dflash_jax.config.schema import DataConfig
from dflash_jax.data.mixing import mix
from dflash_jax.data.packs import PackStream
from dflash_jax.data.store import TokenStore, prompt_length
from dflash_jax.errors import UserError

_EVAL_PROMPTS = 64
_SAMPLED_PACKS = 200


class Counts(Protocol):
    """What a run's settings depend on."""

    @property
    def packs_per_epoch(self) -> int: ...

    @property
    def eval_prompts(self) -> int: ...

    @property
    def answer_tokens(self) -> int:
        """The supervised tokens of a pack. Few packs have more."""

    @property
    def trained_tokens(self) -> Int[np.ndarray, " V"]: ...

    def all_tokens(self) -> Int[np.ndarray, " V"]: ...


@dataclasses.dataclass(frozen=True)
class DataCounts:
    """The `Counts` of a token store. Tokens are counted only if some setting asks."""

    packs_per_epoch: int
    eval_prompts: int
    answer_tokens: int
    store: TokenStore
    documents: Int[np.ndarray, " documents"]  # to train on
    vocab_size: int

    @functools.cached_property
    def trained_tokens(self) -> Int[np.ndarray, " V"]:
        """How often each token is trained on."""
        return self.store.token_counts(self.vocab_size, self.documents)

    def all_tokens(self) -> Int[np.ndarray, " V"]:
        """How often each token occurs, held-out chats included."""
        return self.store.token_counts(self.vocab_size)


class Corpus:
    """`held_out` is how many prompts a run that has begun keeps out of training.

    `most_prompts` lowers the default of `data.eval_prompts`. Chats of the groups `kept_out`, which
    open with a prompt of `data.eval_path`, are not trained on either.
    """

    def __init__(
        self,
        store: TokenStore,
        asked: DataConfig,
        pack_tokens: int,
        seed: int,
        held_out: int | None = None,
        most_prompts: int | None = None,
        kept_out: Sequence[int] = (),
        reach: int | None = None,
    ) -> None:
        self.store = store
        self.eval_prompts = prompts_to_take(asked, store, most_prompts)
        if held_out is None:
            held_out = 0 if asked.eval_path else self.eval_prompts
        self.documents, self.held_out = store.split(held_out)
        self.held_out_groups: list[int] = store.held_out_groups(held_out).tolist()
        groups = store.groups[self.documents]
        is_evaluated = np.isin(groups, np.array(kept_out, np.uint64))
        self.kept_out: list[int] = np.unique(groups[is_evaluated]).tolist()
        epoch = self.documents = self.documents[~is_evaluated]
        if not len(epoch):
            raise UserError(
                "Every chat of the data opens with a prompt of data.eval_path, so none is left to "
                "train on. Unset data.eval_path to hold some out, or give other prompts."
            )
        if asked.weights and len(store.sources) > 1:
            epoch = mix(store, self.documents, asked.path, asked.weights, seed)
        self.stream = PackStream(
            store, epoch, pack_tokens, seed, reach if store.is_current else None
        )

    @property
    def later_turns(self) -> int:
        """How many of the held-out prompts do not open their conversation."""
        documents = np.flatnonzero(
            np.isin(self.store.groups, np.array(self.held_out_groups, np.uint64))
        )
        openings: dict[int, np.ndarray] = {}  # each group's shortest prompt
        for number in documents.tolist():
            group = int(self.store.groups[number])
            tokens, supervised = self.store.document(number)
            prompt = tokens[: prompt_length(supervised)]
            if group not in openings or len(prompt) < len(openings[group]):
                openings[group] = prompt
        firsts = {tuple(prompt.tolist()) for prompt in openings.values()}
        return sum(tuple(prompt) not in firsts for prompt in self.held_out)

    def trained_groups(self) -> set[int]:
        return set(self.store.groups[self.documents].tolist())

    def counts(self, vocab_size: int) -> DataCounts:
        sizes = self.stream.per_epoch, self.eval_prompts, answer_tokens(self.stream)
        return DataCounts(*sizes, self.store, self.documents, vocab_size)


def answer_tokens(stream: PackStream) -> int:
    sums = [stream[n].supervised.sum() for n in range(min(stream.per_epoch, _SAMPLED_PACKS))]
    return int(np.quantile(sums, 0.95, method="higher"))


def prompts_to_take(asked: DataConfig, store: TokenStore, most: int | None) -> int:
    count = eval_prompt_count(asked, len(np.unique(store.groups)))
    return min(count, most) if most and asked.eval_prompts is None else count


def eval_prompt_count(asked: DataConfig, distinct: int) -> int:
    """How many prompts to evaluate on, for data with `distinct` first prompts."""
    if asked.eval_prompts is None:
        share = min(distinct - 1, -(-distinct // 10))
        return _EVAL_PROMPTS if asked.eval_path else min(_EVAL_PROMPTS, share)
    if asked.eval_prompts >= distinct and not asked.eval_path:
        raise UserError(
            f"data.eval_prompts={asked.eval_prompts} would hold out all {distinct} prompts of "
            f"{asked.path}."
        )
    return asked.eval_prompts
