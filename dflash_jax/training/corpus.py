"""A run's data: its token store, the prompts that it holds out, and its stream of packs."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Int

from dflash_jax.config import Config, DataConfig
from dflash_jax.console import log
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.mixing import mix
from dflash_jax.data.packs import PackStream
from dflash_jax.data.prepare import fingerprint_of, open_store, read_prompts
from dflash_jax.data.sources import find_data
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.target.info import TargetInfo
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.folder import RunFolder

_EVAL_PROMPTS = 64


@dataclasses.dataclass(frozen=True)
class Corpus:
    encoder: Encoder
    store: TokenStore
    documents: Int[np.ndarray, " documents"]  # to train on
    stream: PackStream
    prompts: list[list[int]]  # to evaluate on
    settled: dict[str, Any]  # the data's keys, as the run stores them


def lengths_for(data: DataConfig, info: TargetInfo) -> tuple[int, int]:
    """The tokens of a pack, and of the longest document."""
    pack_tokens = data.pack_tokens or max(4096, data.max_length or 0)
    max_length = data.max_length or min(pack_tokens, info.max_positions)
    if max_length > min(pack_tokens, info.max_positions):
        raise UserError(
            f"data.max_length={max_length} exceeds data.pack_tokens={pack_tokens} or the target's "
            f"{info.max_positions} positions."
        )
    return pack_tokens, max_length


def encoder_for(info: TargetInfo, thinking: bool | None, max_length: int | None = None) -> Encoder:
    limit = max_length or info.max_positions
    return Encoder(info.tokenizer, info.stop_tokens, thinking, limit, info.config.vocab_size)


def open_corpus(
    config: Config, info: TargetInfo, folder: RunFolder, team: Cluster, trained_on: str | None
) -> Corpus:
    """`trained_on` is the fingerprint of the data behind a checkpoint that is being resumed."""
    asked, seed = config.data, config.train.seed
    data = find_data("data.path", asked.path, asked.max_rows, seed)
    if asked.weights and len(asked.weights) != len(data.sources):
        raise UserError(f"data.weights needs one number for each of {len(data.sources)} sources.")
    encoder = encoder_for(info, asked.thinking, asked.max_length)
    fingerprint = fingerprint_of(data, encoder)
    if trained_on not in (None, fingerprint):
        raise UserError(
            f"data.path={data}, or the target's tokenizer or template, is not what the run "
            f"{folder.path} was trained on. Name another --out; drafter.init_from can build on it."
        )
    if team.leads:
        store = open_store(folder.tokens, fingerprint, data, encoder, asked.max_skipped)
    team.meet()
    if not team.leads:
        store = TokenStore(folder.tokens)

    count, elsewhere = asked.eval_prompts, None
    if asked.eval_path:
        count = _EVAL_PROMPTS if count is None else count
        elsewhere = find_data("data.eval_path", asked.eval_path)
    else:
        distinct = len(np.unique(store.groups))
        count = min(_EVAL_PROMPTS, distinct - 1, -(-distinct // 10)) if count is None else count
        if count >= distinct:
            raise UserError(
                f"data.eval_prompts={count} would hold out all {distinct} prompts of {data}."
            )
    asked = dataclasses.replace(
        asked,
        path=data.setting,
        eval_path=elsewhere.setting if elsewhere else None,
        eval_prompts=count,
    )
    documents, stream, prompts = split_and_pack(store, asked, seed)
    prompts = read_prompts(elsewhere, encoder, count) if elsewhere else prompts
    log.info(
        "packs: %s of %d tokens, %.1f%% full; %d prompts to evaluate on",
        *(f"{stream.per_epoch:,}", stream.size, 100 * stream.fill, len(prompts)),
    )
    if not prompts:
        log.warning("with no prompts to evaluate on, the export is the last drafter, not the best")
    settled = {f"data.{key}": getattr(asked, key) for key in ("path", "eval_path", "eval_prompts")}
    return Corpus(encoder, store, documents, stream, prompts, settled)


def split_and_pack(
    store: TokenStore, data: DataConfig, seed: int
) -> tuple[Int[np.ndarray, " documents"], PackStream, list[list[int]]]:
    """The documents to train on, their packs, and the held-out prompts."""
    assert data.pack_tokens
    documents, prompts = store.split(0 if data.eval_path else data.eval_prompts or 0)
    epoch = documents
    if data.weights and not isinstance(data.path, str):
        epoch = mix(store, documents, data.path, data.weights, seed)
    return documents, PackStream(store, epoch, data.pack_tokens, seed), prompts
