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
from dflash_jax.data.store import TokenStore, groups_of
from dflash_jax.errors import UserError

_EVAL_PROMPTS = 64


class Counts(Protocol):
    """What a run's settings depend on."""

    @property
    def packs_per_epoch(self) -> int: ...

    @property
    def eval_prompts(self) -> int: ...

    @property
    def trained_tokens(self) -> Int[np.ndarray, " V"]: ...

    def all_tokens(self) -> Int[np.ndarray, " V"]: ...


@dataclasses.dataclass(frozen=True)
class DataCounts:
    """The `Counts` of a token store. Tokens are counted only if some setting asks."""

    packs_per_epoch: int
    eval_prompts: int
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
    ) -> None:
        self.store = store
        self.eval_prompts = prompts_to_take(asked, store, most_prompts)
        if held_out is None:
            held_out = 0 if asked.eval_path else self.eval_prompts
        self.documents, self.held_out = store.split(held_out)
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
        self.stream = PackStream(store, epoch, pack_tokens, seed)

    def unseen(self, prompts: list[list[int]], further: Sequence[int] = ()) -> list[list[int]]:
        """Those that open no chat which is trained on, nor one of the `further` groups."""
        groups = np.append(self.store.groups[self.documents], np.array(further, np.uint64))
        is_seen = np.isin(groups_of(prompts), groups)
        return [prompt for prompt, seen in zip(prompts, is_seen, strict=True) if not seen]

    def counts(self, vocab_size: int) -> DataCounts:
        packs = self.stream.per_epoch
        return DataCounts(packs, self.eval_prompts, self.store, self.documents, vocab_size)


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
