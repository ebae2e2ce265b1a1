"""A token store as a run uses it: the prompts that it holds out, and its stream of packs."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dflash_jax.config.schema import DataConfig
from dflash_jax.data.mixing import mix
from dflash_jax.data.packs import PackStream
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError

_EVAL_PROMPTS = 64


class Lengths(NamedTuple):
    pack_tokens: int
    max_length: int  # of a document


def lengths_for(asked: DataConfig, max_positions: int) -> Lengths:
    """`max_positions` is the target's limit."""
    pack_tokens = asked.pack_tokens or max(4096, asked.max_length or 0)
    max_length = asked.max_length or min(pack_tokens, max_positions)
    if max_length > min(pack_tokens, max_positions):
        raise UserError(
            f"data.max_length={max_length} exceeds data.pack_tokens={pack_tokens} or the target's "
            f"{max_positions} positions."
        )
    return Lengths(pack_tokens, max_length)


@dataclasses.dataclass(frozen=True)
class DataCounts:
    """What a run's settings depend on. Tokens are counted only if some setting asks."""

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
    def __init__(self, store: TokenStore, asked: DataConfig, pack_tokens: int, seed: int) -> None:
        self.store = store
        self.eval_prompts = eval_prompt_count(asked, len(np.unique(store.groups)))
        self.documents, self.held_out = store.split(0 if asked.eval_path else self.eval_prompts)
        epoch = self.documents
        if asked.weights and len(store.sources) > 1:
            epoch = mix(store, self.documents, asked.path, asked.weights, seed)
        self.stream = PackStream(store, epoch, pack_tokens, seed)

    def counts(self, vocab_size: int) -> DataCounts:
        packs = self.stream.per_epoch
        return DataCounts(packs, self.eval_prompts, self.store, self.documents, vocab_size)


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
